# Calls a function of yours on each of another producer's batches
defaults:
  - /producer@source: shapes  # choose with producer@producer.source=NAME
  - _self_
_target_: gensocket.producers.map.Map
function: null  # from a batch to a batch: {_target_: my_module.my_function, _partial_: true}
names: null  # first make a tuple a dict with these keys, such as [image, label]
batch_size: null  # samples in a batch; null takes the source's
