"""Serving each costly sample several times."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch

from gensocket import kit
from gensocket.kit import UsageError, checks
from gensocket.producers._stages.augment import Augment
from gensocket.producers._stages.buffer import Buffer
from gensocket.producers._stages.gil import quick_switches
from gensocket.producers._stages.reuse import AutoReuse, fixed_reuse
from gensocket.producers._stages.thread import Arrivals, Buffered

__all__ = ["Replay"]


class Replay(Buffered):
    """Serves each of the source's samples exactly `reuse` times, augmented afresh if asked.

    Batches are drawn at random from a buffer of at most `capacity` samples, while the source makes
    its next batch on another thread. It is sequential, because a batch depends on the buffer.

    With `reuse="auto"` the source runs flat out, and each sample is served as often as it takes
    for no trainer to wait, up to `max_reuse` times. The batches then depend on timing.
    `conf/producer/replay.yaml` describes the arguments.
    """

    _served = _different = 0

    def __init__(
        self,
        *,
        source: Any,
        reuse: int | Literal["auto"] = 4,
        max_reuse: int | None = None,
        capacity: int = 4096,
        batch_size: int | None = None,
        shift: float = 0,
        flip: bool = False,
        transform: Callable[[torch.Tensor], torch.Tensor] | None = None,
        field: str | int | None = None,
        keep: Sequence[str | int] = (),
    ) -> None:
        super().__init__(source, capacity, batch_size)
        if isinstance(reuse, str) and reuse != "auto":
            raise UsageError(f"reuse must be a whole number from 1 up, or auto, not {reuse!r}.")
        self.reuse = reuse if isinstance(reuse, str) else checks.whole("reuse", reuse)
        self.max_reuse = None if max_reuse is None else checks.whole("max_reuse", max_reuse)
        if max_reuse is not None and reuse != "auto":
            raise UsageError(
                f"max_reuse bounds reuse=auto, but reuse is {reuse}. "
                "Set reuse=auto, or leave max_reuse null."
            )
        self._augment = Augment(shift, flip, transform, field, keep)
        self._auto: AutoReuse | None = None
        self._held = contextlib.ExitStack()

    def setup(self, device: torch.device, seed: int) -> None:
        super().setup(device, seed)
        self._served = self._different = 0
        if self.reuse == "auto":
            self.size, self.depends_on_timing = None, True
            self._held.enter_context(quick_switches())
            self._auto = AutoReuse(self._new_buffer(), self.batch_size, self.max_reuse)
        else:
            size = kit.epoch_size(self.source)
            self.size = None if size is None else size * self.reuse

    def _new_buffer(self) -> Buffer:
        fills = self.endless and self.max_reuse is None
        return Buffer(self.capacity, "Replay", self.capacity if fills else 0)

    def batches(self, epoch: int) -> Iterator[Any]:
        random = np.random.default_rng(kit.derive_seed(self._seed, "replay", epoch))
        buffer = self._auto.buffer if self._auto else self._new_buffer()
        ahead = min(self.capacity, 16 * self.batch_size) if self._auto else 0
        arrivals = Arrivals(self, epoch, buffer.add, ahead)
        if self._auto:
            draws = self._auto.epoch(arrivals, random)
        else:
            draws = fixed_reuse(arrivals, buffer, random, self.batch_size, int(self.reuse))
        try:
            for rows, fresh in draws:
                self._served, self._different = self._served + len(rows), self._different + fresh
                self._augment(samples := buffer.take(rows), int(random.integers(2**63)), self)
                yield samples.batch()
        finally:
            arrivals.close()
            buffer.remove(arrivals.rows)

    def info(self) -> dict[str, Any]:
        reached = round(self._served / max(self._different, 1), 2)
        return super().info() | {"reuse_reached": reached}

    def close(self) -> None:
        self._auto = None
        with self._held:
            super().close()
