"""Finding the samples in a batch, so that batches can be counted, cut and joined."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import UsageError

Path = tuple[Any, ...]
_ARRAYS = (torch.Tensor, np.ndarray)


class Unjoinable(UsageError):
    """Two batches differ in more than their samples."""


def key_name(path: Path) -> str:
    """Where a value is, as a user would type it."""
    return "batch" + "".join(f"[{key!r}]" for key in path)


def rebuild(like: Any, values: Sequence[Any]) -> Any:
    """A container of the same kind as `like` that holds `values`."""
    if isinstance(like, Mapping):
        pairs = zip(like, values, strict=True)
        return OrderedDict(pairs) if isinstance(like, OrderedDict) else dict(pairs)
    if hasattr(like, "_fields"):
        return type(like)(*values)
    return list(values) if isinstance(like, list) else tuple(values)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` in new containers, with `function` applied to all that is not a container."""
    if isinstance(tree, Mapping):
        return rebuild(tree, [map_leaves(function, value) for value in tree.values()])
    if isinstance(tree, (list, tuple)):
        return rebuild(tree, [map_leaves(function, value) for value in tree])
    return function(tree)


def copy_batch(batch: Any) -> Any:
    """`batch` with each tensor and array in memory of its own."""

    def copy(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        return value.copy() if isinstance(value, np.ndarray) else value

    return map_leaves(copy, batch)


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """All that is not a container, with where it is."""
    if isinstance(node, (Mapping, list, tuple)):
        for key, item in _children(node):
            yield from leaves(item, (*path, key))
    else:
        yield path, node


def _children(node: Any) -> Iterator[tuple[Any, Any]]:
    return iter(node.items()) if isinstance(node, Mapping) else enumerate(node)


def _has_rows(value: Any) -> bool:
    return isinstance(value, _ARRAYS) and value.ndim > 0


@dataclass
class Samples:
    """A batch as columns: tensors, arrays and lists, each with one row per sample."""

    count: int
    columns: dict[Path, Any]
    constants: dict[Path, Any]
    """Numbers, strings and the like that describe the whole batch."""
    _template: Any

    def take(self, rows: slice | Sequence[int]) -> "Samples":
        """Some of the samples. A slice gives views; a list of rows gives copies."""
        columns = {}
        for path, column in self.columns.items():
            if isinstance(rows, slice):
                columns[path] = column[rows]
            elif isinstance(column, _ARRAYS):
                columns[path] = column[list(rows)]
            else:
                columns[path] = rebuild(column, [column[row] for row in rows])
        count = len(range(self.count)[rows] if isinstance(rows, slice) else rows)
        return Samples(count, columns, self.constants, self._template)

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

    def _build(self, node: Any, path: Path) -> Any:
        if path in self.columns:
            return self.columns[path]
        if path in self.constants:
            return self.constants[path]
        return rebuild(node, [self._build(child, (*path, key)) for key, child in _children(node)])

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
                columns[path] = rebuild(column, [row for piece in pieces for row in piece])
        return Samples(sum(part.count for part in parts), columns, first.constants, first._template)


def _row_kind(column: Any) -> str:
    if not isinstance(column, _ARRAYS):
        return "a list"
    is_text = isinstance(column, np.ndarray) and column.dtype.kind in "SU"
    return f"{'text' if is_text else column.dtype} samples of shape {tuple(column.shape[1:])}"


class Splitter:
    """Turns one source's batches into `Samples`.

    A list can be structure (`[images, labels]`) or a column (captions, per-sample dicts). Most
    fit only one reading. A short last batch can fit both, so the first reading of each is kept.
    """

    def __init__(self, *, default_collate: bool = False) -> None:
        self.lists: dict[str, bool] = {}
        """For each list met so far, by its key's name: whether it is a column."""
        self._default_collate = default_collate
        self._doubted: set[str] = set()

    def count(self, batch: Any, hint: int | None = None) -> int:
        """How many samples `batch` holds. `hint` is the likely answer."""
        try:
            return self.split(batch, hint).count
        except UsageError:
            return hint or next(_lengths(batch), 1)
        except RecursionError:  # Too deep to serve, which packing it will say.
            return 1

    def split(self, batch: Any, hint: int | None = None) -> Samples:
        """Find the columns of `batch`, or raise `UsageError` naming the key that has none."""
        failure = None
        for count in _candidates(batch, hint):
            found = Samples(count, {}, {}, None)
            lists: dict[str, bool] = {}
            try:
                found._template = self._walk(batch, (), found, lists)
            except _Misfit as error:
                failure = failure or str(error)
                continue
            if found.columns:
                self.lists = {name: lists[name] for name in lists if name not in self._doubted}
                return found
        if self.lists:  # The source changed its structure: read it afresh.
            self.lists = {}
            return self.split(batch, hint)
        raise UsageError(failure or "the batch holds no tensor, array or list of samples")

    def _walk(self, node: Any, path: Path, found: Samples, lists: dict[str, bool]) -> Any:
        """File `node` under `found`, and return its containers without their contents."""
        is_column = _has_rows(node)
        if isinstance(node, (list, tuple)) and not hasattr(node, "_fields"):
            known = self.lists.get(name := key_name(path))
            is_column = self._is_column(node, path, found.count) if known is None else known
            lists[name] = is_column
        if is_column:
            if len(node) != found.count:
                raise _Misfit(
                    f"{key_name(path)} has {len(node)} rows in a batch of {found.count} samples"
                )
            found.columns[path] = node
        elif isinstance(node, (Mapping, list, tuple)):
            return rebuild(
                node,
                [self._walk(item, (*path, key), found, lists) for key, item in _children(node)],
            )
        else:
            found.constants[path] = node
        return None

    def _is_column(self, items: Sequence[Any], path: Path, count: int) -> bool:
        if len(items) != count:
            return False
        if all(isinstance(item, Mapping) for item in items):
            # A stage may have made per-sample dicts from collated ones.
            is_collated = all(not item or count in _lengths(item) for item in items)
            return not (self._default_collate and items and is_collated)
        if not all(_could_be_batched(item, count) for item in items):
            return True
        # It has `count` items of `count` rows each. Samples, unlike fields, resemble each other.
        if self._default_collate or not path or len({_kind(item) for item in items}) > 1:
            return False
        if count == 1 or _kind(items[0]) == ("list", "number"):
            return True
        # A short last batch would settle it, but only for the trainers that happen to ask later.
        self._doubted.add(key_name(path))
        raise UsageError(
            f"{key_name(path)} is a list of {count} items with {count} rows each, so its samples "
            "could lie along either. Give the producer another batch size"
        )


class _Misfit(Exception):
    """A batch does not have the number of samples that was tried."""


def _could_be_batched(item: Any, count: int) -> bool:
    if isinstance(item, (list, tuple)) and len({_kind(row) for row in item} - {"NoneType"}) > 1:
        return False  # Like (image, label), it is one sample.
    return set(_lengths(item, deep=False)) == {count}


def _kind(value: Any) -> Any:
    if isinstance(value, _ARRAYS):
        return value.ndim, str(value.dtype)
    if isinstance(value, (list, tuple)):
        return "list", _kind(value[0]) if value else "number"
    return "number" if isinstance(value, (int, float)) else type(value).__name__


def _lengths(node: Any, deep: bool = True) -> Iterator[int]:
    """Numbers that could be the sample count of `node`, the likeliest first."""
    if _has_rows(node):
        yield len(node)
    elif isinstance(node, Mapping):
        for value in node.values():
            yield from _lengths(value, deep)
    elif isinstance(node, (list, tuple)):
        if not deep or (node and all(isinstance(item, Mapping) for item in node)):
            yield len(node)
        if deep:
            for item in node[:2]:
                yield from _lengths(item)
            yield len(node)


def _candidates(batch: Any, hint: int | None) -> Iterator[int]:
    if hint is not None:
        yield hint
    yield from dict.fromkeys(_lengths(batch))
