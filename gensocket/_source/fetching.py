"""Loading a DataLoader's batches as its own workers would, but in ours and for any indices."""

import contextlib
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, _DatasetKind, default_collate
from torch.utils.data._utils import worker

from gensocket._base.seeds import derive_seed
from gensocket._source import draws
from gensocket._source.epochs import set_epoch, wrapped_parts
from gensocket._source.tied_loaders import PATIENCE, start_method
from gensocket._source.workers import Workers, collate

Request = tuple[Any, int | None]
"""A batch's indices, and the seed of its random numbers if it has one of its own."""


class Fetchers:
    """One set of workers for each pass that is open. Persistent ones wait here for the next."""

    def __init__(self) -> None:
        self._idle: list[Workers] = []

    def load(
        self, loader: DataLoader, epoch: int, seed: int, requests: Iterable[Request], seeded: bool
    ) -> Iterator[Any]:
        """A batch for each request. `seed` is what the DataLoader would draw for its workers."""
        count, fetcher = loader.num_workers, _Fetcher(loader, epoch)
        starts = [(number, seed, epoch) for number in range(count or 1)]
        calls = zip(requests, itertools.chain(starts, itertools.repeat(None)), strict=False)
        if not (count or seeded):
            yield from _until_all_end(itertools.starmap(fetcher.fetch, calls), 1)
            return
        options = loader.prefetch_factor or 2, loader.timeout, start_method(loader)
        workers = self._idle.pop() if self._idle else Workers(fetcher, count, *options)
        # A worker that lived on would carry its random numbers from one epoch into the next.
        persists = loader.persistent_workers and not (seeded and fetcher.is_iterable)
        try:
            yield from _until_all_end(workers.map("fetch", calls), len(starts))
        finally:
            self._idle.append(workers) if persists else workers.close(PATIENCE)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close(PATIENCE)


class _End:
    """What a worker gives once its copy of an iterable dataset has run out."""


def _until_all_end(results: Iterator[Any], workers: int) -> Iterator[Any]:
    ended = 0
    for result in results:
        ended = ended + 1 if result is _End else 0
        if ended == workers:
            return
        if not ended:
            yield result


class _Fetcher:
    """The part of a DataLoader that is in a worker."""

    def __init__(self, loader: DataLoader, epoch: int) -> None:
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn
        self.is_iterable = isinstance(self.dataset, IterableDataset)
        self._kind = loader._dataset_kind, loader._auto_collation, loader.drop_last
        self._count, self._init, self._told = loader.num_workers, loader.worker_init_fn, epoch
        self._is_new = True
        self._fetcher: Any = None

    def fetch(self, request: Request, start: tuple[int, int, int] | None) -> Any:
        """`start` comes with a worker's first request of a pass."""
        if start and self._count:
            self._start_worker(*start)
        if request[1] is not None:
            _reseed(self.dataset, request[1])
        if start:
            kind, is_batched, drop_last = self._kind
            collate_fn = collate if self.collate_fn is default_collate else self.collate_fn
            create = _DatasetKind.create_fetcher
            self._fetcher = create(kind, self.dataset, is_batched, collate_fn, drop_last)
        if self._fetcher is not None:
            with contextlib.suppress(StopIteration if self.is_iterable else ()):  # type: ignore[arg-type]
                return self._fetcher.fetch(request[0])
        self._fetcher = None
        return _End

    def _start_worker(self, number: int, seed: int, epoch: int) -> None:
        if self._is_new:
            torch.set_num_threads(1)
            random.seed(seed + number)
            torch.manual_seed(seed + number)
            np.random.seed(worker._generate_state(seed, number))
            worker._worker_info = worker.WorkerInfo(
                id=number, num_workers=self._count, seed=seed + number, dataset=self.dataset
            )
            if self._init is not None:
                self._init(number)
        if epoch != self._told:
            for part in (self.dataset, self.collate_fn):
                set_epoch(part, epoch)
        self._is_new, self._told = False, epoch


def _reseed(dataset: Any, seed: int) -> None:
    """The global generators, and those that the dataset and its transforms hold."""
    held = (getattr(part, "__dict__", {}).values() for part in wrapped_parts(dataset, set()))
    own = (one for one in itertools.chain(*held) if isinstance(one, draws.GENERATORS))
    for number, generator in enumerate((*draws.GLOBAL, *own)):
        draws.reseed(generator, derive_seed(seed, number))
