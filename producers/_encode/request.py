"""What `encode` asks of a model, and what every kind of model offers it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

SPARSE = ("top_logits", "sampled_logits")
SOFTMAXED = ("soft_label", *SPARSE)
FROM_LOGITS = ("logits", *SOFTMAXED)
OUTPUTS = ("features", *FROM_LOGITS, "latent", "hidden")
MAIN = ""
"""In `Fields`, the name of the one tensor that is the `output`."""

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
    by_name: bool
    """Whether `field` names the model's arguments."""
    sample_rate: int | None
    """Of the source's sound, if it states one."""
    warn: Callable[[str], None]
    device: torch.device
    precision: torch.dtype

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """For a module of the user's, which keeps its weights. A named one loads in `precision`."""
        if self.precision == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.precision)


class Runner(Protocol):
    module: Any
    about: dict[str, Any]
    """What the stream's info says of the model."""

    def __call__(self, inputs: Inputs) -> Fields: ...
