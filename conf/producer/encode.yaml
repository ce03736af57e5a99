# Adds a frozen model's features or soft labels to another producer's batches
defaults:
  - /producer@source: shapes  # choose with producer@producer.source=NAME
  - _self_
_target_: gensocket.producers.encode.Encode
model: facebook/dinov2-small  # a transformers or timm vision model: hub name or folder
revision: null  # a branch, tag or commit of a hub model
output: features  # features, logits or soft_label (the softmax of the logits)
temperature: 1.0  # divides the logits for soft_label
field: image  # what the model is given: a key, or a position in a tuple
keep_field: true  # false leaves that field out of the stream
key: null  # the new field's name; null is the value of output
resolution: null  # resize to this for the model; null is the size it was trained at
dtype: auto  # float32, float16 or bfloat16; auto is half precision on a GPU
batch_size: null  # samples in a batch; null takes the source's
