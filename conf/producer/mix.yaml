# Several producers in a set ratio, such as real and synthetic data, with a `source` field
defaults:
  - /producer@sources.real: shapes  # choose with producer@producer.sources.real=NAME
  - /producer@sources.synthetic: shapes  # and producer@producer.sources.synthetic=NAME
  - _self_
_target_: gensocket.producers.mix.Mix
batch_size: 64  # samples in a batch
drop: []  # fields to leave out, such as those that only some sources have
labels: null  # if sources' class names differ or are missing: by_name numbers each name; or as_is
weights:  # each source's share of the samples; 0 turns a source off
  real: 1
  synthetic: 1
