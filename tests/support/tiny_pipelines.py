"""Diffusers pipelines of the real classes, with random weights, that run in milliseconds."""

import json
import string

import diffusers
import torch

from gensocket.producers._diffusion.noise import sample_generators

CPU = torch.device("cpu")


def ready(producer, seed=0, device=CPU):
    producer.setup(device, seed)
    return producer


def generators(indices):
    """The noise of a producer that has the default seed and split."""
    return sample_generators(0, "train", indices)


def images_of(pipeline, *args, **options):
    pipeline.set_progress_bar_config(disable=True)
    images = pipeline(*args, output_type="np", **options).images
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def unet(channels=3, **options):
    torch.manual_seed(0)
    return diffusers.UNet2DModel(
        **{"sample_size": 8, "in_channels": channels, "out_channels": channels, **options},
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=4,
    )


def ddpm(scheduler=None, **options):
    """Predicts velocity, with which random weights give images that are not saturated."""
    scheduler = scheduler or diffusers.DDPMScheduler(prediction_type="v_prediction")
    return diffusers.DDPMPipeline(unet=unet(**options), scheduler=scheduler)


def vae():
    torch.manual_seed(0)
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    )


def _latent_scheduler():
    return diffusers.DDIMScheduler(
        prediction_type="v_prediction", clip_sample=False, steps_offset=1
    )


def save_dit(folder):
    torch.manual_seed(0)
    transformer = diffusers.DiTTransformer2DModel(
        sample_size=4, num_layers=1, attention_head_dim=8, num_attention_heads=2, out_channels=8
    )
    diffusers.DiTPipeline(transformer, vae(), _latent_scheduler()).save_pretrained(folder)
    index = folder / "model_index.json"
    names = {"0": "tench, Tinca tinca", "1": "goldfish", "134": "crane", "517": "crane"}
    index.write_text(json.dumps({**json.loads(index.read_text()), "id2label": names}))


def save_stable_diffusion(folder, blank_all=False):
    import transformers
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    torch.manual_seed(0)
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    words = {word: n for n, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    (folder / "vocab.json").write_text(json.dumps(words))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    text = dict(sizes, vocab_size=len(words), bos_token_id=0, eos_token_id=1, pad_token_id=1)
    vision = dict(sizes, image_size=8, patch_size=4)
    checker = StableDiffusionSafetyChecker(
        transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    )
    checker.concept_embeds_weights.fill_(-2 if blank_all else 2)  # Thresholds on a cosine.
    diffusers.StableDiffusionPipeline(
        vae=vae(),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text)),
        tokenizer=transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=32),
        unet=diffusers.UNet2DConditionModel(
            sample_size=4,
            block_out_channels=(8,),
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("CrossAttnUpBlock2D",),
            layers_per_block=1,
            cross_attention_dim=8,
            attention_head_dim=2,
            norm_num_groups=4,
        ),
        scheduler=_latent_scheduler(),
        safety_checker=checker,
        feature_extractor=transformers.CLIPImageProcessor(size=8, crop_size=8),
    ).save_pretrained(folder)
