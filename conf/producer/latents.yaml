# A folder of captioned images, as a diffusers pipeline's latents and text embeddings
_target_: gensocket.producers.latents.Latents
root: ???  # the folder
model: ???  # the pipeline whose VAE and text encoder are run: hub name or folder
revision: null  # a branch, tag or commit of a hub model
resolution: 512  # height and width of the images that the VAE gets
augment: false  # a random resized crop and flip; false takes the central square
min_area: 0.8  # the smallest random crop, as a share of the image
captions: true  # false serves latents alone; or choose .txt, or a table
caption_field: null  # a table's column of captions; null is text, caption, captions or prompt
encoding: utf-8  # of caption files that have no byte order mark, such as cp1252 or gbk
text_encoder: null  # the part that makes hidden; needed unless the denoiser takes just that, as in SD 1 and 2
max_length: null  # pad and cut captions to this many tokens; null is the pipeline's length
labels: false  # true adds label, with a class per sub-folder
keep_image: false  # true also serves image
dtype: auto  # of the models: float32, float16 or bfloat16; auto is half precision on a GPU
store_dtype: float32  # of latent and hidden: float32, float16 or bfloat16
batch_size: 8  # samples in a batch
shuffle: true  # a new order in each epoch
drop_last: false  # leave out an epoch's last batch if it is short
num_workers: null  # decoding threads; null is one per core, up to 16
on_error: raise  # or skip: log an image that is broken or has no caption, and leave it out
