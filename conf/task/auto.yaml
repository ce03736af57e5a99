# @package _global_
# classify if the stream has labels, and otherwise rotation
task: auto
