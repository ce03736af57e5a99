# A chat model's answers to your prompts
_target_: gensocket.producers.chat.Chat
model: HuggingFaceTB/SmolLM2-135M-Instruct  # a transformers model with a chat template: hub name or folder
revision: null  # a branch, tag or commit of a hub model
batch_size: 32  # samples in a batch
prompts: null  # a list of strings, or of lists of messages
prompt_file: null  # or a file of them: one per line, or CSV, TSV, JSON, JSON Lines or Parquet
prompt_field: null  # the column or key that holds the prompt; null: messages, prompt, prompts, caption or text
encoding: utf-8  # of a prompt file that has no byte order mark, such as cp1252 or gbk
system: null  # the system message of each prompt that has none
answers: 1  # to each prompt in an epoch
max_new_tokens: 256  # the most tokens in an answer
length: null  # tokens in a row, with padding; null is the longest prompt plus max_new_tokens
stop: null  # strings that end an answer, such as ["\n"]
temperature: 1.0  # lower is more predictable; 0 always takes the likeliest token
top_k: 50  # sample among this many of the likeliest tokens; null is all
top_p: 1.0  # and among the likeliest that add up to this probability
dtype: auto  # float32, float16 or bfloat16; auto is half precision on a GPU
url: null  # ask this vLLM or llama.cpp server, such as http://127.0.0.1:8000/v1; its key is in GENSOCKET_API_KEY
parallel: 32  # requests that the server is sent at once
follow: false  # write with the weights that trainers publish, of their own copy of the model
learner: null  # or with those of this module, such as a small student or a peft model; `model` then gives the tokenizer
max_staleness: null  # a publisher gets no sample from weights more than this many versions old; null: no bound
