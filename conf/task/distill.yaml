# @package _global_
# Train a small language model on a teacher's outputs, such as producer=teacher's
defaults:
  - override /model: transformer
task: distill
