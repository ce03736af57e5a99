# Makes each of another producer's samples once, and reads it from disk from then on
defaults:
  - /producer@source: shapes  # choose with producer@producer.source=NAME
  - _self_
_target_: gensocket.producers.cache.Cache
path: cache  # a folder, which any servers and sources may share
max_gb: 20  # stop adding when the folder's cache files reach this size; null is no limit
version: null  # any text or number; a new value starts a new cache
freeze: false  # allow a source that differs by epoch, and serve its epoch 0 in every epoch
batch_size: null  # samples in a batch; null takes the source's
