# Any torch dataset, map-style or iterable; by default scikit-learn's digits
_target_: gensocket.producers.dataset.DatasetProducer
# A class or function that builds the dataset. For your own:
#   producer.dataset._target_=my_module.MyData +producer.dataset.root=data
dataset:
  _target_: gensocket.producers.digits.Digits
  _partial_: true  # built when the server starts, so that it can be given the split and the seed
split: train  # passed to the dataset's `split` or `train` argument; the digits have train and test
batch_size: 64  # samples in a batch
shuffle: null  # null shuffles a map-style dataset, and keeps the order of an iterable one
drop_last: false  # leave out an epoch's last batch if it is short
endless: false  # true for an iterable dataset that never ends, so that late trainers start at once
num_workers: 0  # worker processes; the batches are the same for any number
transform: null  # called on each sample, as in {_target_: my_module.augment, _partial_: true}
collate_fn: null  # turns a list of samples into a batch; null is torch's default
pixels: float32  # uint8 is passed to the dataset's `pixels` argument, which the digits have
