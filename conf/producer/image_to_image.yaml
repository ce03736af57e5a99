# Variations of another producer's images: each is noised part of the way, and denoised
defaults:
  - /producer@source: shapes  # choose with producer@producer.source=NAME
  - _self_
_target_: gensocket.producers.image_to_image.ImageToImage
model: google/ddpm-cifar10-32  # any model of diffusion or class_diffusion, or a text pipeline
revision: null  # a hub branch, tag or commit; null: the cached copy, or else the newest
variant: null  # which weight files, such as fp16; null: the plain ones, or else the only variant
strength: 0.3  # the share of the steps that run: a little keeps the image, and 1 all but ignores it
field: image  # a key or a position
steps: null  # of a whole trajectory; null: the scheduler's usual number
scheduler: null  # auto, unipc, dpmpp, euler, ddim, ddpm or checkpoint; null: auto, or for a text model checkpoint
guidance: null  # for a class or text model; null: as in class_diffusion or text_to_image
classes: null  # a class model's names for its classes; null: the checkpoint's
labels: by_name  # match the source's classes to a class model's by_name, or take their numbers as_is
null_label: null  # the label that a UNet learned as "no class"
prompt_field: null  # for a text model; null: caption, or else prompt, or else the class in the template
template: a photo of a {}  # {} stands for the class name
negative_prompt: null  # what a text model's guidance steers away from
lora: null  # a LoRA to merge into a text model
lora_scale: null  # its strength; null is 1
dtype: auto  # auto (half precision on a GPU, float32 on a CPU), float32, float16 or bfloat16
compile: false  # torch.compile the network: faster steps after a slow start
graphs: null  # false: no CUDA graphs; null: on a GPU, for all but text models
batch_size: null  # samples in a batch; null takes the source's
