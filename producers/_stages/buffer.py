"""Samples of many batches, held as one tensor a field."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gensocket.kit import Samples, Unjoinable, UsageError, available_bytes


class Buffer:
    """About `capacity` samples, each in a numbered row. Which to serve when is up to the caller.

    Each field stays on the device that it came on, and the host never waits for that device.
    Memory grows with the samples held, unless `coming` says how many there will be. `stage` is the
    name that errors give.
    """

    def __init__(self, capacity: int, stage: str, coming: float = 0) -> None:
        self.spare = 0
        """Room beyond `capacity`, which is enough for the largest batch so far."""
        self.capacity, self._stage, self._least = capacity, stage, int(min(capacity, coming))
        self._rows: Any = None
        """All of them, free or not, as `Samples` in the structure of the first batch."""
        self._tuples: list[Any] = []
        """The columns that came as tuples, and are held as lists."""
        self._free = array("q")  # NumPy reads an array at once, and a list item by item.
        self._odd: dict[int, Samples] = {}
        """Those unlike the first batch. They can still be served alone, or with their like."""

    def add(self, samples: Samples, only: np.ndarray | None = None) -> "array[int]":
        """Copy in the samples, and return their rows, or keep just those at the places `only`."""
        if not (count := samples.count):
            return array("q")
        if self._rows is None:
            self._rows = Samples.join([samples.take(slice(0))])
            self._tuples = [path for path, one in samples.columns.items() if type(one) is tuple]
        # A power of two, so that batches which get longer seldom move the buffer.
        self.spare = max(self.spare, 1 << (count - 1).bit_length())
        if len(self._free) < count:
            self._grow(max(self._rows.count - len(self._free) + count, self._least))
        rows = self._free[-count:]
        del self._free[-count:]
        for row in rows if self._odd else ():
            self._odd.pop(row, None)
        try:
            self._rows.put(rows, samples)
        except Unjoinable:
            self._odd |= {row: samples.take([place]) for place, row in enumerate(rows)}
        if only is None:
            return rows
        self._free.frombytes(np.delete(rows, only).tobytes())
        return array("q", np.asarray(rows)[only].tobytes())

    def take(self, rows: Sequence[int]) -> Samples:
        """Copies of these rows, which stay in the buffer."""
        if not self._odd or self._odd.keys().isdisjoint(rows):
            taken = self._rows.take(rows)
            taken.columns |= {path: tuple(taken.columns[path]) for path in self._tuples}
            return taken
        try:
            return Samples.join([self._odd.get(row) or self.take([row]) for row in rows])
        except Unjoinable as error:
            raise UsageError(
                f"{self._stage} joins samples of different batches, but {error}. "
                "Make the source's batches alike, such as by padding to a fixed length."
            ) from None

    def remove(self, rows: Sequence[int]) -> None:
        """Free these rows. They can still be taken until the next `add`."""
        self._free.extend(rows)

    def _grow(self, rows: int) -> None:
        # By halves of the capacity, so that the last step holds only half as much again.
        old, length = self._rows, max(self.capacity + self.spare, rows)
        while length // 2 >= rows:
            length //= 2
        # The kernel promises more memory than it has, and kills the process that then uses it.
        needed = (rows - old.count) * sum(map(_host_bytes, old.columns.values()))
        if needed > (free := available_bytes()):
            why = f"they take {needed / 1e9:,.1f} GB of {free / 1e9:.1f} free"
            raise self._too_large(rows, why)
        try:
            for path in old.columns:
                old.columns[path] = _longer(old.columns[path], length)
        except (MemoryError, RuntimeError) as error:  # On the host, torch raises the latter.
            raise self._too_large(length, str(error).partition("\n")[0]) from error
        self._free[:0] = array("q", np.arange(length - 1, old.count - 1, -1).tobytes())
        self._rows = replace(old, count=length)

    def _too_large(self, rows: int, why: str) -> UsageError:
        return UsageError(
            f"{self._stage} has no memory for {rows:,} samples: {why}. Lower its capacity, which "
            f"is {self.capacity}."
        )


def _host_bytes(column: Any) -> int:
    """The least that a row takes."""
    if isinstance(column, list | tuple):
        return 8
    return math.prod(column.shape[1:]) * column.itemsize * getattr(column, "is_cpu", True)


@torch.inference_mode(False)  # Or a tensor could be written only in that mode.
@torch.no_grad()
def _longer(old: Any, length: int) -> Any:
    if isinstance(old, list | tuple):
        return (type(old) if isinstance(old, list) else list)([*old, *[None] * (length - len(old))])
    shape = (length, *old.shape[1:])
    new = np.zeros(shape, old.dtype) if isinstance(old, np.ndarray) else old.new_empty(shape)
    new[: len(old)] = old
    return new
