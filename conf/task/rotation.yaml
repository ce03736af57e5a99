# @package _global_
# Learn how many quarter turns an image was given, which needs no labels
task: rotation
