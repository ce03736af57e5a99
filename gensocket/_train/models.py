"""The models of conf/model that no task has to itself, and fitting any model to a stream."""

from typing import Any

import torch
from torch import nn

from gensocket._base import checks
from gensocket._base.errors import UsageError, require
from gensocket._cli import hydra_app
from gensocket.producers._models import words
from gensocket.producers._models.checkpoint import Checkpoint

_MLP_SIDE = 16
SIZES = ("num_classes", "vocab_size", "in_features")


def cnn(*, in_channels: int, num_classes: int, width: int) -> nn.Module:
    checks.whole("model.width", width)
    layers: list[nn.Module] = []
    for channels in (width, 2 * width, 4 * width):
        convolution = nn.Conv2d(in_channels, channels, 3, stride=2, padding=1)
        layers += [convolution, nn.GroupNorm(1, channels), nn.ReLU()]
        in_channels = channels
    # Pooling to 2x2 keeps which way up the picture is.
    head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * in_channels, num_classes)]
    return nn.Sequential(*layers, *head)


def mlp(*, in_channels: int, image_size: int, num_classes: int, width: int) -> nn.Module:
    checks.whole("model.width", width)
    side = min(image_size, _MLP_SIDE)
    return nn.Sequential(
        *(nn.AdaptiveAvgPool2d(side), nn.Flatten()),
        *(nn.Linear(in_channels * side**2, width), nn.LayerNorm(width), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU()),
        nn.Linear(width, num_classes),
    )


def causal_lm(*, name: str, revision: str | None, vocabulary: str | None) -> nn.Module:
    checkpoint = Checkpoint(name, revision, "text")
    if vocabulary and not words.reads(checkpoint.tokenizer(), vocabulary):
        raise UsageError(f"{name!r} reads other tokens. Choose one with the teacher's tokenizer.")
    return checkpoint.model("AutoModelForCausalLM", torch.float32)[0]


def learner(config: dict[str, Any], facts: dict[str, Any], run: str) -> nn.Module:
    """A job's model in its producer. `run` is in the stream's name, so that no other steers it."""
    model = build(config, facts)
    if white := facts.get("white"):  # It is given pixels as they are served.
        model.register_forward_pre_hook(lambda _, inputs: inputs[0] / white)
    return model


def build(config: dict[str, Any], known: dict[str, Any]) -> nn.Module:
    """The model of `config`, with its null keys filled in from the stream."""
    library = str(config.get("_target_")).partition(".")[0]
    if library in ("torchvision", "timm"):
        require(library, "models")
    lacking = [key for key in SIZES if config.get(key, 0) is None and key not in known]
    if lacking and library in ("gensocket", "torchvision", "timm"):
        raise UsageError(
            f"The model wants {lacking[0]}, which this task does not have. Leave model out, or "
            "choose the task that it is for."
        )
    filled = {key: known.get(key) if value is None else value for key, value in config.items()}
    model = hydra_app.build(filled, "model")
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model's _target_ gave a {type(model).__name__}, not an nn.Module.")
    if known.get("in_channels") == 1 and not {"in_channels", "in_chans"} & set(config):
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].expand(-1, 3, -1, -1))
    return model
