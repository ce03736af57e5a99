# A folder of images, with a class per sub-folder or no labels
_target_: gensocket.producers.image_folder.ImageFolder
root: ???  # the folder
resolution: 224  # height and width, in pixels
augment: true  # a random resized crop and flip; false takes the central square
min_area: 0.08  # the smallest random crop, as a share of the image
labels: true  # a class per sub-folder, if there are any; false reads all files with no label
classes: null  # the sub-folders in the order of their labels, as [cat, dog]; null sorts them by name
batch_size: 64  # samples in a batch
shuffle: true  # a new order in each epoch
drop_last: false  # leave out an epoch's last batch if it is short
num_workers: null  # decoding threads; null is one per core, up to 16
on_error: raise  # or skip: log a broken file, count it, and leave it out
pixels: float32  # in [0, 1]; or uint8, from 0 to 255 and a quarter of the bytes
cache_gb: 0  # gigabytes of memory in which decoded images are kept for later epochs
captions: null  # null adds caption if there are any; true insists; false; or choose .txt, or a table
caption_field: null  # a table's column of captions; null is text, caption, captions or prompt
encoding: utf-8  # of caption files that have no byte order mark, such as cp1252 or gbk
