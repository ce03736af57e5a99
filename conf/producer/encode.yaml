# Adds a frozen model's features, logits, activations or latents to another producer's batches
defaults:
  - /producer@source: shapes  # choose with producer@producer.source=NAME
  - _self_
_target_: gensocket.producers.encode.Encode
model: facebook/dinov2-small  # a transformers, timm or diffusers model or pipeline: hub name or folder
revision: null  # a branch, tag or commit of a hub model
subfolder: null  # the part of a pipeline; null is its VAE for latent, and text_encoder for hidden
output: features  # features, logits, soft_label, top_logits, sampled_logits, latent, hidden or null
layers: null  # a list of module names; each one's output is added under its name
temperature: 1.0  # divides the logits for soft_label, top_logits and sampled_logits
top_k: 64  # tokens kept at each position by top_logits and sampled_logits
field: image  # what the model is given: a key, a position, a list of them, or {argument: key}
keep_field: true  # false leaves that out of the stream
key: null  # the new field's name, and a prefix for any others; null is the value of output
resolution: null  # resize whole images to this; null: as the model's processor does (a VAE: any size)
tokenizer: null  # for a field of strings: hub name or folder; null is the model's own
max_length: null  # pad and cut strings to this many tokens; null: a pipeline's, or the batch's longest
dtype: auto  # float32, float16 or bfloat16; auto is half precision on a GPU
store_dtype: float32  # of the added floats: float32, float16 or bfloat16
batch_size: null  # samples in a batch; null takes the source's
