"""A batch as columns, which can be cut and joined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence

from gensocket._base.errors import UsageError
from gensocket._batch.kinds import Kind, restore
from gensocket._batch.tree import ARRAYS, Path, copy_batch, key_name, rebuild

Branch = tuple[Callable[[Sequence[Any]], Any], dict[Any, Any]]
"""A container without its contents: what builds it, and by key the branches inside it."""
_AS_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Unjoinable(UsageError):
    """Two batches differ in more than their samples."""


@dataclass
class Samples:
    """A batch as columns: tensors, arrays and lists, each with one row per sample."""

    count: int
    columns: dict[Path, Any]
    constants: dict[Path, Any]
    """Numbers, strings and the like that describe the whole batch."""
    _template: Branch | None
    kinds: dict[Path, Kind] = field(default_factory=dict)
    """What the columns were that are held as plain tensors, or lists of them."""

    def take(self, rows: slice | Sequence[int] | np.ndarray) -> "Samples":
        """Some of the samples. A slice gives views. Rows give copies, with no wait for a GPU."""
        is_slice, columns = isinstance(rows, slice), {}
        index: Any = rows if is_slice else np.array(rows, np.int64)
        if not is_slice:
            index[index < 0] += self.count
        sent = _sender(index)
        for path, column in self.columns.items():
            if not isinstance(column, ARRAYS):
                items = column[index] if is_slice else [copy_batch(column[row]) for row in index]
                columns[path] = rebuild(column, items)
            elif is_slice or isinstance(column, np.ndarray):
                columns[path] = column[index]
            else:
                bits = _bits(column).index_select(0, sent(column.device))
                columns[path] = bits.view(column.dtype)
        count = len(range(self.count)[index] if is_slice else index)
        return replace(self, count=count, columns=columns, constants=dict(self.constants))

    def put(self, rows: Sequence[int], new: "Samples") -> None:
        """Overwrite these rows with copies of `new`, or raise `Unjoinable` and change nothing."""
        self.check_joins(new)
        sent = _sender(index := np.array(rows, np.int64))
        for path, values in new.columns.items():
            column = self.columns[path]
            if isinstance(column, np.ndarray):
                if column.dtype != values.dtype:  # Text, which may be longer than any before it.
                    wider = np.promote_types(column.dtype, values.dtype)
                    column = self.columns[path] = column.astype(wider, copy=False)
                column[index] = values
            elif not isinstance(column, torch.Tensor):
                for row, item in zip(rows, values, strict=True):
                    column[row] = copy_batch(item)
            elif column.is_cpu and values.is_cpu:  # NumPy copies whole rows, torch item by item.
                _bits(column).numpy()[index] = _bits(values).numpy()
            else:
                _bits(column).index_copy_(0, sent(column.device), _bits(values))

    def batch(self) -> Any:
        """The samples in the structure of the batch that they came from."""
        return self._build(self._template, ())

    def places(self, indices: list[int]) -> list[int] | None:
        """Where in the request each row belongs, or `None` if skipped samples hide that."""
        if self.count in (0, len(indices)):
            return list(range(self.count))
        served = self.columns.get(("index",))
        if not isinstance(served, torch.Tensor) or served.ndim != 1:
            return None
        kept = set(served.tolist())
        places = [place for place, index in enumerate(indices) if index in kept]
        return places if len(places) == self.count else None

    def _build(self, branch: Branch | None, path: Path) -> Any:
        if path in self.constants:
            return self.constants[path]
        if branch is not None and path not in self.columns:
            return branch[0]([self._build(item, (*path, key)) for key, item in branch[1].items()])
        column, kind = self.columns[path], self.kinds.get(path)
        if kind is None or kind[0] != "PackedSequence":
            return restore(kind, column)
        lengths = [len(sequence) for sequence in column]
        is_sorted = kind[1] and lengths == sorted(lengths, reverse=True)
        return pack_sequence(column, enforce_sorted=is_sorted) if column else column

    def check_joins(self, other: "Samples") -> None:
        """Raise `Unjoinable`, naming the key, unless `other` can follow these samples."""
        for path in (self.columns.keys() ^ other.columns.keys()) | (
            self.constants.keys() ^ other.constants.keys()
        ):
            raise Unjoinable(f"{key_name(path)} is in one batch but not in the next")
        for path, column in self.columns.items():
            ours, theirs = _row_kind(column), _row_kind(other.columns[path])
            if ours != theirs:
                raise Unjoinable(
                    f"{key_name(path)} holds {ours} in one batch and {theirs} in the next"
                )
            ours, theirs = _type(self.kinds.get(path)), _type(other.kinds.get(path))
            if ours != theirs:
                raise Unjoinable(
                    f"{key_name(path)} is {ours} in one batch and {theirs} in the next"
                )
        for path, value in self.constants.items():
            new = other.constants[path]
            if not (value == new or (value != value and new != new)):
                raise Unjoinable(
                    f"{key_name(path)} describes a whole batch, and changes from {value!r} "
                    f"to {new!r}"
                )

    @staticmethod
    def join(parts: Sequence["Samples"]) -> "Samples":
        """All the samples of `parts`, in new memory."""
        first = parts[0]
        for part in parts[1:]:
            first.check_joins(part)
        columns: dict[Path, Any] = {}
        for path, column in first.columns.items():
            pieces = [part.columns[path] for part in parts]
            if isinstance(column, torch.Tensor):
                columns[path] = torch.cat(pieces)
            elif isinstance(column, np.ndarray):
                columns[path] = np.concatenate(pieces)
            else:
                rows = [copy_batch(row) for piece in pieces for row in piece]
                columns[path] = rebuild(column, rows)
        return replace(first, count=sum(part.count for part in parts), columns=columns)


def _sender(index: np.ndarray) -> Callable[[torch.device], torch.Tensor]:
    """Gives `index` on a device. It is sent there once, from memory that needs no wait."""

    def on(device: torch.device) -> torch.Tensor:
        if device not in sent:
            host = torch.from_numpy(index)
            host = host.pin_memory() if device.type == "cuda" else host
            sent[device] = host.to(device, non_blocking=True)
        return sent[device]

    sent: dict[torch.device, torch.Tensor] = {}
    return on


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """Torch cannot index every dtype, but bits move the same under any name."""
    if tensor.dtype in (torch.float32, torch.int64, torch.uint8) and not tensor.requires_grad:
        return tensor
    return tensor.detach().resolve_conj().view(_AS_BITS.get(tensor.itemsize, tensor.dtype))


def _row_kind(column: Any) -> str:
    if not isinstance(column, ARRAYS):
        return "a list"
    is_text = isinstance(column, np.ndarray) and column.dtype.kind in "SU"
    return f"{'text' if is_text else column.dtype} samples of shape {tuple(column.shape[1:])}"


def _type(kind: Kind | None) -> str:
    """The type of a column, as far as it must agree between batches that are joined."""
    if kind is None or kind[0] == "lost":
        return "plain"
    return kind[0] if kind[0] == "PackedSequence" else f"{kind[1]} {kind[2]}"
