"""What the shape of a value says about the samples in it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from gensocket._batch.kinds import is_named, mark_of
from gensocket._batch.tree import ARRAYS, CONTAINERS, children, leaves


def has_rows(value: Any) -> bool:
    return isinstance(value, ARRAYS) and value.ndim > 0


def is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not (is_named(value) or type(value) is torch.Size)


def is_sized(value: Any) -> bool:
    """Whether it is an array or list, or a dict of them."""
    if isinstance(value, Mapping):
        return all(map(is_sized, value.values())) and bool(value)
    return has_rows(value) or (isinstance(value, (list, tuple)) and type(value) is not torch.Size)


def is_batched(value: Any, count: int) -> bool:
    """Whether it could be a field of a batch of `count` samples."""
    if has_rows(value):
        return len(value) == count
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0]) == count
    is_column = is_list(value) and mark_of(value) is not False and len(value) == count
    if is_column and (mark_of(value) or len(sorts_of(value)) <= 1):
        return True
    return isinstance(value, CONTAINERS) and are_fields([v for _, v in children(value)], count)


def are_fields(items: Sequence[Any], count: int) -> bool:
    """Whether some are batched, and the rest could describe the whole batch."""
    found = False
    for item in items:
        if not isinstance(item, (*ARRAYS, *CONTAINERS)) or isinstance(item, torch.Size):
            continue
        if is_batched(item, count):
            found = True
        elif any(has_rows(leaf) for _, leaf in leaves(item)):
            return False
    return found


def sorts_of(items: Sequence[Any]) -> set[tuple[Any, ...]]:
    """What the items are. `None` and empty ones could stand for any sample."""
    return {sort for item in items if (sort := _sort(item))}


def _sort(value: Any) -> tuple[Any, ...]:
    if has_rows(value):
        is_text = getattr(value.dtype, "kind", "") in ("S", "U")
        return (value.ndim, is_text or str(value.dtype), "array") if len(value) else ()
    if isinstance(value, (list, tuple)):
        return ("list", *inner) if value and (inner := _sort(value[0])) else ()
    if isinstance(value, (int, float, *ARRAYS)):
        return ("number",)
    return (
        () if value is None else ("dict" if isinstance(value, Mapping) else type(value).__name__,)
    )


def lengths(node: Any) -> Iterator[int]:
    """Numbers that could be the sample count of `node`, the likeliest first."""
    if has_rows(node):
        yield len(node)
    elif isinstance(node, PackedSequence):
        yield int(node.batch_sizes[0])
    elif isinstance(node, Mapping):
        for value in node.values():
            yield from lengths(value)
    elif isinstance(node, (list, tuple)):
        if mark_of(node) or (node and all(isinstance(item, Mapping) for item in node)):
            yield len(node)
        for item in node[:8]:
            yield from lengths(item)
        yield len(node)
