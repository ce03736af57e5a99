# A small convolutional network for images of any size
_target_: gensocket._train.models.cnn
width: 16  # channels in the first layer
in_channels: null  # null takes it from the stream
num_classes: null  # null takes it from the stream and the task
