# A folder of sound files, resampled and cut to one length
_target_: gensocket.producers.audio_folder.AudioFolder
root: ???  # the folder
sample_rate: 16000  # in Hz; every file is resampled to it and mixed down to mono
seconds: 1.0  # the length of a clip; a shorter file is padded with zeros
augment: true  # a clip from a random place; false takes the middle
labels: true  # a class per sub-folder, if there are any; false reads all files with no label
classes: null  # the sub-folders in the order of their labels, as [cat, dog]; null sorts them by name
batch_size: 64  # samples in a batch
shuffle: true  # a new order in each epoch
drop_last: false  # leave out an epoch's last batch if it is short
num_workers: null  # decoding threads; null is one per core, up to 16
on_error: raise  # or skip: log a broken file, count it, and leave it out
