"""Mixing the rows of many batches, such as the tokens of a layer's activations."""

import contextlib
import math
from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from gensocket import kit
from gensocket.kit import Samples, UsageError, checks
from gensocket.producers._stages.buffer import Buffer
from gensocket.producers._stages.flatten import Flatten
from gensocket.producers._stages.thread import Arrivals, Buffered

__all__ = ["Shuffle"]


class Shuffle(Buffered):
    """Serves each of the source's rows once an epoch, drawn at random from the `capacity` held.

    A row is a sample, or with `flatten` a token: padding is then left out, and a sequence's other
    fields are repeated for each of its tokens. The source makes its next batch on another thread.
    It is sequential, because a batch depends on the buffer. `conf/producer/shuffle.yaml` describes
    the arguments.
    """

    def __init__(
        self,
        *,
        source: Any,
        capacity: int = 4096,
        batch_size: int | None = None,
        flatten: bool | Sequence[str | int] = False,
        mask: str | int | bool | None = None,
    ) -> None:
        super().__init__(source, capacity, batch_size)
        self._flatten = _flattener(flatten, mask)

    def setup(self, device: torch.device, seed: int) -> None:
        super().setup(device, seed)
        self.size = None if self._flatten else kit.epoch_size(self.source)

    def batches(self, epoch: int) -> Iterator[Any]:
        random = np.random.default_rng(kit.derive_seed(self._seed, "shuffle", epoch))
        coming = math.inf if self.endless else kit.epoch_size(self.source) or 0
        buffer, held = Buffer(self.capacity, "Shuffle", coming), array("q")
        with contextlib.closing(Arrivals(self, epoch, partial(self._keep, buffer))) as arrivals:
            while True:
                while len(held) < self.capacity and not arrivals.ended:
                    held += arrivals.take()
                if not held:
                    return
                buffer.remove(rows := _draw(held, min(self.batch_size, len(held)), random))
                yield buffer.take(rows).batch()

    def _keep(self, buffer: Buffer, samples: Samples) -> "array[int]":
        stated = kit.stated_batch_size(self.source)
        if stated and samples.count > stated:
            raise UsageError(
                f"Shuffle got {samples.count} rows in a batch of {stated} samples, so the first "
                "axis is not the samples. Put them first, as batch_first=True does."
            )
        if self._flatten and samples.count:
            return buffer.add(*self._flatten(samples))
        return buffer.add(samples)


def _draw(held: "array[int]", count: int, random: np.random.Generator) -> "array[int]":
    """Take `count` rows out of `held`, at a cost that does not grow with its length."""
    rows, left = np.asarray(held), len(held) - count
    places = random.choice(len(held), count, replace=False)
    drawn = array("q", rows[places].tobytes())
    rows[places] = -1
    rows[places[places < left]] = rows[left:][rows[left:] >= 0]
    del rows  # An array that has a view cannot be resized.
    del held[left:]
    return drawn


def _flattener(flatten: Any, mask: Any) -> Flatten | None:
    if mask is not None and mask is not False:
        if type(mask) not in (str, int) or mask == "":
            raise UsageError(f"mask must be a field's name, false or null, not {mask!r}.")
        if flatten is False:
            raise UsageError("mask leaves out tokens, so it needs flatten=true.")
        mask = str(mask)
    if isinstance(flatten, bool):
        return Flatten(None, mask) if flatten else None
    return Flatten(list(map(str, checks.names("flatten", flatten))), mask)
