"""Schedulers by name, and fitted ones by file."""

import difflib
import inspect
import os
from pathlib import Path
from typing import Any

from gensocket.kit import UsageError
from gensocket.producers._diffusion.parts import decoder_of, sample_shape
from gensocket.producers._diffusion.table import can_guess

# name: (class in diffusers, usual number of steps)
_NAMED = {
    "unipc": ("UniPCMultistepScheduler", 20),
    "dpmpp": ("DPMSolverMultistepScheduler", 20),
    "euler": ("EulerDiscreteScheduler", 50),
    "ddim": ("DDIMScheduler", 50),
    "ddpm": ("DDPMScheduler", 1000),
}
_NAMES = ("auto", *_NAMED, "checkpoint")
# Distilled models have a DDPM's noise schedule, but work only with their own sampler.
_DISTILLED = ("LCMScheduler", "TCDScheduler")
# Their loops leave out steps that the other schedulers need.
_ONLY = {
    "Kandinsky3Pipeline": ("ddim", "ddpm"),
    "LDMTextToImagePipeline": ("auto", "unipc", "dpmpp", "ddim", "ddpm"),
}


def check_scheduler(name: str | os.PathLike[str]) -> str | Path:
    """A scheduler's name, or the path of a fitted one."""
    if name in _NAMES:
        return str(name)
    if isinstance(name, str | os.PathLike):
        path = Path(name).expanduser().absolute()
        if path.suffix or path.is_file() or os.sep in str(name):
            return path
    names = [*_NAMES, *(path.name for path in Path().glob("*.json"))]
    close = difflib.get_close_matches(str(name).lower().split("scheduler")[0], names, 1, 0.5)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise UsageError(
        f"No scheduler named {name!r}.{hint} Choose from: {', '.join(_NAMES)}, or a file from "
        "python -m gensocket.tune."
    )


def check_fittable(scheduler: Any) -> None:
    """Raise unless a table can solve the model for which `auto` chose this scheduler."""
    if type(scheduler).__name__ != "FewStepScheduler" or not can_guess(scheduler.config):
        raise UsageError(
            "A fitted solver cannot run a model with dynamic thresholding, or a consistency, "
            "distilled or score-based one, which needs its own scheduler. Set scheduler=auto."
        )


def build_scheduler(name: str, pipeline: Any, steps: int | None) -> tuple[Any, int]:
    """The scheduler for a pipeline's noise schedule, and `steps` or else its usual number.

    `auto` gives way to the checkpoint's own if no other would be right.
    """
    own, taken = pipeline.scheduler, inspect.signature(pipeline.__call__).parameters
    family, kind = type(pipeline).__name__, type(own).__name__
    has_betas = "beta_schedule" in own.config and hasattr(own, "alphas_cumprod")
    # Flow models and CogView keep a DDPM's betas in their configs, but use other noise levels.
    other_levels = own.config.get("use_flow_sigmas") or "snr_shift_scale" in own.config
    # The loops of IF and Kandinsky read their own scheduler's variance, or hold another copy of it.
    is_tied = "prompt" in taken and decoder_of(pipeline) is None
    usable = _ONLY.get(family, () if other_levels or is_tied else _NAMES) if has_betas else ()
    if name == "checkpoint" or (name == "auto" and (name not in usable or kind in _DISTILLED)):
        if kind == "DPMSolverSDEScheduler":
            raise UsageError(
                f"{kind} draws noise that cannot follow the seed. Set scheduler=dpmpp."
            )
        scheduler, usual = own, getattr(taken.get("num_inference_steps"), "default", None) or 50
    elif name in usable:
        scheduler, usual = _convert(name, pipeline)
    else:
        raise UsageError(
            f"scheduler={name} cannot run this {family}, which was made for {kind}. "
            "Set scheduler=checkpoint."
        )
    most = len(own.alphas_cumprod) if has_betas else None
    if most and steps and steps > most:
        raise UsageError(f"steps is {steps}, but the model has only {most} noise levels.")
    return scheduler, steps or min(usual, most or usual)


def _convert(name: str, pipeline: Any) -> tuple[Any, int]:
    import diffusers

    from gensocket.producers._diffusion.few_step import MAX_SIGMA, FewStepScheduler

    own, pixels = pipeline.scheduler, decoder_of(pipeline) is None
    if name == "auto":
        # Ten steps were measured on small images only, so other models get a margin.
        small = pixels and max(sample_shape(pipeline)[1:]) <= 32
        cls, usual = FewStepScheduler, 10 if small else 20
    else:
        cls, usual = getattr(diffusers, _NAMED[name][0]), _NAMED[name][1]
    options: dict[str, Any] = {}
    if own.config.beta_schedule not in ("linear", "scaled_linear", "squaredcos_cap_v2"):
        options["trained_betas"] = own.betas.tolist()
    if not pixels and name in ("ddim", "ddpm"):
        options["clip_sample"] = False
    if name in ("unipc", "dpmpp"):
        # Karras steps crowd at the top, which is wasted on a schedule that starts very high.
        top = (1 / own.alphas_cumprod[-1] - 1).sqrt()
        options.update(use_karras_sigmas=bool(top <= MAX_SIGMA))
        options.update(use_exponential_sigmas=False, use_beta_sigmas=False)
    if name == "dpmpp":
        options["variance_type"] = None  # The loop has already dropped a learned variance.
    clips = own.config.get("clip_sample") and own.config.get("clip_sample_range", 1) == 1
    if (
        name in ("auto", "unipc", "dpmpp")
        and pixels
        and clips
        and not own.config.get("thresholding")
    ):
        # These solvers have no clip_sample, and a threshold of 1 does the same.
        options.update(thresholding=True, sample_max_value=1.0)
    return cls.from_config(own.config, **options), usual
