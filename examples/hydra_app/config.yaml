defaults:
  - producer: shapes  # one of gensocket's, or a file of your own in producer/
  - override hydra/launcher: joblib  # Hydra's default runs one job at a time, which shares nothing
  - _self_

lr: 0.003
steps: 100

hydra:
  searchpath:
    - pkg://gensocket.conf
