"""Checkpoints that are one file of weights, with no configs."""

import json
import logging
from pathlib import Path
from typing import Any

import torch

from gensocket.kit import UsageError
from gensocket.producers._models import hub

log = logging.getLogger(__name__)

SUFFIXES = (".safetensors", ".ckpt")
_FIX = f"Put it in a copy of its base model's diffusers folder, beside {hub.INDEX}."


def configs_for(file: Path, model: str) -> Path:
    """The folder of the file's configs: its own, or else that of its family on the hub."""
    if file.suffix not in SUFFIXES:
        raise UsageError(
            f"{model!r} is not a .safetensors or .ckpt file. Set model to one, or to a folder."
        )
    from diffusers.loaders.single_file_utils import load_single_file_checkpoint

    weights = load_single_file_checkpoint(str(file))
    beside = (file.parent / hub.INDEX).is_file()
    folder = file.parent if beside else _family_configs(weights, model)
    if "v_pred" in weights:
        scheduler = json.loads((folder / "scheduler/scheduler_config.json").read_bytes())
        if scheduler.get("prediction_type") != "v_prediction":
            raise UsageError(
                f"{model!r} predicts velocity, unlike its base model. {_FIX} There, set "
                "prediction_type to v_prediction in the scheduler's config."
            )
    return folder


def _family_configs(weights: dict[str, Any], model: str) -> Path:
    from diffusers.loaders import single_file_utils as formats

    family = formats.infer_diffusers_model_type(weights)
    # diffusers takes whatever it does not know for Stable Diffusion 1.
    if family == "v1" and "model.diffusion_model.input_blocks.0.0.weight" not in weights:
        raise UsageError(
            f"{model!r} is not a checkpoint of a known family. If it is a LoRA, set lora to it."
        )
    if family == "v2":
        raise UsageError(f"{model!r} does not say whether it predicts noise or velocity. {_FIX}")
    name = formats.fetch_diffusers_config(weights)["pretrained_model_name_or_path"]
    log.info("Reading %s with the configs of %s", model, name)
    try:
        return hub.fetch(name, None, lambda at: (at / hub.INDEX).is_file(), lambda _: [*hub.SMALL])
    except UsageError as error:
        raise UsageError(f"{model!r} needs its family's configs. {error} {_FIX}") from error


def read_file(cls: Any, file: Path, configs: Path, model: str, **options: Any) -> Any:
    """A pipeline of this class, all of whose weights come from the file."""
    from diffusers.loaders.single_file_utils import SingleFileComponentError

    if not hasattr(cls, "from_single_file"):
        raise UsageError(f"A {cls.__name__} cannot be read from one file. Set model to a folder.")
    fix = "Use a checkpoint that includes its text encoders and VAE, or a diffusers folder."
    try:
        pipeline = cls.from_single_file(str(file), config=str(configs), **options)
    except SingleFileComponentError as error:
        raise UsageError(f"{model!r} lacks a part. {hub.first_line(error)} {fix}") from error
    except NotImplementedError as error:  # From moving a weight that was never filled in.
        raise UsageError(f"{model!r} lacks some weights. {fix}") from error
    for name, part in pipeline.components.items():
        if isinstance(part, torch.nn.Module) and any(w.is_meta for w in part.parameters()):
            raise UsageError(f"{model!r} lacks weights for its {name}. {fix}")
    return pipeline
