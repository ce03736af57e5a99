# Mixes the samples, or the tokens, of many of another producer's batches
defaults:
  - /producer@source: shapes  # choose with producer@producer.source=NAME
  - _self_
_target_: gensocket.producers.shuffle.Shuffle
capacity: 4096  # rows that a batch is drawn from, all made before the first; more mixes better
batch_size: null  # rows in a batch; null takes the source's batch_size
flatten: false  # true: each token is a row; or list the fields with tokens along their second axis
mask: null  # the field that is 0 at padding; null finds an attention mask; false keeps every token
