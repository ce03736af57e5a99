"""Finding the samples in a batch, from its structure alone.

Dicts, tuples and lists hold fields. A *column* has one row per sample. It is an array, a
`PerSample`, or a list or tuple of strings, bytes or numbers. Any other value describes the whole
batch. A batch whose columns differ in length cannot be cut.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, unpack_sequence
from torch.utils.data import default_collate

from gensocket._base.errors import UsageError
from gensocket._batch.kinds import PerSample, kind_of
from gensocket._batch.samples import Branch, Samples
from gensocket._batch.tree import ARRAYS, CONTAINERS, Path, builder, children, key_name, leaves

_NAMED_FIELDS = 8


def is_column(node: Any) -> bool:
    if isinstance(node, ARRAYS):
        return node.ndim > 0
    if isinstance(node, (PerSample, PackedSequence)):
        return True
    # Dicts of plain values count too: as fields, they would stay behind when the rest is cut.
    return _is_list(node) and bool(node) and not any(map(_holds_column, node))


def columns_of(batch: Any) -> dict[Path, Any]:
    """Whether or not they agree in length."""
    return _Walk(batch, {}).samples.columns


def _holds_column(node: Any) -> bool:
    if isinstance(node, (str, int, float)):  # Most are, and a test for a tensor is slow.
        return False
    if isinstance(node, Mapping):
        return any(map(_holds_column, node.values()))
    if _is_list(node):
        return bool(node)
    return is_column(node) or (isinstance(node, tuple) and any(map(_holds_column, node)))


def _is_list(node: Any) -> bool:
    """A named tuple or a `torch.Size` is not one."""
    return type(node) in (list, tuple)


@dataclass(frozen=True, kw_only=True)
class Splitter:
    """Turns batches into `Samples`. `splitter_for` makes the one that suits a producer.

    Its methods take `hint`, the number of samples that the source says it put in the batch. A
    batch may hold another number, if samples were skipped or the epoch ended.
    """

    collate_fn: Any = None
    """What made the batches, if that is known."""
    rows_are_samples: bool = True
    """If false, no batch is cut."""

    def split(
        self, batch: Any, hint: int | None = None, *, lists: Mapping[Path, bool] | None = None
    ) -> Samples:
        """Find the columns of `batch`, or raise `UsageError` with why it cannot be cut.

        `lists` is for stored batches. It says of plain lists, by path, whether they are columns.
        """
        found = _Walk(batch, lists or {})
        if why := self._why_not(found, hint):
            raise UsageError(why)
        return found.samples

    def count(self, batch: Any, hint: int | None = None) -> int:
        """How many samples `batch` holds, or an estimate if it cannot be cut."""
        return self.examine(batch, hint)[0]

    def examine(
        self, batch: Any, hint: int | None = None, *, at_most: bool = False
    ) -> tuple[int, str]:
        """The batch's count, and why it cannot be cut if it cannot.

        With `at_most`, more rows than `hint` are not samples, but crops, say, or time steps.
        """
        try:
            found = _Walk(batch, {})
        except RecursionError:  # Too deep to serve, which packing it will say.
            return 1, "it is nested too deep"
        count, why = found.samples.count, self._misfit(found, hint, at_most)
        if why:
            count = hint or count or 1
        return count, why if self.rows_are_samples else self._why_not(found, hint)

    def _why_not(self, found: "_Walk", hint: int | None) -> str:
        if self.rows_are_samples:
            return self._misfit(found, hint, at_most=False)
        names = ", ".join(map(key_name, list(found.samples.columns)[:_NAMED_FIELDS]))
        return (
            "rows_are_samples is false, as it is for a collate_fn of your own. If every field "
            f"({names}) has one row per sample, serve it with rows_are_samples=True"
        )

    def _misfit(self, found: "_Walk", hint: int | None, at_most: bool) -> str:
        columns, count = found.samples.columns, found.samples.count
        rows = {path: len(column) for path, column in columns.items()}
        if not rows:
            return "the batch holds no tensor, array or list of samples"
        if set(rows.values()) == {hint}:
            return ""
        # Eight loose RGB images must not pass for eight fields of three samples.
        for path, items in found.fields.items() if self.collate_fn is not default_collate else ():
            is_suspect = len(items) == hint or (hint is None and type(items) is list)
            if is_suspect and len(items) > 1 and len({tuple(_sorts(one)) for one in items}) == 1:
                return (
                    f"{key_name(path)} is {len(items)} items of one kind. If they are samples, "
                    "make it a gensocket.PerSample(items). If they are fields, make it a dict"
                )
        if hint is not None and (hint in rows.values() or (at_most and count > hint)):
            count = hint
        for path in (path for path, length in rows.items() if length != count):
            return f"{key_name(path)} has {rows[path]} rows in a batch of {count} samples"
        return ""


def _sorts(node: Any) -> Iterator[Any]:
    for path, leaf in leaves(node) if not _is_list(node) else leaves(node[:1]):
        yield (path, leaf.dtype, leaf.ndim) if isinstance(leaf, ARRAYS) else (path, type(leaf))


class _Walk:
    """Files a batch's parts under `samples`, whose count is that of the first column."""

    def __init__(self, batch: Any, lists: Mapping[Path, bool]) -> None:
        self.samples = samples = Samples(0, {}, {}, None)
        self.fields: dict[Path, Any] = {}
        """The plain lists and tuples that hold fields."""
        self._lists = lists
        samples._template = self._file(batch, ())
        samples.count = len(next(iter(samples.columns.values()), ()))
        if not samples.count:  # All were skipped, so an empty list is a column like the others.
            samples.columns |= {path: one for path, one in self.fields.items() if not one}

    def _file(self, node: Any, path: Path) -> Branch | None:
        """Returns the containers of `node`, without their contents."""
        samples = self.samples
        if self._lists.get(path):
            samples.columns[path] = PerSample(node)
        elif path not in self._lists and is_column(node):
            if isinstance(node, PackedSequence):
                samples.kinds[path] = ["PackedSequence", node.sorted_indices is None]
                node = unpack_sequence(node)
            elif isinstance(node, torch.Tensor) and (kind := kind_of(node)):
                samples.kinds[path], node = kind, node.as_subclass(torch.Tensor)
            samples.columns[path] = node
        elif isinstance(node, CONTAINERS) and not isinstance(node, torch.Size):
            if _is_list(node):
                self.fields[path] = node
            return builder(node), {k: self._file(v, (*path, k)) for k, v in children(node)}
        else:
            samples.constants[path] = node
        return None
