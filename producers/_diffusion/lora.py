"""Finding a LoRA, and merging it into a pipeline's weights."""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from gensocket.kit import OwnGenerators, UsageError, checks, require
from gensocket.producers._diffusion.parts import denoiser_of
from gensocket.producers._models import hub

_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_PEFT, _CONFIG = "base_model.model.", "adapter_config.json"
_UPS = (".lora_up.weight", ".lora_B.weight", ".lora.up.weight", "_lora.up.weight")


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
        return path / _only(lora, os.listdir(path))
    name, file = "/".join(lora.split("/")[:2]), "/".join(lora.split("/")[2:])
    if not hub.HUB_NAME.fullmatch(name) or name.endswith((".safetensors", *_PICKLES)):
        raise UsageError(f"No LoRA at {lora!r}. Set lora to a file, a folder or a hub name.")
    repository = hub.Repository(name)
    try:
        files = [] if file else list(repository.files)
    except UsageError as error:
        raise UsageError(f"lora: {error} For a cached LoRA, set lora={name}/FILE.") from error
    if (found := repository.file(file or _only(lora, files), beside=[_CONFIG])) is None:
        raise UsageError(f"No LoRA at {lora!r}: {name!r} has no file {file!r}.")
    return found


def merge_lora(pipeline: Any, file: Path, scale: float) -> None:
    """Add the LoRA to the weights, so that a step costs no more than without it."""
    family = type(pipeline).__name__
    if not hasattr(pipeline, "load_lora_weights"):
        raise UsageError(f"diffusers cannot load a LoRA into a {family}. Leave lora null.")
    with hub.explained(str(file), "the LoRA"):
        state, config = _read(file)
    try:
        with OwnGenerators(0):  # Its layers start from random weights.
            parts = _load(pipeline, file, state, config)
    except Exception as error:  # Each format's converter fails in its own way.
        raise UsageError(
            f"The LoRA {str(file)!r} does not fit this {family}: {hub.first_line(error)} "
            "Set model to the one that it was trained on."
        ) from error
    pipeline.fuse_lora(components=parts, lora_scale=scale)
    pipeline.unload_lora_weights()


def _load(pipeline: Any, file: Path, state: dict[str, torch.Tensor], config: Any) -> list[str]:
    """Add the LoRA's layers, and return the names of the parts that got some."""
    from peft.tuners.lora import LoraLayer

    denoiser, roots = denoiser_of(pipeline), {key.partition(".")[0] for key in state}
    pairs = sum(key.endswith(_UPS) for key in state)
    if config is None:
        _apply_alphas(state)
    if roots <= {name for name, _ in denoiser.named_children()} - set(pipeline.components):
        denoiser.load_lora_adapter(state, prefix=None, metadata=config)
    elif config is None:
        pipeline.load_lora_weights(state)
    else:
        pipeline.load_lora_weights(str(file.parent), weight_name=file.name)
    parts = [part for part, adapters in pipeline.get_list_adapters().items() if adapters]
    modules = (module for part in parts for module in getattr(pipeline, part).modules())
    layers = [module for module in modules if isinstance(module, LoraLayer)]
    if len(layers) < max(pairs, 1):  # diffusers only warns of it.
        raise ValueError(f"only {len(layers)} of its {pairs} layers are in the model.")
    if config is None:  # diffusers mixes up the strengths of layers that differ in rank.
        for layer in layers:
            layer.scaling = dict.fromkeys(layer.scaling, 1.0)
    return parts


def _read(file: Path) -> tuple[dict[str, torch.Tensor], Any]:
    """The weights, and the config that states their strength if one was saved."""
    if file.suffix in _PICKLES:
        try:
            state, config = dict(torch.load(file, "cpu", weights_only=True)), None
        except RuntimeError as error:
            raise ValueError("it is damaged. Copy it again, whole.") from error
    else:
        with safe_open(file, "pt") as weights:
            state, config = load_file(file), (weights.metadata() or {}).get("lora_adapter_metadata")
    beside = file.with_name(_CONFIG)
    if beside.is_file() and all(key.startswith(_PEFT) for key in state):
        state = {key.removeprefix(_PEFT): weight for key, weight in state.items()}
        config = beside.read_bytes()
    return state, json.loads(config) if config else None


def _apply_alphas(state: dict[str, torch.Tensor]) -> None:
    """Multiply each layer by its alpha / rank, and leave it an alpha that changes nothing."""
    for key, up in list(state.items()):
        for alpha in {key.removesuffix(ending) + ".alpha" for ending in _UPS} & state.keys():
            state[key] = up.float() * (state[alpha].item() / up.shape[1])
            state[alpha] = torch.tensor(float(up.shape[1]))


def _only(lora: str, files: list[str]) -> str:
    pickles = [file for file in files if re.search(r"(lora_weights|adapter_model)\.bin$", file)]
    found = sorted([file for file in files if file.endswith(".safetensors")] or pickles)
    if len(found) != 1:
        raise UsageError(
            f"{lora!r} holds {len(found)} LoRA files. Name the one to use, as in "
            f"lora={lora}/{found[0] if found else 'FILE'}."
        )
    return found[0]
