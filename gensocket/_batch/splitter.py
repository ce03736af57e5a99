"""Finding the samples in a batch. Where a batch can be read in two ways, it is refused.

A list is either fields (`[images, labels]`) or a column, with one item per sample. What settles it,
in this order: a mark on the list, the collate function, earlier batches, and the list's shape. A
column has as many items as the batch has samples, and its arrays are of one dtype and rank.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, unpack_sequence
from torch.utils.data import default_collate

from gensocket._base.errors import UsageError
from gensocket._batch.kinds import kind_of, mark_of
from gensocket._batch.samples import Branch, Samples
from gensocket._batch.shapes import (
    are_fields,
    has_rows,
    is_batched,
    is_list,
    is_sized,
    lengths,
    sorts_of,
)
from gensocket._batch.tree import CONTAINERS, Path, builder, children, key_name, leaves

_SAY = (
    "If its items are samples, make it a gensocket.PerSample(items). If they are fields, make it "
    "a dict or a named tuple"
)


class _Misfit(Exception):
    """A batch does not have the number of samples that was tried."""


class _Doubt(UsageError):
    """A batch can be read in two ways."""


class Splitter:
    """Turns one source's batches into `Samples`. `collate_fn` is what made them, if known.

    Its methods take `hint`, the number of samples that the source says it put in the batch. A
    batch may hold another number, if samples were skipped or the epoch ended.
    """

    def __init__(self, *, collate_fn: Any = None) -> None:
        self.lists: dict[str, bool] = {}
        """For each list met so far, by its key's name: whether it is a column."""
        self._collate_fn = collate_fn
        self._before: tuple[Any, Samples] | None = None
        self._doubted: dict[str, int] = {}
        self._misfit: tuple[list[Path], str] | None = None

    def count(self, batch: Any, hint: int | None = None) -> int:
        """How many samples `batch` holds, or an estimate if it cannot be cut."""
        return self.examine(batch, hint)[1]

    def marked(self, batch: Any, hint: int | None = None, *, counted: bool = True) -> Any:
        """`batch`, with what is known here marked on its lists, for a `Splitter` further on.

        `counted` says that that one gets the same `hint`, and so needs fewer marks.
        """
        try:
            samples = self.split(batch, hint)
        except (UsageError, RecursionError):
            return batch
        return samples.marked(batch, counted=counted and samples.count == hint)

    def examine(
        self, batch: Any, hint: int | None = None, *, at_most: bool = False
    ) -> tuple[Any, int, str]:
        """The marked batch, its count, and why it cannot be cut if it cannot.

        With `at_most`, more rows than `hint` are not samples, but crops, say, or time steps.
        """
        try:
            samples = self.split(batch, hint)
            if at_most and hint and samples.count > hint:
                name = key_name(next(iter(samples.columns)))
                why = f"{name} has {samples.count} rows in a batch of {hint} samples"
                return batch, hint, self.refuse(batch, why)
            return samples.marked(batch, counted=samples.count == hint), samples.count, ""
        except UsageError as error:
            return batch, hint or next(lengths(batch), 1), str(error)
        except RecursionError:  # Too deep to serve, which packing it will say.
            return batch, 1, "it is nested too deep"

    def refuse(self, batch: Any, why: str) -> str:
        """Cut no batch with the fields of `batch` from now on. Returns `why`."""
        self._misfit = _paths(batch), why
        return why

    def follow(self, batch: Any, samples: Samples) -> None:
        """The next batch is made from `batch`, so a list that it kept has kept its meaning."""
        self._before = batch, samples

    def split(self, batch: Any, hint: int | None = None) -> Samples:
        """Find the columns of `batch`, or raise `UsageError` naming the key that has none."""
        # A field such as a batch's boxes has one row per sample now and then, by chance.
        if self._misfit and self._misfit[0] == _paths(batch):
            raise UsageError(self._misfit[1])
        try:
            found = self._read(batch, hint)
        except _Misfit as error:
            if self.lists:  # The source may have changed its structure: read it afresh.
                self.lists = {}
                return self.split(batch, hint)
            self._misfit = (paths, str(error)) if (paths := _paths(batch)) else None
            raise UsageError(str(error)) from None
        finally:
            self._before = None
        if found.count:
            # A short last batch would settle a doubt, but only for trainers that ask after it.
            names = ((key_name(path), is_column) for path, is_column in found.lists.items())
            self.lists = {n: c for n, c in names if found.count >= self._doubted.get(n, 0)}
        return found

    def _read(self, batch: Any, hint: int | None) -> Samples:
        failure, readings = None, []
        for count in _candidates(batch, hint):
            found = Samples(count, {}, {}, None)
            try:
                found._template = self._walk(batch, (), found, stated=count == hint)
            except _Misfit as error:
                failure = failure or error
                continue
            if found.columns:
                if count == hint:
                    return found
                readings.append(found)
        if not readings:
            raise failure or _Misfit("the batch holds no tensor, array or list of samples")
        if hint is None and type(batch) is tuple and all(map(has_rows, batch)):
            # What `yield x, y` makes. With no count stated, its items are fields if they can be.
            readings = [one for one in readings if not one.lists[()]] or readings
        first = readings[0]
        if len(readings) > 1:
            other = readings[1]
            path = next((p for p in first.lists if first.lists[p] != other.lists.get(p)), ())
            raise _Doubt(
                f"{key_name(path)} fits a batch of {first.count} samples and one of "
                f"{other.count}. {_SAY}"
            )
        # Only its own length speaks for a lone list, which may as well be fields of any sizes.
        (path, column), *others = first.columns.items()
        is_lone = not others and path in first.lists and self._known(column, path) is None
        if is_lone and len(column) and all(is_sized(item) for item in column):
            raise _Doubt(f"nothing says that {key_name(path)} is {first.count} samples. {_SAY}")
        return first

    def _walk(self, node: Any, path: Path, found: Samples, stated: bool) -> Branch | None:
        """File `node` under `found`, and return its containers without their contents."""
        is_column = has_rows(node)
        if isinstance(node, PackedSequence):
            found.kinds[path] = ["PackedSequence", node.sorted_indices is None]
            node, is_column = unpack_sequence(node), True
        elif isinstance(node, torch.Tensor) and is_column and (kind := kind_of(node)):
            found.kinds[path], node = kind, node.as_subclass(torch.Tensor)
        elif is_list(node):
            known = self._known(node, path)
            is_column = self._is_column(node, path, found.count, stated) if known is None else known
            found.lists[path] = is_column
        if is_column:
            if len(node) != found.count:
                raise _Misfit(
                    f"{key_name(path)} has {len(node)} rows in a batch of {found.count} samples"
                )
            found.columns[path] = node
        elif isinstance(node, CONTAINERS) and not isinstance(node, torch.Size):
            items = children(node)
            return builder(node), {k: self._walk(v, (*path, k), found, stated) for k, v in items}
        else:
            found.constants[path] = node
        return None

    def _known(self, items: Sequence[Any], path: Path) -> bool | None:
        if (marked := mark_of(items)) is not None:
            return marked
        if self._collate_fn is default_collate and items:  # It stacks all but text.
            return all(isinstance(item, (str, bytes)) for item in items)
        if self._collate_fn in (list, tuple) and not path:
            return True
        return self.lists.get(key_name(path))

    def _is_column(self, items: Sequence[Any], path: Path, count: int, stated: bool) -> bool:
        if len(items) != count:
            return False
        sorts = sorts_of(items)
        if len(sorts) > 1:
            if any(sort[-1] == "array" for sort in sorts):
                return False
            if all(is_sized(item) and (not stated or is_batched(item, count)) for item in items):
                return False
        if not are_fields(items, count):
            return True
        if (kept := self._as_before(items, path)) is not None:
            return kept
        name = key_name(path)
        self._doubted[name] = max(count, self._doubted.get(name, 0))
        raise _Doubt(
            f"{name} is a list of {count} items with {count} rows each, so its samples could lie "
            f"along either. {_SAY}. Or give the producer another batch size"
        )

    def _as_before(self, items: Sequence[Any], path: Path) -> bool | None:
        if self._before is None:
            return None
        old, samples = self._before
        columns = {id(column) for column in samples.columns.values()}
        if id(items) in columns or any(id(item) in columns for item in items):
            return id(items) in columns
        if path not in samples.lists:
            return None
        for key in path:
            old = old[key]
        is_alike = [has_rows(item) for item in old] == [has_rows(item) for item in items]
        return samples.lists[path] if is_alike else None


def _paths(batch: Any) -> list[Path]:
    return [path for path, leaf in leaves(batch) if has_rows(leaf)]


def _candidates(batch: Any, hint: int | None) -> Iterator[int]:
    if hint is not None:
        yield hint
    yield from (count for count in dict.fromkeys(lengths(batch)) if count != hint)
