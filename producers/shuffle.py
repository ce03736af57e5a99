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
from gensocket.producer import Producer
from gensocket.producers._stages.buffer import Buffer
from gensocket.producers._stages.common import is_endless
from gensocket.producers._stages.flatten import Flatten
from gensocket.producers._stages.thread import Background

__all__ = ["Shuffle"]


class Shuffle(Producer):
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
        self.source = kit.as_producer(source, "source")
        self.capacity = checks.whole("capacity", capacity)
        self.batch_size = 0 if batch_size is None else checks.whole("batch_size", batch_size)
        self._check_capacity()
        self._flatten = _flattener(flatten, mask)
        self._background: Background | None = None

    def setup(self, device: torch.device, seed: int) -> None:
        source, self._seed = self.source, seed
        self._background = Background(source, lend=True)
        self._background.setup(device, seed)
        self.batch_size = self.batch_size or source.batch_size
        self._check_capacity()
        self.endless = is_endless(source)
        self.size = None if self._flatten else kit.epoch_size(source)

    def batches(self, epoch: int) -> Iterator[Any]:
        assert self._background is not None, "setup comes first"
        random = np.random.default_rng(kit.derive_seed(self._seed, "shuffle", epoch))
        coming = math.inf if self.endless else kit.epoch_size(self.source) or 0
        buffer, held = Buffer(self.capacity, "Shuffle", coming), array("q")
        with contextlib.closing(self._background.epoch(epoch)) as arrivals:
            while True:
                while len(held) < self.capacity and not arrivals.ended:
                    arrivals.lend_to(partial(self._admit, buffer, held))
                if not held:
                    return
                rows = _draw(held, min(self.batch_size, len(held)), random)
                yield buffer.take(rows).batch()
                buffer.remove(rows)

    def _admit(self, buffer: Buffer, held: "array[int]", samples: Samples) -> None:
        """Copy in a whole batch, so that the source can make its next while these are served."""
        stated = kit.stated_batch_size(self.source)
        if stated and samples.count > stated:
            raise UsageError(
                f"Shuffle got {samples.count} rows in a batch of {stated} samples, so the first "
                "axis is not the samples. Put them first, as batch_first=True does."
            )
        real = None
        if self._flatten and samples.count:
            samples, real = self._flatten(samples)
        if samples.count if real is None else len(real):
            # A power of two, so that batches which get longer seldom move the buffer.
            buffer.spare = max(buffer.spare, 1 << (samples.count - 1).bit_length())
            held.extend(buffer.add(samples, real))

    def _check_capacity(self) -> None:
        if self.capacity < self.batch_size:
            raise UsageError(f"capacity must be at least batch_size, {self.batch_size}.")

    def info(self) -> dict[str, Any]:
        return dict(self._background.info) if self._background else {}

    def close(self) -> None:
        background, self._background = self._background, None
        if background is not None:
            background.close()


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
    if not (mask is None or mask is False or _is_name(mask)):
        raise UsageError(f"mask must be a field's name, false or null, not {mask!r}.")
    mask = str(mask) if _is_name(mask) else mask
    if flatten is True:
        return Flatten(None, mask)
    if flatten is False:
        if mask:
            raise UsageError("mask leaves out tokens, so it needs flatten=true.")
        return None
    is_list = isinstance(flatten, Sequence) and not isinstance(flatten, str)
    if not (is_list and flatten and all(map(_is_name, flatten))):
        raise UsageError(
            f"flatten must be true, false or a list of fields, as in [hidden], not {flatten!r}."
        )
    return Flatten([str(name) for name in flatten], mask)


def _is_name(value: Any) -> bool:
    return type(value) in (str, int) and value != ""
