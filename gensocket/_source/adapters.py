"""Any source as a producer. A DataLoader keeps its workers, collate, order and seeding."""

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    IterDataPipe,
    RandomSampler,
    SequentialSampler,
    default_collate,
    default_convert,
)

from gensocket._base.errors import UsageError
from gensocket._base.seeds import derive_seed
from gensocket._batch.kinds import PerSample
from gensocket._batch.splitter import Splitter
from gensocket._source.epochs import has_set_epoch, set_epoch, wrapped_parts
from gensocket._source.fetching import Fetchers
from gensocket._source.iterators import opened
from gensocket._source.sampled_indices import SampledIndices, sampled
from gensocket.producer import Producer

_EPOCHS_KEPT = 4096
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
    if not _is_plain_loader(source):
        adapter: Adapter = Batches(source)
    elif isinstance(source.dataset, IterDataPipe):
        adapter = PipeLoader(source)
    else:
        adapter = IndexedLoader(source) if _is_indexable(source) else OrderedLoader(source)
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
    if not isinstance(source, DataLoader):
        return False
    methods = ("__iter__", "_get_iterator")
    return all(getattr(type(source), name) is getattr(DataLoader, name) for name in methods)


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


def _seeded(sampler: Any, seed: int) -> Any:
    """Left with no generator, a sampler would draw from the global one."""
    if type(sampler) is BatchSampler:
        return _with(sampler, sampler=_seeded(sampler.sampler, seed))
    if getattr(sampler, "generator", True) is None:
        return _with(sampler, generator=torch.Generator().manual_seed(derive_seed(seed, "order")))
    return sampler


def _copied(loader: DataLoader) -> Any:
    """With samplers and generators of its own, and the same data."""
    data = loader.dataset, getattr(loader.sampler, "data_source", None)
    drawing = {name: getattr(loader, name) for name in ("generator", "sampler", "batch_sampler")}
    return _with(loader, **copy.deepcopy(drawing, {id(one): one for one in data}))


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


class _Loader(Adapter):
    """A DataLoader. It makes the draws that iterating that would make, and keeps a copy of the
    generators as they began, so any epoch has the order and the workers' seed that it would have.
    """

    def __init__(self, loader: DataLoader) -> None:
        self.given = loader
        self._fetchers = Fetchers()

    def setup(self, device: torch.device, seed: int) -> None:
        given = self.given
        self._own = _with(
            given,
            generator=given.generator
            or torch.Generator().manual_seed(derive_seed(seed, "workers")),
            sampler=_seeded(given.sampler, seed),
            batch_sampler=_seeded(given.batch_sampler, seed),
        )
        self._unused: Any = None
        self._drawn = 0
        """The epochs that the generators of `_own` have been run for."""
        self._seeds: dict[int, int] = {}
        """The workers', by epoch."""

    def close(self) -> None:
        self._fetchers.close()

    def _rewind(self) -> None:
        self._own, self._drawn = _copied(self._unused), 0

    def _draw_seed(self, epoch: int) -> None:
        """As a DataLoader does first in each epoch, maybe from its sampler's own generator."""
        if not (self._drawn and self.given.persistent_workers):
            self._seed = int(
                torch.empty((), dtype=torch.int64).random_(generator=self._own.generator)
            )
        self._drawn += 1
        self._seeds[epoch] = self._seed
        self._seeds.pop(epoch - _EPOCHS_KEPT, None)

    def _tell(self, epoch: int) -> None:
        set_epoch(self._own, epoch)
        self._told = epoch

    def _load(self, epoch: int, requests: Iterable[tuple[Any, int | str]]) -> Iterator[Any]:
        """Each request is a batch's indices, and what names that batch in its epoch."""
        own, seed = self._own, self.batch_seed
        # An iterable's workers may seed their generators alike, to share out one shuffle.
        is_whole = seed is None or (own.num_workers and isinstance(own.dataset, IterableDataset))
        started_in = 0 if own.persistent_workers and not is_whole else epoch
        first = self._seeds[epoch] if seed is None else derive_seed(seed, f"workers {started_in}")
        seeded = (
            (indices, None if is_whole else derive_seed(seed or 0, epoch, name))
            for indices, name in requests
        )
        with opened(self._fetchers.load(own, epoch, first, seeded, seed is not None)) as batches:
            for batch in batches:
                yield batch
                if self._told != epoch:  # Another iterator has told the dataset otherwise.
                    self._tell(epoch)


class IndexedLoader(_Loader):
    """A DataLoader whose batches the server can ask for in any order."""

    saved_name = "IndexedLoader"

    def __init__(self, loader: DataLoader) -> None:
        super().__init__(loader)
        batches: Any = loader.batch_sampler
        self.batch_size, self.drop_last = batches.batch_size, batches.drop_last
        self.size = len(batches.sampler)
        self.shuffle = type(batches.sampler) is RandomSampler

    def setup(self, device: torch.device, seed: int) -> None:
        super().setup(device, seed)
        self._unused = _copied(self._own)
        self._rewind()

    def epoch_order(self, epoch: int) -> np.ndarray:
        """The order that the DataLoader would have in `epoch`."""
        if epoch < self._drawn - 1:
            self._rewind()
        while self._drawn <= epoch:
            self._draw_seed(self._drawn)
            sampler = self._own.batch_sampler.sampler if self.shuffle else ()
            self._order = np.fromiter(sampler, np.min_scalar_type(len(sampler)))
        return self._order

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        if epoch not in self._seeds:  # A mix asks for later epochs' orders first.
            self.epoch_order(epoch)
        self._tell(epoch)
        if (size := len(self._own.batch_sampler.sampler)) != self.size:
            raise UsageError(
                f"The dataset had {self.size} samples, and has {size} in epoch {epoch}. Keep its "
                "length, or give the DataLoader a sampler class of your own, which is asked "
                "afresh for each epoch."
            )
        yield from self._load(epoch, ((indices, str(indices)) for indices in requests))


class OrderedLoader(_Loader):
    """A DataLoader with a sampler of its own, or an iterable dataset."""

    saved_name = "OrderedLoader"

    def __init__(self, loader: DataLoader) -> None:
        super().__init__(loader)
        batches: Any = loader.batch_sampler
        if type(batches) is BatchSampler:
            self.batch_size = batches.batch_size
            is_iterable = isinstance(loader.dataset, IterableDataset)
            with contextlib.suppress(TypeError):
                size = len(loader.dataset if is_iterable else batches.sampler)  # type: ignore[arg-type]
                self.size = size - size % self.batch_size if batches.drop_last else size

    def setup(self, device: torch.device, seed: int) -> None:
        super().setup(device, seed)
        self._kept: dict[int, SampledIndices] = {}
        self._in_use: set[int] = set()
        with contextlib.suppress(Exception):  # Its sampler is then run afresh for each pass.
            if not isinstance(self.given.dataset, IterableDataset) and len(self.given):
                self._unused = _copied(self._own)
        if self._unused is not None and self.batch_seed is not None:
            probes = (sampled(_copied(self._unused)._index_sampler, 0) for _ in range(2))
            if len({ascii(list(itertools.islice(lists, _PROBED))) for lists in probes}) > 1:
                raise UsageError(
                    "The DataLoader's sampler draws random numbers that the stream's seed cannot "
                    "fix, so trainers would get different orders. Give the sampler a seeded "
                    "generator of its own, or leave seed out."
                )

    @property
    def can_repeat(self) -> bool:
        """Whether an epoch is a bounded number of index lists, which can be had again."""
        return bool(self._unused is not None and self.given._auto_collation and self.given.in_order)

    def keep_epochs(self, epochs: set[int]) -> None:
        """If it `can_repeat`: keep these epochs' lists, in case its sampler does not."""
        self._in_use = epochs

    def order_checksum(self, epoch: int, count: int) -> int:
        """Of a kept epoch's first index lists."""
        return self._kept[epoch].checksum(count)

    def batches(self, epoch: int, first: int = 0) -> Iterator[Any]:
        if epoch not in self._kept or epoch not in self._seeds:
            self._begin(epoch)
        else:
            self._tell(epoch)
        lists = self._kept[epoch].read(first) if self._kept else self._sample(epoch)
        yield from self._load(epoch, zip(lists, itertools.count(first)))

    def _begin(self, epoch: int) -> None:
        """Run the sampler through the epochs before, since each may advance its generator."""
        for indices in self._kept.values():
            indices.wind_to(2 * len(self.given))  # The sampler is about to start again.
        self._kept = {e: kept for e, kept in self._kept.items() if e in self._in_use}
        is_told = any(map(has_set_epoch, wrapped_parts(self._own._index_sampler, set())))
        if self._unused is not None and not is_told:
            if epoch < self._drawn:
                self._rewind()
            for passed in range(self._drawn, epoch):
                self._draw_seed(passed)
                deque(itertools.islice(self._sample(passed), 2 * len(self.given)), maxlen=0)
        self._tell(epoch)
        self._draw_seed(epoch)
        if self._unused is not None:
            self._kept[epoch] = SampledIndices(self._sample(epoch))

    def _sample(self, epoch: int) -> Iterator[Any]:
        if self.batch_seed is None:
            yield from self._own._index_sampler
        else:
            seed = derive_seed(self.batch_seed, "sampler", epoch)
            yield from sampled(self._own._index_sampler, seed)


class PipeLoader(OrderedLoader):
    """A DataLoader of an `IterDataPipe`, which only torch's own workers shard and shuffle."""

    def batches(self, epoch: int, first: int = 0) -> Iterator[Any]:
        self._tell(epoch)
        generator = copy.deepcopy(self._own.generator)
        draws = 3 if self.given.num_workers else 2  # What torch draws in each epoch.
        torch.empty(epoch * draws, dtype=torch.int64).random_(generator=generator)
        return iter(_with(self._own, generator=generator, persistent_workers=False))
