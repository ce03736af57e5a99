"""How text-to-image pipelines differ from Stable Diffusion's, in what they take and give."""

import functools
import importlib.util
import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gensocket.kit import UsageError

# A pipeline is refused if this matches its name or one of its arguments.
_REFUSED = {
    "makes video": r"Video|num_frames|video_length",
    "makes sound": r"Audio|Music|audio_",
    "makes embeddings for another pipeline": r"Prior",
    "needs a control image": r"Control|Adapter|^control_image$",
    "needs an image to start from": r"Img2Img|Inpaint|Edit(?!ing)|^(strength|mask_image)$",
    "needs boxes to place its subjects in": r"GLIGEN",
    "cannot give each sample its own noise": r"^(Amused|GlmImage|VQDiffusion)",
    "returns its images in a form of its own": r"LDM3D|^Kandinsky5|^ShapE",
}
# Most pipelines whose `image` defaults to None need one all the same. These do not.
_IMAGE_IS_OPTIONAL = ("Flux2Pipeline", "Flux2Klein", "FluxKontext", "ZImageOmni")
# Their latents are a sequence of 2x2 patches, row by row.
_PACKED = re.compile(r"(Flux|FluxKontext|Chroma|Krea2|(Qwen|Ovis|LongCat|NucleusMoE)Image)Pipeline")
# Tests show that a batch gives each of these the image that it gives alone. In others, such as
# CogView4 and Kandinsky 3, the batch's longest prompt changes every image.
_BATCHED = re.compile(
    r"(StableDiffusion(3|(XL)?(PAG)?)|LatentConsistencyModel|IF|LDMTextToImage"
    r"|Flux(Kontext|2|2Klein|2KleinKV)?|(Qwen|Ovis|Z|Ernie|LongCat|HiDream)Image|ZImageOmni|Chroma"
    r"|PixArt(Alpha|Sigma)|Sana(Sprint)?|HunyuanDiT|AuraFlow|CogView3Plus|Lumina2?"
    r"|Bria|Krea2|Ideogram4|StableUnCLIP|StableCascadeCombined)Pipeline"
)
_VARIED = re.compile(r"(StableDiffusion(3|XL)?|LatentConsistencyModel|Flux|(Qwen|Z)Image)Pipeline")
# A language model would rewrite the prompt at random, and the batch would hold the wrong one.
_REWRITERS = ("use_pe", "enable_prompt_rewrite")


def arguments_of(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline.__call__).parameters


def refusal(cls: type) -> str | None:
    """Why pipelines of this class cannot be served, if they cannot."""
    name = cls.__name__
    _, *arguments = inspect.signature(cls.__call__).parameters.values()
    words = [argument.name for argument in arguments]
    if "prompt" not in words:
        return "takes no prompt. For such a model, use producer=diffusion or class_diffusion"
    for reason, pattern in _REFUSED.items():
        if any(re.search(pattern, word) for word in (name, *words)):
            return reason
    if "image" in words and not name.startswith(_IMAGE_IS_OPTIONAL):
        return "is not known to work without an image"
    for argument in arguments:
        is_named = argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL)
        if is_named and argument.default is argument.empty and argument.name != "prompt":
            return f"needs {argument.name} as well as a prompt"
    for needed in ("generator", "height", "num_inference_steps", "output_type"):
        if needed not in words:
            return f"takes no {needed}"
    return None


def check_pipeline(pipeline: Any, model: str, latents: bool) -> None:
    """Raise unless the pipeline makes each image from a prompt and a generator alone."""
    name = type(pipeline).__name__
    if reason := refusal(type(pipeline)):
        raise UsageError(f"text_to_image cannot serve {model!r}: a {name} {reason}.")
    if name.startswith("PRX") and importlib.util.find_spec("ftfy") is None:
        raise UsageError(f"{model!r} cleans its prompts with ftfy. Run: pip install ftfy")
    decoders = (getattr(pipeline, part, None) for part in ("vae", "movq", "vqgan"))
    if latents and all(decoder is None for decoder in decoders):
        raise _no_latents(pipeline)


def from_images(pipeline: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The img2img pipeline with the same parts, and `options` with the same guidance for it."""
    from diffusers import AutoPipelineForImage2Image

    if not _VARIED.fullmatch(type(pipeline).__name__):
        raise UsageError(
            f"image_to_image cannot run a {type(pipeline).__name__}. Set model to a Stable "
            "Diffusion (1 to 3, or XL), LCM, FLUX.1, Qwen-Image or Z-Image checkpoint."
        )
    varying = AutoPipelineForImage2Image.from_pipe(pipeline)
    varying.set_progress_bar_config(disable=True)
    return varying, {"guidance_scale": arguments_of(pipeline)["guidance_scale"].default} | options


def call_options(pipeline: Any, steps: int, side: int | None, latents: bool) -> dict[str, Any]:
    """The arguments that make the pipeline honour the steps and the resolution."""
    from diffusers.image_processor import VaeImageProcessor

    # "pt" stays on the device, but without this processor it means [-1, 1] and no safety check.
    processed = isinstance(getattr(pipeline, "image_processor", None), VaeImageProcessor)
    images = "pt" if processed and getattr(pipeline, "vae", None) is not None else "np"
    options = {"num_inference_steps": steps, "output_type": "latent" if latents else images}
    where_taken: dict[str, Any] = dict.fromkeys(_REWRITERS, False)
    if steps != 2:
        where_taken["intermediate_timesteps"] = None  # Sana Sprint's default is for two steps.
    if side:
        options.update(height=side, width=side)
        where_taken["max_area"] = side * side
        # Binning draws at a trained size. Others then resize their images, but not their latents.
        if latents or type(pipeline).__name__.startswith("HunyuanDiT"):
            where_taken["use_resolution_binning"] = False
    taken = arguments_of(pipeline)
    return options | {name: value for name, value in where_taken.items() if name in taken}


def takes_batches(pipeline: Any) -> bool:
    """Whether an image is known not to depend on the other prompts of the same call."""
    return bool(_BATCHED.fullmatch(type(pipeline).__name__))


def seed_steps(scheduler: Any, generators: list[torch.Generator]) -> None:
    """Have the scheduler draw from these, even in a pipeline that does not hand them on."""
    step = type(scheduler).step
    if "generator" in inspect.signature(step).parameters:
        scheduler.step = functools.partial(step, scheduler, generator=generators)


def images_of(pipeline: Any, output: Any, side: int | None) -> torch.Tensor:
    """The output's images, as NCHW in [0, 1]."""
    images = output.images
    if isinstance(images, np.ndarray):
        images = torch.from_numpy(images).movedim(-1, 1)
    _check_side(pipeline, images.shape[2:], side)
    return images


def latents_of(pipeline: Any, output: Any, side: int | None) -> torch.Tensor:
    """The output's latents, as NCHW with the channels of the pipeline's decoder."""
    latents = output.images
    if not isinstance(latents, torch.Tensor):
        raise _no_latents(pipeline)
    if _PACKED.fullmatch(type(pipeline).__name__):
        rows = math.isqrt(latents.shape[1])
        latents = torch.pixel_shuffle(latents.mT.unflatten(2, (rows, rows)), 2)
    config = getattr(getattr(pipeline, "vae", None), "config", {})
    channels = config.get("latent_channels", config.get("z_dim"))
    if latents.ndim != 4 or channels not in (None, latents.shape[1]):
        raise _no_latents(pipeline)
    if factor := getattr(pipeline, "vae_scale_factor", None):
        _check_side(pipeline, [length * factor for length in latents.shape[2:]], side)
    return latents


def _check_side(pipeline: Any, size: Any, side: int | None) -> None:
    if side and tuple(size) != (side, side):
        raise UsageError(
            f"resolution is {side}, but {type(pipeline).__name__} made "
            f"{'×'.join(map(str, size))}. Set a size that it supports, or null."
        )


def _no_latents(pipeline: Any) -> UsageError:
    return UsageError(
        f"{type(pipeline).__name__} gives no latents in the shape that a decoder takes. "
        "Set latents=false."
    )
