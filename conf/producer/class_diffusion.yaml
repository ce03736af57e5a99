# Labelled images from a class-conditional diffusion model: a DiT, or a UNet with class embeddings
_target_: gensocket.producers.class_diffusion.ClassDiffusion
model: facebook/DiT-XL-2-256  # a diffusers pipeline: a hub name or a folder
revision: null  # a hub branch, tag or commit; null: the cached copy, or else the newest
variant: null  # which weight files, such as fp16; null: the plain ones, or else the only variant
classes: null  # a name for each of the model's classes; null: the checkpoint's, or else numbers
class_weights: null  # a list, or {name or number: weight}, which leaves out the rest; null: equal
guidance: null  # classifier-free guidance, where 1 is none; null: 4 for a DiT, 1 for a UNet
null_label: null  # the label that a UNet learned as "no class": guidance needs it, and it is never drawn
latents: false  # serve `latent` in place of `image`, with no decoding
batch_size: null  # null: suits the device and the image size (32x32: 8 on a CPU, 256 on a GPU)
steps: null  # null: the scheduler's usual number (auto: 10 for images up to 32x32, or else 20)
scheduler: auto  # auto (a few-step solver), unipc, dpmpp, euler, ddim, ddpm, checkpoint (its own), or a file from gensocket.tune
dtype: auto  # auto (float16 on a GPU; on a CPU float32, or bfloat16 where a fitted solver allows), float32, float16 or bfloat16
compile: false  # torch.compile the network: faster steps after a slow start
graphs: true  # on a GPU, replay the network from CUDA graphs
pixels: float32  # float32 in [0, 1], or uint8 in 0 to 255, which is a quarter of the bytes
noise: false  # also serve `noise`, the standard normal draw that each image starts from
views: null  # a number: each sample holds that many images of its class, along a second axis
size: null  # null: endless; a number: a fixed set, made again in a new order in each epoch
split: train  # any name; splits share no sample, so use another for validation
learner: null  # a classifier of the served images, which holds the weights that trainers publish
hardness: null  # how far each step is pushed toward images on which the learner is unsure; null: 0.4 with a learner
max_staleness: null  # a publisher gets no sample from weights more than this many versions old; null: no bound
