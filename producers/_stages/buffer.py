"""Samples of many batches, held as one tensor a field."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gensocket.kit import Samples, Unjoinable, UsageError, copy_batch
from gensocket.producers._tensors import upload

# torch cannot index every dtype, but bits move the same under any name.
_AS_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Buffer:
    """Up to `capacity` samples, each in a numbered row. Which to serve when is up to the caller.

    Each field stays on the device that it came on, and the host never waits for that device.
    Memory grows with the samples held. `stage` is the name that errors give.
    """

    def __init__(self, capacity: int, stage: str) -> None:
        self._capacity, self._stage = capacity, stage
        self._form: Samples | None = None
        """No samples, in the structure of the first batch."""
        self._columns: dict[Any, Any] = {}
        self._length = 0
        self._touched = 0
        self._free: list[int] = []
        self._odd: dict[int, Samples] = {}
        """Those unlike the first batch. They can still be served alone, or with their like."""

    def __len__(self) -> int:
        return self._touched - len(self._free)

    def add(self, samples: Samples) -> list[int]:
        """Copy in one or more samples, for which there must be room, and return their rows."""
        kept = max(len(self._free) - samples.count, 0)
        rows, self._free[kept:] = self._free[kept:], []
        first, self._touched = self._touched, self._touched + samples.count - len(rows)
        rows += range(first, self._touched)
        if self._form is None:
            self._form = Samples.join([samples.take(slice(0))])
            self._columns = dict(self._form.columns)
        if self._touched > self._length:
            self._grow()
        try:
            self._form.check_joins(samples)
        except Unjoinable:
            for place, row in enumerate(rows):
                self._odd[row] = Samples.join([samples.take(slice(place, place + 1))])
        else:
            self._write(_Index(rows), samples)
        return rows

    def take(self, rows: Sequence[int]) -> Samples:
        """Copies of these rows, which stay in the buffer."""
        if not self._odd or self._odd.keys().isdisjoint(rows):
            return self._read(_Index(rows))
        try:
            return Samples.join([self._odd.get(row) or self._read(_Index([row])) for row in rows])
        except Unjoinable as error:
            raise UsageError(
                f"{self._stage} joins samples of different batches, but {error}. "
                "Make the source's batches alike, such as by padding to a fixed length."
            ) from None

    def remove(self, rows: Sequence[int]) -> None:
        """Free these rows for later samples."""
        self._free += rows
        for row in rows if self._odd else ():
            self._odd.pop(row, None)

    def _write(self, index: "_Index", samples: Samples) -> None:
        for path, new in samples.columns.items():
            column = self._columns[path]
            if isinstance(column, torch.Tensor) and column.is_cpu and new.is_cpu:
                # NumPy copies whole rows, and torch item by item.
                _bits(column).numpy()[index.array] = _bits(new.detach()).numpy()
            elif isinstance(column, torch.Tensor):
                _bits(column).index_copy_(0, index.on(column.device), _bits(new.detach()))
            elif isinstance(column, np.ndarray):
                if column.dtype != new.dtype:  # Text, which may be longer than any before it.
                    wider = np.promote_types(column.dtype, new.dtype)
                    column = self._columns[path] = column.astype(wider, copy=False)
                column[index.array] = new
            else:
                for row, item in zip(index.rows, new, strict=True):
                    column[row] = copy_batch(item)

    def _read(self, index: "_Index") -> Samples:
        assert self._form is not None
        columns: dict[Any, Any] = {}
        for path, column in self._columns.items():
            if isinstance(column, torch.Tensor):
                rows = _bits(column).index_select(0, index.on(column.device))
                columns[path] = rows if rows.dtype == column.dtype else rows.view(column.dtype)
            elif isinstance(column, np.ndarray):
                columns[path] = column[index.array]
            else:
                sequence = type(self._form.columns[path])
                columns[path] = sequence(copy_batch(column[row]) for row in index.rows)
        return dataclasses.replace(self._form, count=len(index.rows), columns=columns)

    def _grow(self) -> None:
        # By halves of the capacity, so that the last step holds only half as much again.
        length = self._capacity
        while length // 2 >= self._touched:
            length //= 2
        for path, old in self._columns.items():
            if not isinstance(old, torch.Tensor | np.ndarray):
                self._columns[path] = [*old, *[None] * (length - len(old))]
                continue
            shape = (length, *old.shape[1:])
            try:
                new = (
                    np.zeros(shape, old.dtype)
                    if isinstance(old, np.ndarray)
                    else _empty(old, shape)
                )
            except (MemoryError, RuntimeError) as error:  # On the host, torch raises the latter.
                raise UsageError(
                    f"{self._stage} has no memory for {length} samples of shape {shape[1:]}. "
                    f"Lower its capacity, which is {self._capacity}."
                ) from error
            new[: len(old)] = old.detach() if isinstance(old, torch.Tensor) else old
            self._columns[path] = new
        self._length = length


class _Index:
    """Row numbers, sent once to each device that needs them."""

    def __init__(self, rows: Sequence[int]) -> None:
        self.rows, self.array = rows, np.array(rows, np.int64)
        self._sent = {torch.device("cpu"): torch.from_numpy(self.array)}

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._sent:
            self._sent[device] = upload(self.array, device)
        return self._sent[device]


def _empty(like: torch.Tensor, shape: tuple[int, ...]) -> Any:
    with torch.inference_mode(False):  # Or it could be written only in that mode.
        return torch.empty(shape, dtype=like.dtype, device=like.device)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in (torch.float32, torch.int64, torch.uint8, torch.complex128):
        return tensor
    return tensor.view(_AS_BITS[tensor.element_size()])
