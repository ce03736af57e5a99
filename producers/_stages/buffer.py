"""Samples of many batches, held as one tensor a field."""

import dataclasses
import functools
import itertools
import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gensocket.kit import Samples, Unjoinable, UsageError, available_bytes, copy_batch
from gensocket.producers._tensors import upload

# torch cannot index every dtype, but bits move the same under any name.
_AS_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BYTES_A_CALL = 16384
"""About what could be copied in the time that a call to NumPy takes."""


class Buffer:
    """Up to `capacity` samples, each in a numbered row. Which to serve when is up to the caller.

    Each field stays on the device that it came on, and the host never waits for that device.
    Memory grows with the samples held, unless `coming` says how many there will be. `stage` is the
    name that errors give.
    """

    def __init__(self, capacity: int, stage: str, coming: float = 0) -> None:
        self.spare = 0
        """Room beyond `capacity`. The caller may raise it at any time."""
        self._capacity, self._stage, self._least = capacity, stage, int(min(capacity, coming))
        self._form: Samples | None = None
        """No samples, in the structure of the first batch."""
        self._columns: dict[Any, Any] = {}
        self._length = 0
        self._touched = 0
        self._free = array("q")  # NumPy reads an array at once, and a list item by item.
        self._odd: dict[int, Samples] = {}
        """Those unlike the first batch. They can still be served alone, or with their like."""

    def __len__(self) -> int:
        return self._touched - len(self._free)

    def add(self, samples: Samples, only: np.ndarray | None = None) -> "array[int]":
        """Copy in the samples, or those at the rising places `only`, and return their rows.

        There must be at least one, and room for them all.
        """
        count = samples.count if only is None else len(only)
        kept = max(len(self._free) - count, 0)
        rows = self._free[kept:]
        del self._free[kept:]
        first, self._touched = self._touched, self._touched + count - len(rows)
        rows.extend(range(first, self._touched))
        if self._form is None:
            self._form = Samples.join([samples.take(slice(0))])
            self._columns = dict(self._form.columns)
        if self._touched > self._length:
            self._grow()
        try:
            self._form.check_joins(samples)
        except Unjoinable:
            for place, row in zip(range(count) if only is None else only, rows, strict=True):
                self._odd[row] = Samples.join([samples.take(slice(place, place + 1))])
        else:
            self._write(Rows(rows), samples, None if count == samples.count else only)
        return rows

    def take(self, rows: Sequence[int]) -> Samples:
        """Copies of these rows, which stay in the buffer."""
        if not self._odd or self._odd.keys().isdisjoint(rows):
            return self._read(Rows(rows))
        try:
            return Samples.join([self._odd.get(row) or self._read(Rows([row])) for row in rows])
        except Unjoinable as error:
            raise UsageError(
                f"{self._stage} joins samples of different batches, but {error}. "
                "Make the source's batches alike, such as by padding to a fixed length."
            ) from None

    def remove(self, rows: Sequence[int]) -> None:
        """Free these rows for later samples."""
        self._free.extend(rows)
        for row in rows if self._odd else ():
            self._odd.pop(row, None)

    def _write(self, index: "Rows", samples: Samples, only: np.ndarray | None) -> None:
        picked = None if only is None else Rows(only)
        for path, new in samples.columns.items():
            column = self._columns[path]
            is_on_host = isinstance(column, torch.Tensor) and column.is_cpu and new.is_cpu
            runs = [(slice(None), slice(None))]
            if picked and is_on_host and new.nbytes > _BYTES_A_CALL * len(picked.runs):
                runs = picked.runs  # That saves a copy.
            elif picked:
                new = picked.of(new)
            if is_on_host:
                # NumPy copies whole rows, and torch item by item.
                target, source = _bits(column).numpy(), _bits(new.detach()).numpy()
                for ours, theirs in runs:
                    target[index.array[ours]] = source[theirs]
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

    def _read(self, index: "Rows") -> Samples:
        assert self._form is not None
        columns: dict[Any, Any] = {}
        for path, column in self._columns.items():
            if isinstance(column, torch.Tensor | np.ndarray):
                columns[path] = index.of(column)
            else:
                sequence = type(self._form.columns[path])
                columns[path] = sequence(copy_batch(column[row]) for row in index.rows)
        return dataclasses.replace(self._form, count=len(index.rows), columns=columns)

    def _grow(self) -> None:
        # By halves of the capacity, so that the last step holds only half as much again.
        length = self._capacity + self.spare
        while length // 2 >= (rows := max(self._touched, self._least)):
            length //= 2
        # The kernel promises more memory than it has, and kills the process that then uses it.
        needed = (rows - self._length) * sum(map(_host_bytes, self._columns.values()))
        if needed > (free := available_bytes()):
            raise self._too_large(
                rows, f"they take {needed / 1e9:,.1f} GB of {free / 1e9:.1f} free"
            )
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
                raise self._too_large(length, f"a field has the shape {shape[1:]}") from error
            new[: len(old)] = old.detach() if isinstance(old, torch.Tensor) else old
            self._columns[path] = new
        self._length = length

    def _too_large(self, rows: int, why: str) -> UsageError:
        return UsageError(
            f"{self._stage} has no memory for {rows:,} samples: {why}. Lower its capacity, which "
            f"is {self._capacity}."
        )


class Rows:
    """Row numbers, sent once to each device that needs them."""

    def __init__(self, rows: Sequence[int] | np.ndarray) -> None:
        self.rows, self.array = rows, np.array(rows, np.int64)
        self._sent = {torch.device("cpu"): torch.from_numpy(self.array)}

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._sent:
            self._sent[device] = upload(self.array, device)
        return self._sent[device]

    @functools.cached_property
    def runs(self) -> list[tuple[slice, slice]]:
        """Each stretch of consecutive rows: where it lies among these, and the rows themselves."""
        edges = [0, *(np.flatnonzero(np.diff(self.array) != 1) + 1).tolist(), len(self.array)]
        return [
            (slice(start, end), slice(self.array[start], self.array[end - 1] + 1))
            for start, end in itertools.pairwise(edges)
        ]

    def of(self, column: Any) -> Any:
        """These rows of `column`: copies of a tensor's or an array's, and a list's own items."""
        if isinstance(column, list | tuple):
            return type(column)(column[row] for row in self.array.tolist())
        if isinstance(column, np.ndarray):
            return column[self.array]
        rows = _bits(column.detach()).index_select(0, self.on(column.device))
        return rows if rows.dtype == column.dtype else rows.view(column.dtype)


def _host_bytes(column: Any) -> int:
    """The least that a row takes."""
    if not isinstance(column, torch.Tensor | np.ndarray):
        return 8
    return math.prod(column.shape[1:]) * column.itemsize * getattr(column, "is_cpu", True)


def _empty(like: torch.Tensor, shape: tuple[int, ...]) -> Any:
    with torch.inference_mode(False):  # Or it could be written only in that mode.
        return torch.empty(shape, dtype=like.dtype, device=like.device)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in (torch.float32, torch.int64, torch.uint8, torch.complex128):
        return tensor
    return tensor.view(_AS_BITS[tensor.element_size()])
