# A small causal language model, for task=distill
_target_: gensocket._train.distill.Student
width: 128  # of the embeddings and of each block
depth: 2  # blocks
heads: 4  # attention heads in a block
vocab_size: null  # null takes it from the stream
