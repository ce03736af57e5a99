# A pretrained transformers language model, for task=distill. Needs the `text` extra
_target_: gensocket._train.models.causal_lm
name: HuggingFaceTB/SmolLM2-135M  # hub name or folder
revision: null  # a branch, tag or commit of a hub model
vocabulary: null  # null takes it from the stream, and refuses a model with another tokenizer
