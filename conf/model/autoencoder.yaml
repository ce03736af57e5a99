# A top-k sparse autoencoder, for task=sae
_target_: gensocket._train.sae.TopK
expansion: 4  # latents for each input feature
k: 32  # the most latents that are active for a row
in_features: null  # null takes it from the stream
