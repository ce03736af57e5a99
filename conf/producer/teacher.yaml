# Text with a language model's next-token distributions, for distillation
defaults:
  - encode@_here_  # its file explains the other keys
  - override /producer@source: text  # or producer@producer.source=language_model
  - _self_
model: distilbert/distilgpt2  # the source's tokenizer must be this model's
field: input_ids
output: sampled_logits  # or top_logits, or logits
source:
  length: 64
  batch_size: 8
