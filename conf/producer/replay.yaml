# Serves each sample of a slow producer several times, augmented afresh if asked
defaults:
  - /producer@source: shapes  # choose with producer@producer.source=NAME
  - _self_
_target_: gensocket.producers.replay.Replay
reuse: 4  # how many times each sample is served; auto: as often as keeps trainers from waiting
max_reuse: null  # with reuse=auto, wait rather than serve a sample more often than this
capacity: 4096  # the most samples in the buffer; more spreads a sample's uses further apart
batch_size: null  # samples in a batch; null takes the source's
shift: 0  # move each image, with its masks, by up to this fraction of its side, such as 0.125
flip: false  # mirror half of the images
transform: null  # then call this on each sample's tensor, such as a torchvision transform
field: null  # what to augment; null is `image`
keep: []  # other fields that stay right when it is augmented, beyond single numbers and texts
