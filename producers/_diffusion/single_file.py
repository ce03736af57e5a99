"""Checkpoints that are one file of weights, with no configs."""

from pathlib import Path
from typing import Any

import torch

from gensocket.kit import UsageError
from gensocket.producers._models import hub

SUFFIXES = (".safetensors", ".ckpt")
_CONFIGS = ("*.json", "*.txt", "*.model", "*.jinja")
_SCHEDULER = "scheduler/scheduler_config.json"
_BASE = "pretrained_model_name_or_path"
_FIX = f"Put it in a copy of its base model's diffusers folder, beside {hub.INDEX}."


def configs_for(file: Path) -> Path:
    """The folder of the file's configs: its own, or else that of its family on the hub."""
    from diffusers.loaders import single_file_utils as formats

    if file.suffix not in SUFFIXES:
        raise UsageError(
            f"{file} is not a .safetensors or .ckpt file. Set model to one, or to a folder."
        )
    weights, folder = formats.load_single_file_checkpoint(str(file)), file.parent
    if not (folder / hub.INDEX).is_file():
        family = formats.infer_diffusers_model_type(weights)
        # diffusers takes whatever it does not know for Stable Diffusion 1.
        if family == "v1" and "model.diffusion_model.input_blocks.0.0.weight" not in weights:
            raise UsageError(
                f"{file} is not a checkpoint of a known family. If it is a LoRA, set lora to it."
            )
        if family == "v2":
            raise UsageError(f"{file} does not say whether it predicts noise or velocity. {_FIX}")
        base = hub.Repository(formats.fetch_diffusers_config(weights)[_BASE])
        try:
            base.file(_SCHEDULER, beside=_CONFIGS)
        except UsageError as error:
            raise UsageError(f"{file} needs its family's configs. {error} {_FIX}") from error
        folder = base.folder or folder
    if "v_pred" in weights and b"v_prediction" not in (folder / _SCHEDULER).read_bytes():
        raise UsageError(
            f"{file} predicts velocity, unlike its base model. {_FIX} There, set "
            "prediction_type to v_prediction in the scheduler's config."
        )
    return folder


def read_file(cls: Any, file: Path, configs: Path, dtypes: dict[str, torch.dtype]) -> Any:
    """A pipeline of this class, all of whose weights come from the file."""
    from diffusers.loaders.single_file_utils import SingleFileComponentError

    if not hasattr(cls, "from_single_file"):
        raise UsageError(f"A {cls.__name__} cannot be read from one file. Set model to a folder.")
    if len(dtypes) > 1:
        raise UsageError(f"{file} cannot run in float16 from one file. Set dtype=bfloat16.")
    try:
        pipeline = cls.from_single_file(str(file), config=str(configs), dtype=dtypes["default"])
        for part in pipeline.components.values():
            if isinstance(part, torch.nn.Module):
                part.cpu()  # A weight that was never filled in cannot be moved.
        return pipeline
    except (SingleFileComponentError, NotImplementedError) as error:
        raise UsageError(
            f"{file} lacks some weights ({hub.first_line(error)}). Use a checkpoint that includes "
            "its text encoders and VAE, or a diffusers folder."
        ) from error
