"""What `encode` asks of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gensocket.producer import Producer

SPARSE = ("top_logits", "sampled_logits")
SOFTMAXED = ("soft_label", *SPARSE)
FROM_LOGITS = ("logits", *SOFTMAXED)
OUTPUTS = ("features", *FROM_LOGITS, "latent", "hidden")
MAIN = ""
"""In `Fields`, the name of the one tensor that is the `output`."""

Field = str | int | list[str | int] | dict[str, str | int]
Fields = dict[str, torch.Tensor]
Inputs = dict[Any, Any]
"""The model's inputs in order, each under its argument's name or else its field's."""


@dataclass(frozen=True)
class Request:
    output: str | None
    layers: list[str]
    temperature: float
    top_k: int
    resolution: int | None
    tokenizer: str | None
    max_length: int | None
    field: Field
    source: Producer
    warn: Callable[[str], None]
    device: torch.device
    precision: torch.dtype
