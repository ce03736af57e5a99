# Writes another producer's samples to disk while serving them
defaults:
  - /producer@source: shapes  # choose with producer@producer.source=NAME
  - _self_
_target_: gensocket.producers.record.Record
path: recording  # a new or empty folder; nothing is ever overwritten
max_samples: null  # stop recording after this many, and go on serving
shard_mb: 128  # finish a shard at this size, or after a minute
batch_size: null  # samples in a batch; null takes the source's
