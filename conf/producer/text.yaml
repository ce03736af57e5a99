# Text files, tokenised and packed into sequences of one length
_target_: gensocket.producers.text.Text
path: ???  # a file or a folder: text, JSON, JSON Lines, CSV, TSV, Parquet or Arrow, maybe compressed
tokenizer: distilbert/distilgpt2  # a hub name or a folder
length: 128  # tokens in a sequence
document: file  # or line: what the end token follows in plain text
field: text  # the key or column that holds a record's document; null reads every file as plain text
encoding: utf-8  # of files that have no byte order mark
batch_size: 32  # sequences in a batch
shuffle: true  # a new order in each epoch
drop_last: false  # leave out an epoch's last batch if it is short
on_error: raise  # or skip: log a broken file or record, count it, and leave it out
