"""What the training loop asks of a task."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

Sums = dict[str, Tensor]
"""Totals that add up over batches. They stay on the device, so that no step waits for it."""

FIGURES = {
    "loss": ".4f",
    "text_loss": ".4f",
    "accuracy": ".1%",
    "explained": ".1%",
    "active": ".1f",
    "dead": ".1%",
}
"""Every figure that a task reports, and how it is shown."""


class Score(NamedTuple):
    loss: Tensor
    samples: int
    sums: Sums


class Objective(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def sizes(self) -> dict[str, int]:
        """What a model's null keys are filled in from."""

    def score(self, model: nn.Module, batch: Any, device: torch.device, first: int) -> Score | None:
        """`None` for a batch with no samples. `first` counts the samples before these."""

    def figures(self, sums: Sums) -> dict[str, Tensor]:
        """Some of `FIGURES`, with `loss` among them."""


def field_at(batch: Any, name: str) -> Any:
    """The part of `batch` that `info["fields"]` calls `name`."""
    if not name:
        return batch
    keys = {str(key): key for key in (batch if isinstance(batch, Mapping) else range(len(batch)))}
    # A key may have dots of its own.
    head = max((key for key in keys if f"{name}.".startswith(f"{key}.")), key=len, default=None)
    if head is None:
        raise KeyError(name)
    return field_at(batch[keys[head]], name[len(head) + 1 :])


def listed(info: dict[str, Any]) -> str:
    """A stream's fields, for an error."""
    found = ", ".join(f"{key or 'batch'} {field['shape']}" for key, field in info["fields"].items())
    return f"stream {info['name']!r} has: {found}"
