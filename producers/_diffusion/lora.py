"""Finding a LoRA, and merging it into a pipeline's weights."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file

from gensocket.kit import OwnGenerators, UsageError, checks, require
from gensocket.producers._diffusion.parts import denoiser_of
from gensocket.producers._models import hub


def check_lora(lora: str | os.PathLike[str] | None, scale: float) -> tuple[str | None, float]:
    if lora is not None and not (isinstance(lora, (str, os.PathLike)) and str(lora)):
        raise UsageError(f"lora must be one file, folder or hub name, not {lora!r}.")
    scale = checks.number("lora_scale", scale)
    if lora is None and scale != 1:
        raise UsageError("lora_scale does nothing without a LoRA. Set lora too.")
    return None if lora is None else os.fspath(lora), float(scale)


def find_lora(lora: str) -> Path:
    """The file that `lora` names: itself, a folder's only one, or a hub `owner/name[/file]`."""
    require("peft", "text")
    path = Path(lora).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        return path / _only(lora, [file.name for file in path.iterdir()])
    name, file = "/".join(lora.split("/")[:2]), "/".join(lora.split("/")[2:])
    if not hub.HUB_NAME.fullmatch(name) or name.endswith(".safetensors"):
        raise UsageError(f"No LoRA at {lora!r}. Set lora to a file, a folder or a hub name.")
    if not file:
        try:
            files = hub.list_files(name)
        except UsageError as error:
            raise UsageError(f"lora: {error} For a cached LoRA, set lora={name}/FILE.") from error
        file = _only(lora, sorted(files))
    if found := hub.cached(name, file):
        return found
    if file not in hub.list_files(name):
        raise UsageError(f"No LoRA at {lora!r}: {name!r} has no file {file!r}.")
    from huggingface_hub import hf_hub_download

    with hub.downloading(lora):
        return Path(hf_hub_download(name, file))


def merge_lora(pipeline: Any, file: Path, scale: float) -> None:
    """Add the LoRA to the weights, so that a step costs no more than without it."""
    family = type(pipeline).__name__
    if not hasattr(pipeline, "load_lora_weights"):
        raise UsageError(f"diffusers cannot load a LoRA into a {family}. Leave lora null.")
    misfit = f"The LoRA {str(file)!r} does not fit this {family}"
    fix = "Set model to the one that it was trained on."
    try:
        with OwnGenerators(0):  # Its layers start from random weights.
            parts = _load(pipeline, file)
    except Exception as error:  # Each format's converter fails in its own way.
        raise UsageError(f"{misfit}: {hub.first_line(error)} {fix}") from error
    if not parts:  # diffusers only warns of it.
        raise UsageError(f"{misfit}: none of its weights belongs to a layer. {fix}")
    pipeline.fuse_lora(components=parts, lora_scale=scale)
    pipeline.unload_lora_weights()


def _load(pipeline: Any, file: Path) -> list[str]:
    """Add the LoRA's layers, and return the names of the parts that got some."""
    denoiser = denoiser_of(pipeline)
    with safe_open(file, "pt") as weights:
        roots = {key.partition(".")[0] for key in weights.keys()}  # noqa: SIM118
    if roots == {"base_model"} and (config := file.with_name("adapter_config.json")).is_file():
        # peft's own format keeps the LoRA's strength beside its weights.
        state = {k.removeprefix("base_model.model."): v for k, v in load_file(file).items()}
        denoiser.load_lora_adapter(state, prefix=None, metadata=json.loads(config.read_bytes()))
    elif roots <= {name for name, _ in denoiser.named_children()} - set(pipeline.components):
        denoiser.load_lora_adapter(str(file.parent), weight_name=file.name, prefix=None)
    else:
        pipeline.load_lora_weights(str(file.parent), weight_name=file.name)
    return [part for part, adapters in pipeline.get_list_adapters().items() if adapters]


def _only(lora: str, files: list[str]) -> str:
    found = sorted(file for file in files if file.endswith(".safetensors"))
    if len(found) != 1:
        raise UsageError(
            f"{lora!r} holds {len(found)} .safetensors files. Name the LoRA's own, as in "
            f"lora={lora}/{found[0] if found else 'FILE'}."
        )
    return found[0]
