# Serves only those of another producer's samples that score highest
defaults:
  - /producer@source: shapes  # choose with producer@producer.source=NAME
  - _self_
_target_: gensocket.producers.select.Select
score: confidence  # the model's confidence in the label, its certainty, its one output; or a field, or a function of the batch
model: null  # for a named score: a transformers or timm classifier's hub name or folder, or a module
field: image  # what the model is given
labels: by_name  # match the source's classes to the model's by_name, or take their numbers as_is
keep: null  # the share to serve, such as 0.25; set this or threshold
threshold: null  # serve the samples whose score is over this
capacity: null  # samples that keep ranks together; null: enough for a batch, and at least 64
patience: 1000  # it is an error if this many samples in a row are under threshold
key: score  # the new field's name
batch_size: null  # samples in a batch; null takes the source's
