"""The `fields` option: the parts of a batch that a trainer takes."""

from collections import OrderedDict, namedtuple
from collections.abc import Mapping
from typing import Any

from gensocket._base.errors import UsageError
from gensocket._batch.kinds import kind_of, restore
from gensocket._batch.splitter import is_column
from gensocket._batch.tree import CONTAINERS, children

_LISTED = 64


def check_fields(fields: Any) -> tuple[str, ...] | None:
    if fields is None:
        return None
    is_list = hasattr(fields, "__len__") and not isinstance(fields, (str, bytes, Mapping, set))
    if not (is_list and len(fields) and all(type(name) in (str, int) for name in fields)):
        raise UsageError(
            f"fields must be a list of names or positions, such as ['image', 'label'], not "
            f"{fields!r}. For every field, leave it out."
        )
    return tuple(dict.fromkeys(map(str, fields)))


def select(batch: Any, names: tuple[str, ...], stream: str) -> Any:
    """`batch` with only these, in their order. A name is a key or position, or a dotted path."""
    paths = [_path(batch, name) for name in names]
    if None in paths:
        wrong = ", ".join(repr(n) for n, path in zip(names, paths, strict=True) if path is None)
        known = _names(batch)
        listed = ", ".join(map(repr, known[:_LISTED])) + ", ..." * (len(known) > _LISTED)
        raise UsageError(
            f"Stream {stream!r} has no field {wrong}. "
            + (f"Its fields are {listed}." if known else "Its batches have none: leave out fields.")
        )
    return _pruned(batch, [path for path in paths if path is not None])


def _parts(node: Any) -> dict[str, Any]:
    """The keys of a container of fields, by name."""
    if not isinstance(node, CONTAINERS) or is_column(node):
        return {}
    named = {name: at for at, name in enumerate(getattr(node, "_fields", ()))}
    return {str(key): key for key, _ in children(node)} | named


def _path(node: Any, name: str) -> tuple[Any, ...] | None:
    parts = _parts(node)
    if name in parts:  # A key may have dots of its own.
        return (parts[name],)
    for text, key in parts.items():
        if name.startswith(f"{text}.") and (rest := _path(node[key], name[len(text) + 1 :])):
            return (key, *rest)
    return None


def _names(node: Any) -> list[str]:
    by_key = {key: text for text, key in _parts(node).items()}
    inner = {text: _names(node[key]) for key, text in by_key.items()}
    return [
        name for text, rest in inner.items() for name in [f"{text}.{n}" for n in rest] or [text]
    ]


def _pruned(node: Any, paths: list[tuple[Any, ...]]) -> Any:
    if () in paths:
        return node
    keys = dict.fromkeys(path[0] for path in paths)
    kept = {key: _pruned(node[key], [p[1:] for p in paths if p[0] == key]) for key in keys}
    if isinstance(node, Mapping):
        return restore(kind_of(node), OrderedDict(kept) if isinstance(node, OrderedDict) else kept)
    if hasattr(node, "_fields"):
        names = [node._fields[key] for key in kept]
        return namedtuple(type(node).__name__, names, rename=True)(*kept.values())
    return list(kept.values()) if isinstance(node, list) else tuple(kept.values())
