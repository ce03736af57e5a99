"""Building a trainer's own batch from pieces of the producer's."""

from typing import Any

import numpy as np
import torch

from gensocket._batch.samples import Samples
from gensocket._batch.tree import Path, copy_batch, rebuild, unmarked
from gensocket._client.slots import Slots
from gensocket._memory import runtime


class Collector:
    """Copies each piece straight to its place, so that its slot can be released at once.

    Sample k of the pieces, taken together, goes to rank k modulo the world size.
    """

    def __init__(self, slots: Slots, rows: int, rank: int, world_size: int) -> None:
        self.seen = 0
        """Samples offered so far, for all ranks."""
        self._slots = slots
        self._rows = rows
        self._rank = rank
        self._world_size = world_size
        self._filled = 0
        self._like: Samples | None = None
        self._columns: dict[Path, Any] = {}
        self._spare: Collector | None = None
        """Another rank's sample, while this one has none."""

    def add(self, samples: Samples, start: int, stop: int) -> None:
        """Take this rank's share of those rows. Raises `Unjoinable` before it takes any."""
        if self._like is None:
            self._like = samples.take(slice(0, 0))
            self._like.constants = self._slots.own(samples.constants)
            self._columns = {path: self._room(rows) for path, rows in samples.columns.items()}
        else:
            self._like.check_joins(samples)
        first = start + (self._rank - self.seen) % self._world_size
        piece = samples.take(slice(first, stop, self._world_size))
        if not (self._filled or piece.count or self._spare):
            self._spare = Collector(self._slots, 1, 0, 1)
            self._spare.add(samples, start, start + 1)
        for path, rows in piece.columns.items():
            column = self._columns[path]
            if isinstance(rows, torch.Tensor):
                self._slots.copier.copy(column[self._filled : self._filled + piece.count], rows)
            elif isinstance(rows, np.ndarray):
                column.append(rows.copy())
            else:
                if path in piece.kinds and rows and (gpu := runtime.index_of(rows[0])) is not None:
                    runtime.finish_all(gpu)  # Kernels are still unpacking these sequences.
                column.extend(self._slots.own(rows))
        self._slots.copier.wait()
        self._filled += piece.count
        self.seen += stop - start

    def batch(self, *, pad: bool) -> list[Any]:
        """This rank's batch, if any. With `pad`, a sample is repeated if others have one more."""
        if self._like is None or not self._filled:
            return self._spare.batch(pad=False) if pad and self._spare else []
        filled = self._filled
        rows = -(-self.seen // self._world_size) if pad else filled
        for path, like in self._like.columns.items():
            column = self._columns[path]
            if isinstance(like, np.ndarray):
                column = np.concatenate(column) if len(column) > 1 else column[0]
                column = np.concatenate([column, column[:1]]) if rows > filled else column
            elif not isinstance(like, torch.Tensor):
                column = rebuild(like, column + copy_batch(column[: rows - filled]))
            elif filled < self._rows:  # A view would keep, and save, the unfilled rows too.
                column[filled:rows] = column[: rows - filled]
                column = column[:rows].clone()
            self._like.columns[path] = column
        return [unmarked(self._like.batch())]

    def _room(self, column: Any) -> Any:
        if not isinstance(column, torch.Tensor):
            return []
        sample = torch.empty_like(column[0], device="meta")
        shape, strides = (self._rows, *sample.shape), (max(1, sample.numel()), *sample.stride())
        return self._slots.copier.empty(shape, strides, column.dtype, self._slots.home(column))
