"""What the training loop asks of a task, which is built from a stream's info and the settings."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from gensocket._batch.tree import children

Sums = dict[str, Tensor]
"""Totals that add up over batches. They stay on the device, so that no step waits for it."""


class Score(NamedTuple):
    loss: Tensor
    samples: int
    sums: Sums


class Task(Protocol):
    name: str
    fields: list[str]
    """What it reads of a batch, as `info["fields"]` names it."""
    facts: dict[str, Any]
    """What a model's null keys are filled in from."""

    def score(self, model: nn.Module, batch: Any, device: torch.device, first: int) -> Score | None:
        """`None` for a batch with no samples. `first` counts the samples before these."""

    def figures(self, sums: Sums) -> dict[str, Tensor]:
        """Some of `report.FIGURES`, with `loss` among them."""


def field_at(batch: Any, name: str) -> Any:
    """The part of `batch` that `info["fields"]` calls `name`. A key may have dots of its own."""
    if not name:
        return batch
    parts = {str(key): part for key, part in children(batch)}
    head = max((key for key in parts if f"{name}.".startswith(f"{key}.")), key=len)
    return field_at(parts[head], name[len(head) + 1 :])


def listed(info: dict[str, Any]) -> str:
    """A stream's fields, for an error."""
    found = ", ".join(f"{key or 'batch'} {field['shape']}" for key, field in info["fields"].items())
    return f"stream {info['name']!r} has: {found}"
