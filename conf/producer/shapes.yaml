# Labelled pictures of shapes, drawn on the spot: no download, starts at once
_target_: gensocket.producers.shapes.Shapes
batch_size: 64  # samples in a batch
resolution: 32  # height and width, in pixels
size: null  # samples in an epoch; null is endless
split: train  # any name; each split has its own samples
shuffle: true  # with a size: a new order in each epoch
pixels: float32  # in [0, 1]; or uint8, from 0 to 255 and a quarter of the bytes
