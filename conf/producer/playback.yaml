# Serves what producer=record wrote, as a dataset
_target_: gensocket.producers.playback.Playback
path: recording  # the recording's folder
batch_size: null  # samples in a batch; null is as recorded
shuffle: false  # a new order in each epoch, instead of the recorded one
