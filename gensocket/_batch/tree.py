"""Walking a batch's containers, and building them again."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import UsageError
from gensocket._base.limits import MAX_NESTING
from gensocket._batch.kinds import PerSample, kind_of, restore

Path = tuple[Any, ...]
ARRAYS = (torch.Tensor, np.ndarray)
CONTAINERS = (Mapping, list, tuple)


def key_name(path: Path) -> str:
    """Where a value is, as a user would type it."""
    return "batch" + "".join(f"[{key!r}]" for key in path)


def children(node: Any) -> Iterator[tuple[Any, Any]]:
    return iter(node.items()) if isinstance(node, Mapping) else enumerate(node)


def check_nesting(node: Any, path: Path = ()) -> None:
    """Raise `UsageError` if a batch is too deep to serve. One that passes is safe to walk."""
    if isinstance(node, CONTAINERS):
        if len(path) >= MAX_NESTING:
            raise UsageError(
                f"{key_name(path[:4])}... is nested over {MAX_NESTING} deep, or contains itself. "
                "Flatten the batch."
            )
        for key, item in children(node):
            check_nesting(item, (*path, key))


def builder(like: Any) -> Callable[[Sequence[Any]], Any]:
    """Makes containers of the same kind as `like`, whose contents it does not keep alive."""
    kind = kind_of(like)
    if isinstance(like, Mapping):
        keys, mapping = list(like), OrderedDict if isinstance(like, OrderedDict) else dict
        return lambda values: restore(kind, mapping(zip(keys, values, strict=True)))
    if hasattr(like, "_make"):
        return type(like)._make
    sequence = list if isinstance(like, list) else tuple
    return lambda values: restore(kind, sequence(values))


def rebuild(like: Any, values: Sequence[Any]) -> Any:
    """A container of the same kind as `like` that holds `values`."""
    return builder(like)(values)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` in new containers, with `function` applied to all that is not a container."""
    if isinstance(tree, torch.Size):
        values = [function(value) for value in tree]
        return tree if all(a is b for a, b in zip(values, tree, strict=True)) else tuple(values)
    if isinstance(tree, CONTAINERS):
        return rebuild(tree, [map_leaves(function, value) for _, value in children(tree)])
    return function(tree)


def unmarked(tree: Any) -> Any:
    """`tree` as a trainer gets it, with a plain list in place of each `PerSample`."""
    if not isinstance(tree, CONTAINERS):
        return tree
    pairs = [(value, unmarked(value)) for _, value in children(tree)]
    if type(tree) is not PerSample and all(old is new for old, new in pairs):
        return tree
    return rebuild_unmarked(tree, [new for _, new in pairs])


def rebuild_unmarked(like: Any, values: list[Any]) -> Any:
    return values if type(like) is PerSample else rebuild(like, values)


def copy_batch(batch: Any) -> Any:
    """`batch` with each tensor and array in memory of its own."""

    def copy(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        return value.copy() if isinstance(value, np.ndarray) else value

    return map_leaves(copy, batch)


def bytes_of(array: Any) -> np.ndarray:
    """A tensor's or array's bytes in row-major order: a view, if they lie so on the host."""
    if isinstance(array, torch.Tensor):
        plain = array.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
        flat = plain.cpu().contiguous().view(-1)
        # A single item is contiguous at any stride, which a view as bytes refuses.
        array = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def leaves(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """All that is not a container, with where it is."""
    if isinstance(node, CONTAINERS):
        for key, item in children(node):
            yield from leaves(item, (*path, key))
    else:
        yield path, node
