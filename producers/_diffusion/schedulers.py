"""Schedulers by name."""

import difflib
from typing import Any

from gensocket._errors import UsageError

# name: (class in diffusers, its options, default steps)
_NAMED: dict[str, tuple[str, dict[str, Any], int]] = {
    "auto": ("UniPCMultistepScheduler", {"use_karras_sigmas": True}, 10),
    "unipc": ("UniPCMultistepScheduler", {"use_karras_sigmas": True}, 20),
    "dpmpp": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}, 20),
    "euler": ("EulerDiscreteScheduler", {}, 50),
    "ddim": ("DDIMScheduler", {}, 50),
    "ddpm": ("DDPMScheduler", {}, 1000),
}


def check_scheduler(name: str) -> None:
    """Raise unless `name` is a scheduler."""
    names = [*_NAMED, "checkpoint"]
    if name not in names:
        close = difflib.get_close_matches(str(name).lower(), names, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UsageError(f"No scheduler named {name!r}.{hint} Choose from: {', '.join(names)}.")


def build_scheduler(name: str, pipeline: Any) -> tuple[Any, int]:
    """The scheduler for a pipeline's noise schedule, and its default number of steps."""
    import diffusers

    if name == "checkpoint":
        return pipeline.scheduler, 50
    class_name, options, steps = _NAMED[name]
    return getattr(diffusers, class_name).from_config(pipeline.scheduler.config, **options), steps
