"""Serving each costly sample several times."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gensocket import kit
from gensocket.kit import Samples, UsageError, checks
from gensocket.producers._pixel_option import are_byte_pixels
from gensocket.producers._stages.augment import shifted, transformed, transformed_bytes
from gensocket.producers._stages.common import field_of, is_endless
from gensocket.producers._stages.thread import Background

__all__ = ["Replay"]

logger = logging.getLogger(__name__)


class Replay(kit.Composable):
    """Serves each of the source's samples exactly `reuse` times, augmented afresh each time.

    Batches are drawn at random from a buffer of at most `capacity` samples, while the source makes
    its next batch on another thread. It is sequential, because a batch depends on the buffer.
    `conf/producer/replay.yaml` describes the arguments.
    """

    def __init__(
        self,
        *,
        source: Any,
        reuse: int = 4,
        capacity: int = 4096,
        batch_size: int | None = None,
        shift: float = 0.125,
        flip: bool = False,
        transform: Callable[[torch.Tensor], torch.Tensor] | None = None,
        field: str | int | None = None,
    ) -> None:
        self.source = kit.as_producer(source, "source")
        self.reuse = checks.whole("reuse", reuse)
        self.capacity = checks.whole("capacity", capacity)
        self.batch_size = 0 if batch_size is None else checks.whole("batch_size", batch_size)
        self._check_capacity()
        checks.number("shift, a fraction of the image,", shift, least=0, below=1)
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be callable, not {transform!r}. Give it a _target_.")
        self._shift, self._flip, self._transform = shift, checks.flag("flip", flip), transform
        self._field = field
        self._background: Background | None = None

    def setup(self, device: torch.device, seed: int) -> None:
        source, self._seed = self.source, seed
        self._background = Background(source)
        self._background.setup(device, seed)
        self.batch_size = self.batch_size or source.batch_size
        self._check_capacity()
        self.endless = is_endless(source)
        size = kit.epoch_size(source)
        self.size = None if size is None else size * self.reuse

    def batches(self, epoch: int) -> Iterator[Any]:
        assert self._background is not None
        random = np.random.default_rng(kit.derive_seed(self._seed, "replay", epoch))
        buffer = _Buffer(self.reuse, random)
        # Twice the rate at which samples wear out, so that the buffer fills while it is in use.
        intake = math.ceil(2 * self.batch_size / self.reuse)
        with kit.opened(self._background.epoch(epoch)) as made:
            samples = (batch.take(slice(n, n + 1)) for batch in made for n in range(batch.count))
            while True:
                goal = min(max(len(buffer) + intake, self.batch_size), self.capacity)
                while len(buffer) < goal and (sample := next(samples, None)) is not None:
                    buffer.add(sample)
                if not buffer:
                    return
                batch = buffer.draw(self.batch_size).batch()
                with kit.OwnGenerators(int(random.integers(2**63))):
                    batch = self._augment(batch)
                yield batch

    def _augment(self, batch: Any) -> Any:
        if not (self._shift or self._flip or self._transform):
            return batch
        field = "image" if self._field is None else self._field
        asked = self._field is not None or self._flip or self._transform is not None
        if not asked and not (isinstance(batch, Mapping) and _is_images(batch.get(field))):
            logger.warning("Replaying without augmentation: no NCHW 'image'. Set field or shift=0.")
            self._shift = 0
            return batch
        values = original = field_of(batch, field)
        if self._shift or self._flip:
            if not _is_images(values):
                raise UsageError(
                    f"shift and flip need an NCHW tensor, which {field!r} is not. "
                    "Set shift=0 and flip=false."
                )
            values = shifted(values, self._shift, self._flip)
        if self._transform is not None:
            apply = transformed_bytes if are_byte_pixels(values, field, self) else transformed
            values = apply(values, self._transform)
        if _is_images(original) and _is_images(values) and not vars(original):
            values = values.as_subclass(type(original))  # Such as torchvision's Image.
        if isinstance(batch, tuple):
            items = [values if key == field else value for key, value in enumerate(batch)]
            return getattr(batch, "_make", type(batch))(items)
        if not isinstance(batch, dict | list):
            return values
        batch[field] = values  # type: ignore[index]
        return batch

    def _check_capacity(self) -> None:
        if self.capacity < self.batch_size:
            raise UsageError(f"capacity must be at least batch_size, {self.batch_size}.")

    def info(self) -> dict[str, Any]:
        return dict(self._background.info) if self._background else {}

    def close(self) -> None:
        background, self._background = self._background, None
        if background is not None:
            background.close()


def _is_images(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 4


class _Buffer:
    """Single samples, each with a count of the uses that it has left."""

    def __init__(self, reuse: int, random: np.random.Generator) -> None:
        self._reuse, self._random = reuse, random
        self._samples: list[Samples] = []
        self._left: list[int] = []

    def __len__(self) -> int:
        return len(self._samples)

    def add(self, sample: Samples) -> None:
        # A copy, because a view would keep its whole batch in memory.
        self._samples.append(Samples.join([sample]))
        self._left.append(self._reuse)

    def draw(self, count: int) -> Samples:
        """Up to `count` samples. They differ, unless fewer than `count` are left."""
        drawn: list[Samples] = []
        while len(drawn) < count and self._samples:
            wanted = min(count - len(drawn), len(self))
            slots = self._random.choice(len(self), wanted, replace=False).tolist()
            drawn += [self._samples[slot] for slot in slots]
            for slot in sorted(slots, reverse=True):
                self._left[slot] -= 1
                if not self._left[slot]:
                    self._samples[slot], self._left[slot] = self._samples[-1], self._left[-1]
                    del self._samples[-1], self._left[-1]
        try:
            return Samples.join(drawn)
        except kit.Unjoinable as error:
            raise UsageError(
                f"Replay joins samples of different batches, but {error}. "
                "Make the source's batches alike, such as by padding to a fixed length."
            ) from None
