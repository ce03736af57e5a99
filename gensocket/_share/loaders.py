"""Marking a loader as shared, and giving the iterators of such a loader our fetcher.

Frameworks build new DataLoaders from an old one's attributes, so the mark must be one of those.
It is the `timeout`, which no one looks into: the dataset and the functions stay the script's own.
Torch has no hook for a fetcher, so two private names are wrapped. Other loaders pass through.
"""

import contextlib
import copy
import functools
import logging
import os
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, _DatasetKind, dataloader, get_worker_info

from gensocket._base.errors import GensocketError
from gensocket._base.seeds import derive_seed
from gensocket._share import seats
from gensocket._share.fetcher import Terms, new_fetcher
from gensocket._share.order import Epochs, History, Requests, Shuffle, is_plain_shuffle
from gensocket._source.epochs import wrapped_parts

log = logging.getLogger("gensocket")
_ITERATORS = (dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter)
_histories: dict[int, tuple[History, Any]] = {}


class Mark(float):
    name: str | None
    history: History
    epochs: Epochs | None

    def close(self) -> None:
        """There is nothing to leave: a run keeps samples only for runs that come to take them."""


class _Kind(int):
    """Torch's kind of dataset, which it passes to each worker, with what our fetcher needs."""

    terms: Terms


def share_loader(source: Any, name: str | None, seed: int | None) -> Any:
    """A DataLoader is copied. In a wrapper, such as Accelerate's, the one inside is marked."""
    inner = [part for part in wrapped_parts(source, set()) if issubclass(type(part), DataLoader)]
    if not inner:
        return SharedIterable(source, _new_mark(0, source, name, seed))
    if any(part is source for part in inner):
        source = copy.copy(source)
        inner = [source]
    for loader in inner:
        vars(loader)["_iterator"] = None
        mark(loader, name, seed)
        loader.timeout = loader.timeout  # Lightning repeats on its own copy what it saw being set.
        vars(source).setdefault("close", loader.timeout.close)
        if seed is not None and not hasattr(source, "set_epoch"):
            vars(source)["set_epoch"] = loader.timeout.epochs.set_epoch
    return source


def mark(loader: Any, name: str | None, seed: int | None) -> None:
    """Share `loader` itself."""
    new = _new_mark(loader.timeout, loader.dataset, name, seed)
    new.epochs = new.epochs or getattr(loader.timeout, "epochs", None)
    vars(loader)["timeout"] = new
    batches = loader.batch_sampler
    sampler: Any = batches.sampler if type(batches) is BatchSampler else loader._index_sampler
    if new.epochs and is_plain_shuffle(sampler):
        shuffle = Shuffle(sampler.data_source, new.epochs)
        batches = batches and BatchSampler(shuffle, batches.batch_size, batches.drop_last)
        vars(loader).update(sampler=shuffle, batch_sampler=batches)


def _new_mark(timeout: float, dataset: Any, name: str | None, seed: int | None) -> Mark:
    if (key := id(dataset)) not in _histories:
        try:
            held = weakref.ref(dataset, lambda _: _histories.pop(key))
        except TypeError:  # A list is held, so that no other gets its id.
            held = dataset
        _histories[key] = History(time.monotonic_ns()), held
    new, history = Mark(timeout), _histories[key][0]
    new.name, new.history = name, history
    new.epochs = None if seed is None else Epochs(seed, history, history.passes)
    return new


def size_of(loader: Any) -> int | None:
    """An iterable dataset is not asked, since it may count by reading."""
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(loader.dataset) if loader._dataset_kind == _DatasetKind.Map else None
    return None


def _rank() -> tuple[int, int]:
    world_size, rank = dataloader._get_distributed_settings()
    return rank if world_size > 1 else int(os.environ.get("RANK") or 0), world_size


def _terms(found: Mark, dataset: Any, loader: Any = None) -> Terms:
    """Loaders can meet if their datasets have one class and length, and they have one rank."""
    workers, size = (0, None) if loader is None else (loader.num_workers, size_of(loader))
    kind = type(dataset).__qualname__
    label = found.name or kind + f" of {size or 0:,}" * bool(size)
    try:
        path, seat = seats.take(derive_seed(kind, str(size), *_rank()), label)
    except (OSError, GensocketError) as error:
        _say(f"{label} loads alone: {error}")
        path, seat = "", 0
    in_turn = workers and size is not None and loader.in_order
    return Terms(
        *(path, seat, found.history.since, found.epochs is not None),
        is_lasting=not workers or loader.persistent_workers,
        ahead=loader.prefetch_factor if in_turn else 0,
        samples=(size or 0) // (workers or 1),
    )


@functools.cache
def _say(text: str) -> None:
    log.warning("gensocket: %s.", text.rstrip("."))


def _start(self: Any, loader: Any) -> None:
    _torch_start(self, loader)
    if not isinstance(found := loader.timeout, Mark):
        return
    if type(self) not in _ITERATORS:
        _say(f"a {type(loader).__name__} has iterators of its own, so it loads alone, unseeded")
        return
    self._dataset_kind = kind = _Kind(self._dataset_kind)
    kind.terms = _terms(found, loader.dataset, loader)
    if epochs := found.epochs:
        rank = _rank()[0] if kind == _DatasetKind.Map else None
        self._base_seed = derive_seed(epochs.seed, "workers", epochs.next) // 2
        self._index_sampler = Requests(
            self._index_sampler, loader.dataset, epochs, self._auto_collation, rank
        )
        self._sampler_iter = iter(self._index_sampler)


def _create_fetcher(kind: Any, *arguments: Any) -> Any:
    if isinstance(kind, _Kind):
        if get_worker_info():  # Torch's worker loop shows it nowhere else.
            kind.terms.done = sys._getframe(1).f_locals.get("done_event")
        return new_fetcher(kind.terms, kind == _DatasetKind.Iterable, *arguments)
    return _torch_create_fetcher(kind, *arguments)


class SharedIterable:
    """Any other iterable, which is read in the loop's own process, as it would be alone."""

    def __init__(self, source: Any, found: Mark) -> None:
        vars(self).update(_source=source, _mark=found)

    def __iter__(self) -> Iterator[Any]:
        source, epochs = self._source, self._mark.epochs
        fetcher = new_fetcher(_terms(self._mark, source), True, source, False, lambda x: x, False)
        endless = dataloader._InfiniteConstantSampler()
        requests = Requests(endless, source, epochs, False, None) if epochs else endless
        return map(fetcher.fetch, iter(requests))

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return bool(self._source)

    def __getattr__(self, name: str) -> Any:
        if "_source" not in vars(self):  # It is being unpickled.
            raise AttributeError(name)
        ours = {"close": self._mark, "set_epoch": self._mark.epochs}.get(name)
        return getattr(self._source if ours is None or hasattr(self._source, name) else ours, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source, name, value)


# A worker that is not forked gets here as it unpickles its `_Kind`.
_torch_start, _torch_create_fetcher = (
    dataloader._BaseDataLoaderIter.__init__,
    _DatasetKind.create_fetcher,
)
dataloader._BaseDataLoaderIter.__init__ = _start  # type: ignore[method-assign]
_DatasetKind.create_fetcher = staticmethod(_create_fetcher)  # type: ignore[assignment]
