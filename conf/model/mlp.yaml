# A perceptron with two hidden layers, on images shrunk to 16x16 at most
_target_: gensocket._train.models.mlp
width: 256  # units in a hidden layer
in_channels: null  # null takes it from the stream
image_size: null  # null takes it from the stream
num_classes: null  # null takes it from the stream and the task
