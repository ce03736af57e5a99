# Images from an unconditional diffusion model, made as the trainers ask for them
_target_: gensocket.producers.diffusion.Diffusion
model: google/ddpm-cifar10-32  # a diffusers pipeline: a hub name or a folder
revision: null  # a hub branch, tag or commit; null: the cached copy, or else the newest
variant: null  # which weight files, such as fp16; null: the plain ones, or else the only variant
batch_size: null  # null: suits the device and the image size (32x32: 8 on a CPU, 256 on a GPU)
steps: null  # null: the scheduler's usual number (auto: 5 for the default model, else 10 up to 32x32, else 20)
scheduler: auto  # auto (a few-step solver), unipc, dpmpp, euler, ddim, ddpm, checkpoint (its own), or a file from gensocket.tune
dtype: auto  # auto (float16 on a GPU; on a CPU float32, or bfloat16 where a fitted solver allows), float32, float16 or bfloat16
compile: false  # torch.compile the network: faster steps after a slow start
graphs: true  # on a GPU, replay the network from CUDA graphs
pixels: float32  # float32 in [0, 1], or uint8 in 0 to 255, which is a quarter of the bytes
noise: false  # also serve `noise`, the standard normal draw that each image starts from
size: null  # null: endless; a number: a fixed set, made again in a new order in each epoch
split: train  # any name; splits share no sample, so use another for validation
