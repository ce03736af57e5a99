"""Calling `set_epoch`, as a training loop does before each epoch."""

import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, _DatasetKind

_WRAPPED = (
    *("loader", "dataloader", "base_dataloader", "batch_sampler", "sampler"),
    *("dataset", "transform", "collate_fn", "collate"),
)
_SEVERAL = ("loaders", "samplers", "datasets", "transforms")


def set_epoch(source: Any, epoch: int) -> None:
    """Call `set_epoch(epoch)` on a loader, sampler or dataset, and on all that it wraps.

    Each is called once if it has the method, a wrapper after what it wraps. A DataLoader's
    persistent workers do the same for their copies when it is next iterated.
    """
    for part in wrapped_parts(source, set()):
        if issubclass(type(part), DataLoader) and vars(part).get("persistent_workers"):
            _tell_workers(part, epoch)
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


def _tell_workers(loader: DataLoader, epoch: int) -> None:
    if isinstance(loader.worker_init_fn, _FollowEpoch):
        loader.worker_init_fn.epoch.value = epoch
    elif any(
        map(has_set_epoch, wrapped_parts(_InWorker(loader.dataset, loader.collate_fn), set()))
    ):
        loader.worker_init_fn = _FollowEpoch(loader.worker_init_fn, epoch)
        loader._iterator = None


class _InWorker:
    """What a worker has its own copy of."""

    def __init__(self, dataset: Any, collate_fn: Any) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn


class _FollowEpoch:
    """A `worker_init_fn` that passes each new epoch to a persistent worker's dataset.

    Torch has no hook for an epoch's start, but a worker makes a new fetcher then. New workers for
    each epoch would lose the dataset's caches, and change the random numbers that it draws.
    """

    def __init__(self, own_init: Callable[[int], None] | None, epoch: int) -> None:
        self.epoch = multiprocessing.RawValue("q", epoch)
        self._own_init, self._told = own_init, epoch

    def __call__(self, worker: int) -> None:
        create = _DatasetKind.create_fetcher

        def create_fetcher(kind: Any, dataset: Any, auto: Any, collate_fn: Any, *rest: Any) -> Any:
            if self._told != self.epoch.value:
                self._told = self.epoch.value
                set_epoch(_InWorker(dataset, collate_fn), self._told)
            return create(kind, dataset, auto, collate_fn, *rest)

        _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[assignment]
        if self._own_init is not None:
            self._own_init(worker)
