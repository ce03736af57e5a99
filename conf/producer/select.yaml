# Serves only those of another producer's samples that score highest
defaults:
  - /producer@source: shapes  # choose with producer@producer.source=NAME
  - _self_
_target_: gensocket.producers.select.Select
score: null  # by a model: confidence in the label (null), certainty or output; by a learner: entropy (null), loss or a function of the batch and it; or a field, or a function of the batch
model: null  # for a named score: a transformers or timm classifier's hub name or folder, or a module
learner: null  # or a classifier or causal language model, which holds the weights that trainers publish
max_staleness: null  # a publisher gets no sample from weights more than this many versions old; null: no bound
field: image  # what the model or learner is given; a learner gets input_ids if there is no image
labels: by_name  # match the source's classes to the model's by_name, or take their numbers as_is
keep: null  # the share to serve, such as 0.25; set this or threshold
threshold: null  # serve the samples whose score is over this
capacity: null  # samples that keep ranks together; null: enough for a batch, and with no learner at least 64
patience: 1000  # it is an error if this many samples in a row are under threshold
key: score  # the new field's name
batch_size: null  # samples in a batch; null takes the source's
