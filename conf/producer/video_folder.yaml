# A folder of videos, cut into short clips
_target_: gensocket.producers.video_folder.VideoFolder
root: ???  # the folder
frames: 16  # pictures in a clip
fps: 8.0  # pictures per second of video, whatever the file's own rate
resolution: 112  # height and width, in pixels
augment: true  # a random start, crop and flip; false takes the middle and the central square
min_area: 0.3  # the smallest random crop, as a share of the picture
labels: true  # a class per sub-folder, if there are any; false reads all files with no label
classes: null  # the sub-folders in the order of their labels, as [cat, dog]; null sorts them by name
batch_size: 8  # samples in a batch
shuffle: true  # a new order in each epoch
drop_last: false  # leave out an epoch's last batch if it is short
num_workers: null  # decoding threads; null is one per core, up to 16
on_error: raise  # or skip: log a broken file, count it, and leave it out
pixels: float32  # in [0, 1]; or uint8, from 0 to 255 and a quarter of the bytes
