# @package _global_
# Learn the images' labels
task: classify
