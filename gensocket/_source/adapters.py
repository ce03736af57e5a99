"""Any source as a producer. A DataLoader keeps its workers, collate, order and seeding."""

import contextlib
import copy
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
    default_convert,
)

from gensocket._base.errors import UsageError
from gensocket._base.seeds import derive_seed
from gensocket._batch.kinds import PerSample
from gensocket._batch.splitter import Splitter
from gensocket._source import collate
from gensocket._source.epochs import has_set_epoch, set_epoch, wrapped_parts
from gensocket._source.iterators import opened, tee
from gensocket._source.loader_workers import end_workers, tie_workers
from gensocket._source.sampled_indices import Feed, SampledIndices, Seeded, sampled, seeded_here
from gensocket.producer import Producer

_EPOCHS_KEPT = 4096  # Each takes 5 kB.
_PROBED = 64
_RANK_NAMES = (("rank", "num_replicas"), ("rank", "world_size"), ("process_index", "num_processes"))
"""As in torch's DistributedSampler, its imitations, and Accelerate's shards."""


def as_producer(source: Any, name: str | None = None) -> Producer:
    """A producer as it is, or a DataLoader or an iterable of batches as one.

    `name` is the argument that `source` came in, for the error if it is none of these.
    """
    if isinstance(source, Producer):
        if type(source).batches is Producer.batches and not source.indexed:
            try:
                source.batches(0)
            except NotImplementedError as error:
                raise UsageError(str(error)) from None
        return source
    check_iterable(source, name)
    check_whole(source)
    if _is_plain_loader(source):
        adapter: Adapter = IndexedLoader(source) if _is_indexable(source) else OrderedLoader(source)
    else:
        adapter = Batches(source)
    stock = (None, default_collate, default_convert, PerSample)
    adapter.rows_are_samples = getattr(source, "collate_fn", None) in stock
    return adapter


def check_iterable(source: Any, name: str | None = None) -> None:
    """Raise unless `source` is an iterable of batches."""
    kind = type(source).__name__
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        raise UsageError(f"A {kind} holds samples, not batches. Wrap it in a DataLoader.")
    if isinstance(source, Iterable) and not isinstance(source, (str, bytes, Mapping)):
        return
    kinds = "Producer, a DataLoader or an iterable of batches"
    if name is None:
        hint = " Call it, and serve what it returns." if callable(source) else ""
        raise UsageError(f"Cannot serve a {kind}. Pass a {kinds}.{hint}")
    choice = source if isinstance(source, str) and source.isidentifier() else "NAME"
    raise UsageError(
        f"{name} must be a gensocket.{kinds}, not {source!r}. "
        f"On the command line, choose one with: producer@producer.{name}={choice}"
    )


def check_whole(source: Any) -> None:
    """Refuse a sampler, loader or iterable dataset that gives one rank's part as an epoch."""
    for part in wrapped_parts(source, set()):
        held = getattr(part, "__dict__", {}) if isinstance(part, Iterable) else {}
        held = getattr(held.get("_distributed"), "__dict__", held)  # split_dataset_by_node's.
        for rank, count in _RANK_NAMES:
            if rank in held and isinstance(held.get(count), int) and held[count] > 1:
                raise UsageError(
                    f"This {type(part).__name__} gives one rank's share of {held[count]}, which "
                    f"trainers would take for a whole epoch. Serve it with {count}=1 and {rank}=0, "
                    "and pass shard='auto' to each Consumer. For a stream of a part, use a Subset."
                )


def _is_plain_loader(source: object) -> bool:
    """Whether `source` is a DataLoader that iterates as torch's own does."""
    return isinstance(source, DataLoader) and all(
        getattr(type(source), method) is getattr(DataLoader, method)
        for method in ("__iter__", "_get_iterator")
    )


def _is_indexable(loader: DataLoader) -> bool:
    """Whether it visits each sample once per epoch, in order or shuffled."""
    batches = loader.batch_sampler
    if type(batches) is not BatchSampler or not getattr(loader, "in_order", True):
        return False
    if has_set_epoch(loader):  # It may reseed or replace its sampler.
        return False
    sampler: Any = batches.sampler
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def _with(original: Any, **changes: Any) -> Any:
    """A shallow copy with other attributes. DataLoader refuses to have them set."""
    changed = copy.copy(original)
    vars(changed).update(changes)
    return changed


def _own(loader: DataLoader, batch_seed: int | None, **changes: Any) -> Any:
    """The server's copy of a user's DataLoader. Pinning would only add a copy before the pool."""
    is_main = threading.current_thread() is threading.main_thread()
    if batch_seed is not None and not (loader.num_workers or is_main):
        # A trainer may be drawing from the global generators, so they cannot be seeded here.
        changes |= {"num_workers": 1, "prefetch_factor": 2}
    own = _with(loader, pin_memory=False, _iterator=None, **changes)
    tie_workers(own)
    collate.reuse_memory(own)
    return own


def _generator(seed: int, purpose: str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, purpose))


class _Loaders:
    """The server's copies of one DataLoader: as many as are iterated at once."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make
        self._idle: list[Any] = []
        self._epoch: int | None = None

    @contextlib.contextmanager
    def borrow(self, epoch: int) -> Iterator[Any]:
        loader = self._idle.pop() if self._idle else self._make()
        try:
            set_epoch(loader, epoch)
            self._epoch = epoch
            yield loader
        finally:
            self._idle.append(loader)

    def batches(
        self, loader: Any, epoch: int, requests: Callable[[], Iterable[Any]] | None, seeds: Any
    ) -> Iterator[Any]:
        """Those of `requests`, or else the loader's own. `seeds` has one for each, or is empty."""
        if requests is not None and seeds and loader.num_workers:
            loader.batch_sampler.requests = lambda: map(Seeded, requests(), seeds)
        elif requests is not None:
            loader.batch_sampler.requests = requests
        with opened(collate.batches(loader)) as batches:
            is_here = seeds and not loader.num_workers
            for batch in seeded_here(batches, loader.dataset, seeds) if is_here else batches:
                yield batch
                if self._epoch != epoch:  # Another iterator has told the dataset otherwise.
                    set_epoch(loader, epoch)
                    self._epoch = epoch

    def close(self) -> None:
        while self._idle:
            end_workers(self._idle.pop())


class Adapter(Producer):
    """A producer around `given`, which is not one."""

    given: Any
    saved_name: str
    """Saved states hash it, so it never changes."""
    batch_seed: int | None = None
    """If set before `setup`, each batch's random numbers follow from it and the batch alone."""

    def info(self) -> dict[str, Any]:
        is_loader = _is_plain_loader(self.given)
        classes = getattr(self.given.dataset, "classes", None) if is_loader else None
        return {"classes": [str(name) for name in classes]} if isinstance(classes, list) else {}


class Batches(Adapter):
    """An iterable of batches."""

    saved_name = "_Plain"

    def __init__(self, batches: Iterable[Any]) -> None:
        self.given = batches
        if isinstance(batches, (list, tuple)) and batches:
            counts = [Splitter().count(batch) for batch in batches]
            self.size, self.batch_size = sum(counts), max(counts)

    def batches(self, epoch: int) -> Iterable[Any]:
        set_epoch(self.given, epoch)
        return self.given


class IndexedLoader(Adapter):
    """A DataLoader whose batches the server can ask for in any order.

    It replays the draws that iterating the DataLoader would make, on copies of its generators,
    so any epoch has the shuffle and the worker seeds that it would have had.
    """

    saved_name = "IndexedLoader"

    def __init__(self, loader: DataLoader) -> None:
        batches: Any = loader.batch_sampler
        self.given = loader
        self._sampler = batches.sampler
        self.batch_size, self.drop_last = batches.batch_size, batches.drop_last
        self.size = len(self._sampler)
        self.shuffle = type(self._sampler) is RandomSampler
        self._loaders = _Loaders(self._copy)

    def setup(self, device: torch.device, seed: int) -> None:
        seeder = self.given.generator or _generator(seed, "workers")
        shuffler = getattr(self._sampler, "generator", None) or _generator(seed, "order")
        self._shared = seeder is shuffler
        self._initial = seeder.get_state(), shuffler.get_state()
        self._rewind()
        self._loaders = _Loaders(self._copy)

    def epoch_order(self, epoch: int) -> np.ndarray:
        """The order that the DataLoader would have in `epoch`."""
        self._draw_to(epoch)
        return self._order

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        # A mix asks for later epochs' orders first, and going back replays every draw.
        if not 0 <= self._epoch - epoch < len(self._worker_states):
            self._draw_to(epoch)
        state = self._worker_states[self._epoch - epoch]
        seeded_once = self.given.persistent_workers
        with self._loaders.borrow(epoch) as loader:
            loader.generator.set_state(self._initial[0] if seeded_once else state)
            if len(self._sampler) != self.size:
                raise UsageError(
                    f"The dataset had {self.size} samples, and has {len(self._sampler)} in epoch "
                    f"{epoch}. Keep its length, or give the DataLoader a sampler class of your "
                    "own, which is asked afresh for each epoch."
                )
            ours, theirs = tee(requests) if self.batch_seed is not None else ((), requests)
            seeds = (derive_seed(self.batch_seed or 0, epoch, str(indices)) for indices in ours)
            yield from self._loaders.batches(loader, epoch, lambda: theirs, ours and seeds)

    def close(self) -> None:
        self._loaders.close()

    def _copy(self) -> Any:
        return _own(self.given, self.batch_seed, batch_sampler=Feed(), generator=torch.Generator())

    def _rewind(self) -> None:
        self._seeder = torch.Generator().set_state(self._initial[0])
        self._shuffler = self._seeder if self._shared else torch.Generator()
        self._shuffler.set_state(self._initial[1])
        self._epoch = -1
        self._worker_states: deque[torch.Tensor] = deque(maxlen=_EPOCHS_KEPT)  # Newest first.

    def _draw_to(self, epoch: int) -> None:
        if epoch < self._epoch:
            self._rewind()
        while self._epoch < epoch:
            self._epoch += 1
            self._worker_states.appendleft(self._seeder.get_state())
            if self._epoch == 0 or not self.given.persistent_workers:
                torch.empty((), dtype=torch.int64).random_(generator=self._seeder)
            if self.shuffle:
                sampler = _with(self._sampler, generator=self._shuffler)
                self._order = np.fromiter(sampler, np.min_scalar_type(len(sampler)))


class OrderedLoader(Adapter):
    """A DataLoader with a sampler of its own, or an iterable dataset."""

    saved_name = "OrderedLoader"

    def __init__(self, loader: DataLoader) -> None:
        self.given = loader
        batches: Any = loader.batch_sampler
        self._loaders = _Loaders(self._copy)
        self._kept: dict[int, SampledIndices] = {}
        self._in_use: set[int] = set()
        self._sampled = 0
        """The epochs that the sampler has been run for."""
        if type(batches) is BatchSampler:
            self.batch_size = batches.batch_size
            is_iterable = isinstance(loader.dataset, IterableDataset)
            try:
                size = len(loader.dataset if is_iterable else batches.sampler)  # type: ignore[arg-type]
            except TypeError:
                return
            self.size = size - size % self.batch_size if batches.drop_last else size

    def setup(self, device: torch.device, seed: int) -> None:
        # Left with no generator, a DataLoader and its sampler draw from the global one.
        def seeded(sampler: Any) -> Any:
            if type(sampler) is BatchSampler:
                return _with(sampler, sampler=seeded(sampler.sampler))
            if getattr(sampler, "generator", True) is None:
                return _with(sampler, generator=_generator(seed, "order"))
            return sampler

        loader, self._seed = self.given, seed
        self._seeder = loader.generator or _generator(seed, "workers")
        self._sampler, self._batch_sampler = seeded(loader.sampler), seeded(loader.batch_sampler)
        self._unused, self._kept, self._sampled = None, {}, 0
        if self._has_lists():
            with contextlib.suppress(Exception):  # It is then served as any other iterable is.
                self._unused = self._copied((self._seeder, self._sampler, self._batch_sampler))
        if self.can_repeat and self.batch_seed is not None:
            first, again = (sampled(self._copied(self._unused)[2], 0, _PROBED) for _ in range(2))
            if ascii(first) != ascii(again):
                raise UsageError(
                    "The DataLoader's sampler draws random numbers that the stream's seed cannot "
                    "fix, so trainers would get different orders. Give the sampler a seeded "
                    "generator of its own, or leave seed out."
                )
        self._loaders = _Loaders(self._copy)

    @property
    def can_repeat(self) -> bool:
        """Whether an epoch is a bounded number of index lists, which can be had again."""
        return self._unused is not None

    def keep_epochs(self, epochs: set[int]) -> None:
        """If it `can_repeat`: keep these epochs' lists, in case its sampler does not."""
        self._in_use = epochs

    def order_checksum(self, epoch: int, count: int) -> int:
        """Of a kept epoch's first index lists."""
        return self._kept[epoch].checksum(count)

    def batches(self, epoch: int, first: int = 0) -> Iterable[Any]:
        is_new, seed = epoch not in self._kept, self.batch_seed
        if self.can_repeat and is_new:
            self._sample_up_to(epoch)
        numbers = itertools.count(first)
        seeds = () if seed is None else (derive_seed(seed, epoch, number) for number in numbers)
        with self._loaders.borrow(epoch) as loader:
            if not self.can_repeat:
                loader.generator = self._seeder
                if seed is not None and loader.num_workers:
                    loader.generator = _generator(seed, f"workers {epoch}")
                yield from self._loaders.batches(loader, epoch, None, seeds)
                return
            loader.generator = self._seeder if is_new else _generator(self._seed, f"again {epoch}")
            kept = self._kept.setdefault(epoch, SampledIndices())

            def requests() -> Iterator[Any]:  # A DataLoader may call it twice as it begins.
                kept.rest = self._sample(epoch) if is_new else kept.rest
                return kept.read(first)

            yield from self._loaders.batches(loader, epoch, requests, seeds)

    def close(self) -> None:
        self._loaders.close()

    def _has_lists(self) -> bool:
        loader = self.given
        if isinstance(loader.dataset, IterableDataset) or not getattr(loader, "in_order", True):
            return False
        try:
            return loader.batch_sampler is not None and len(loader) > 0
        except (TypeError, NotImplementedError):
            return False

    def _sample_up_to(self, epoch: int) -> None:
        """Run the sampler through the epochs before, since each may advance its generator."""
        for indices in self._kept.values():
            indices.wind_to(2 * len(self.given))  # The sampler is about to start again.
        self._kept = {e: kept for e, kept in self._kept.items() if e in self._in_use}
        if any(map(has_set_epoch, wrapped_parts(self._batch_sampler, set()))):
            return
        if epoch < self._sampled:
            self._seeder, self._sampler, self._batch_sampler = self._copied(self._unused)
            self._sampled = 0
        for passed in range(self._sampled, epoch):
            # As a DataLoader draws its workers' seed, maybe from the sampler's own generator.
            if not (passed and self.given.persistent_workers):
                torch.empty((), dtype=torch.int64).random_(generator=self._seeder)
            deque(itertools.islice(self._sample(passed), 2 * len(self.given)), maxlen=0)
        self._sampled = epoch + 1

    def _sample(self, epoch: int) -> Iterator[Any]:
        """It is run no sooner than a DataLoader would, which may make an iterator and drop it."""
        if self.batch_seed is None:
            yield from self._batch_sampler
        else:
            seed = derive_seed(self.batch_seed, "sampler", epoch)
            yield from sampled(self._batch_sampler, seed, 2 * len(self.given))

    def _copied(self, samplers: Any) -> Any:
        return copy.deepcopy(samplers, {id(self.given.dataset): self.given.dataset})

    def _copy(self) -> Any:
        loader = _own(
            self.given, self.batch_seed, sampler=self._sampler, batch_sampler=self._batch_sampler
        )
        if self.can_repeat:
            return _with(loader, batch_sampler=Feed(self._batch_sampler))
        # A worker that lived on would carry its random numbers from one epoch into the next.
        return loader if self.batch_seed is None else _with(loader, persistent_workers=False)
