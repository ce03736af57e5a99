# A language model's activations on text, as shuffled tokens, for sparse autoencoders
defaults:
  - shuffle@_here_  # its file explains the other keys
  - override /producer@source: teacher
  - _self_
capacity: 16384
batch_size: 1024
flatten: true
source:
  layers: [transformer.h.2]  # the model stops after the last of these
  output: null
