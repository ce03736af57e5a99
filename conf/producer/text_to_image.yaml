# Images from prompts, with Stable Diffusion and its kin
_target_: gensocket.producers.text_to_image.TextToImage
model: stable-diffusion-v1-5/stable-diffusion-v1-5  # a hub name, a diffusers folder, or a .safetensors or .ckpt file
revision: null  # a hub branch, tag or commit; null: the cached copy, or else the newest
variant: null  # which weight files, such as fp16; null: the plain ones, or else the only variant
lora: null  # a LoRA to merge in: a file, a folder, or a hub owner/name[/file]
lora_scale: 1.0  # its strength
prompts: null  # a list of prompts; give this, prompt_file or classes
prompt_file: null  # one prompt per line, or CSV, TSV, JSON, JSON Lines or Parquet, maybe with a `label`
prompt_field: null  # the column or key that holds the prompt; null: prompt, prompts, caption or text
encoding: utf-8  # of a prompt file that has no byte order mark, such as cp1252 or gbk
classes: null  # class names, for the template or to order a file's labels
template: a photo of a {}  # one or a list; {} stands for the class name
class_weights: null  # a list, or {name or number: weight}, which leaves out the rest; null: each prompt in turn
negative_prompt: null  # what guidance steers away from
guidance: null  # the pipeline's guidance scale; null: its default, or none for a distilled model
resolution: null  # the image's side in pixels; null: the model's own
latents: false  # serve `latent` in place of `image`, with no decoding and no safety check
batch_size: null  # null: suits the device and the model's image size
steps: null  # null: the scheduler's usual number, or 4 for a distilled model
scheduler: checkpoint  # checkpoint (its own), auto (a few-step solver), unipc, dpmpp, euler, ddim or ddpm
dtype: auto  # auto (the model's half precision on a GPU, float32 on a CPU), float32, float16 or bfloat16
compile: false  # torch.compile the network: faster steps after a slow start
pixels: float32  # float32 in [0, 1], or uint8 in 0 to 255, which is a quarter of the bytes
noise: false  # also serve `noise`, the standard normal draw that each image starts from
views: null  # a number: each sample holds that many images of its prompt, along a second axis
size: null  # null: endless; a number: a fixed set, made again in a new order in each epoch
split: train  # any name; splits share no sample, so use another for validation
learner: null  # a classifier of the served images, which holds the weights that trainers publish
hardness: null  # how far each step is pushed toward images on which the learner is unsure; null: 0.4 with a learner
max_staleness: null  # a publisher gets no sample from weights more than this many versions old; null: no bound
