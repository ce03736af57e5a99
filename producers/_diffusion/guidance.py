"""Guidance that a pipeline really applies, and the defaults of distilled models."""

import logging
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from gensocket.kit import UsageError
from gensocket.producers._diffusion.families import arguments_of
from gensocket.producers._diffusion.parts import denoiser_of

log = logging.getLogger(__name__)

_SOUNDS_DISTILLED = re.compile(r"turbo|lightning|schnell|lcm|tcd|hyper-?(sd|flux)|dmd|\dsteps?")


class Defaults(NamedTuple):
    steps: int
    guidance: float | None


def distilled_defaults(pipeline: Any, names: Sequence[str], steps: int | None) -> Defaults | None:
    """What a few-step model wants, where its pipeline's defaults are those of its teacher.

    `names` are the model's and its LoRA's. A model that only seems distilled needs `steps`.
    """
    family, scheduler = type(pipeline).__name__, pipeline.scheduler
    name = " ".join(PurePath(name).name.lower() for name in names)
    trailing = scheduler.config.get("timestep_spacing") == "trailing"
    if (
        type(scheduler).__name__ in ("LCMScheduler", "TCDScheduler")
        or (family == "FluxPipeline" and not _embeds_guidance(pipeline))  # schnell
        or (family.startswith("Flux2Klein") and pipeline.config.get("is_distilled"))
        or (family.startswith("StableDiffusion") and trailing and "turbo" in name)
    ):
        guided = _embeds_guidance(pipeline) or "guidance_scale" not in arguments_of(pipeline)
        defaults = Defaults(4, None if guided else 1.0)
        log.info("A distilled model: by default 4 steps, without classifier-free guidance.")
        return defaults
    # Trailing steps also serve models that start from pure noise, but those predict velocity.
    like_turbo = trailing and scheduler.config.get("prediction_type") == "epsilon"
    suspect = like_turbo or pipeline.config.get("is_distilled") or _SOUNDS_DISTILLED.search(name)
    if suspect and steps is None:
        raise UsageError(
            f"{' with '.join(names)} looks distilled, so the defaults of a {family} may not suit "
            "it. Set steps and guidance as its model card says: often 1 to 8 steps, and guidance=0."
        )
    return None


def guidance_options(
    pipeline: Any, guidance: float | None, negative: str | None, steps: int | None
) -> dict[str, Any]:
    """The pipeline's arguments for `guidance` and `negative`. One that it ignores is refused."""
    family, taken = type(pipeline).__name__, arguments_of(pipeline)
    embedded = _embeds_guidance(pipeline)
    # FLUX.1 and Qwen-Image keep `guidance_scale` for the embedding, which not all of them have.
    steering = "true_cfg_scale" if "true_cfg_scale" in taken else "guidance_scale"
    key = "guidance_scale" if embedded else steering
    if embedded and "distilled_guidance_scale" in taken:
        key = "distilled_guidance_scale"
    options: dict[str, Any] = {key: guidance, "negative_prompt": negative}
    options = {name: value for name, value in options.items() if value is not None}
    if refused := [name for name in options if name not in taken]:
        raise UsageError(f"{family} takes no {refused[0].removesuffix('_scale')}. Leave it null.")
    if "guidance_schedule" in taken:  # Ideogram has a scale for each of its usual steps.
        if guidance is not None:
            return options | {"guidance_schedule": None}
        if steps not in (None, len(taken["guidance_schedule"].default)):
            raise UsageError(f"{family}'s own guidance does not fit {steps} steps. Set guidance.")
        return options
    if steering in taken:
        scale = options.get(steering, taken[steering].default)
        steers = scale is None or _steers(pipeline, scale)
    else:
        steers = getattr(pipeline, "guider", True) is not None
    # In a combined pipeline, the prior reads the negative prompt under a guidance of its own.
    steers = steers or family.endswith("CombinedPipeline")
    if guidance is not None and guidance > 1 and not (steers or embedded):
        raise UsageError(f"This {family} is distilled, and ignores guidance. Leave it null.")
    if negative and not steers:
        fix = "Leave it null" if embedded else "Set guidance above 1, or leave it null"
        raise UsageError(
            f"This {family} would run without classifier-free guidance, and so ignore "
            f"negative_prompt. {fix}."
        )
    if steers and "true_cfg_scale" in options:
        options.setdefault("negative_prompt", " ")  # Without one, the scale is ignored.
    return options


def _embeds_guidance(pipeline: Any) -> bool:
    """Whether the network takes the scale as an input, in place of a second, unprompted pass."""
    config = getattr(denoiser_of(pipeline), "config", {})
    return bool(config.get("guidance_embeds") or config.get("time_cond_proj_dim"))


def _steers(pipeline: Any, scale: float) -> bool:
    """Whether the pipeline runs classifier-free guidance at this scale. Not all start above 1."""
    pipeline._guidance_scale = scale  # Where each call puts it, for the property to read.
    return bool(getattr(pipeline, "do_classifier_free_guidance", scale > 1))
