# @package _global_
# Train a sparse autoencoder on a layer's outputs, such as producer=activations'
defaults:
  - override /model: autoencoder
task: sae
