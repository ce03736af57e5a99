"""Calling `set_epoch`, as a training loop does before each epoch."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

_WRAPPED = (
    *("loader", "dataloader", "base_dataloader", "batch_sampler", "sampler"),
    *("dataset", "transform", "collate_fn", "collate"),
)
_SEVERAL = ("loaders", "samplers", "datasets", "transforms")


def set_epoch(source: Any, epoch: int) -> None:
    """Call `set_epoch(epoch)` on a loader, sampler or dataset, and on all that it wraps.

    Each is called once if it has the method, a wrapper after what it wraps. A DataLoader's
    persistent workers are replaced if their copies would miss the call.
    """
    for part in wrapped_parts(source, set()):
        if issubclass(type(part), DataLoader) and vars(part).get("persistent_workers"):
            copied = (wrapped_parts(one, set()) for one in (part.dataset, part.collate_fn))
            if any(map(has_set_epoch, itertools.chain(*copied))):
                part._iterator = None
        if has_set_epoch(part):
            part.set_epoch(epoch)


def has_set_epoch(part: Any) -> bool:
    return not isinstance(part, type) and callable(getattr(part, "set_epoch", None))


def wrapped_parts(source: Any, seen: set[int]) -> Iterator[Any]:
    if source is None or id(source) in seen:
        return
    seen.add(id(source))
    held = getattr(source, "__dict__", {})  # A property may load data, or make a new object.
    inner = [held.get(name) for name in _WRAPPED]
    for several in map(held.get, _SEVERAL):
        if isinstance(several, (list, tuple, Mapping)):
            inner += several.values() if isinstance(several, Mapping) else several
    for part in inner:
        yield from wrapped_parts(part, seen)
    yield source
