# Token sequences sampled on the fly from a causal language model
_target_: gensocket.producers.language_model.LanguageModel
model: distilbert/distilgpt2  # a transformers model: hub name or folder
revision: null  # a branch, tag or commit of a hub model
batch_size: 16  # samples in a batch
length: 64  # tokens in a sample, its prompt included
prompts: null  # a list of openings, which take turns in a shuffled order; null starts from nothing
prompt_file: null  # or a file of them: one per line, or CSV, TSV, JSON, JSON Lines or Parquet
prompt_field: null  # the column or key that holds the prompt; null: prompt, prompts, caption or text
encoding: utf-8  # of a prompt file that has no byte order mark, such as cp1252 or gbk
temperature: 1.0  # lower is more predictable; 0 always takes the likeliest token
top_k: 50  # sample among this many of the likeliest tokens; null is all
top_p: 1.0  # and among the likeliest that add up to this probability
text: false  # also serve the decoded strings, as `text`
dtype: auto  # float32, float16 or bfloat16; auto is half precision on a GPU
size: null  # samples in an epoch; null is endless
split: train  # any name; each split has its own samples
follow: false  # write with the weights that trainers publish, of their own copy of the model
learner: null  # or with those of this module, such as a small student or a peft model; `model` then gives the tokenizer
max_staleness: null  # a publisher gets no sample from weights more than this many versions old; null: no bound
