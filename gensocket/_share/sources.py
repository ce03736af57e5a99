"""A run's loader as the producer that a host serves."""

import copy
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from gensocket._base.errors import UsageError
from gensocket._base.seeds import derive_seed
from gensocket._share import facts, parcels
from gensocket._share.parts import Part
from gensocket._share.seeds import Seeds
from gensocket._source.adapters import Batches, IndexedLoader, OrderedLoader
from gensocket._source.epochs import set_epoch
from gensocket.producers._dataset.seeding import globals_restored, seed_globals

END = "gensocket.end"
_EPOCHS_KEPT = 3


def changed(loader: DataLoader, **changes: Any) -> DataLoader:
    """A plain DataLoader like `loader`, with other attributes."""
    plain = object.__new__(DataLoader)
    # Those left out lead back to the stand-in, which would then never be collected.
    kept = {k: v for k, v in vars(loader).items() if k != "close" and not k.startswith("__pl_")}
    vars(plain).update(kept, _iterator=None, **changes)
    return plain


class _Numbered(IndexedLoader):
    """A DataLoader whose sampler counts to `size`. A subclass says what the numbers stand for."""

    def __init__(
        self, loader: DataLoader, size: int, rows: int, seeds: Seeds, shuffle: bool, drop_last: bool
    ) -> None:
        generator, numbers = torch.Generator().manual_seed(seeds.order), range(size)
        is_one = seeds.workers == seeds.order  # As in DataLoader(shuffle=True, generator=...).
        seeder = generator if is_one else torch.Generator().manual_seed(seeds.workers)
        sampler = RandomSampler(numbers, generator=generator) if shuffle else None
        order = sampler or SequentialSampler(numbers)
        batches = BatchSampler(order, rows, drop_last)
        own = {"sampler": order, "batch_sampler": batches, "generator": seeder}
        super().__init__(changed(loader, **own, in_order=True))
        self._seeds, self._has_parcels = seeds, False

    def info(self) -> dict[str, Any]:
        return super().info() | {"pickled": self._has_parcels}

    def _seeding(self, requests: Iterable[list[int]], *key: int) -> Iterator[list[int]]:
        """With no workers, a batch's draws must not depend on when this fork was made."""
        for request in requests:
            if not self.given.num_workers:
                seed_globals(self._seeds.others, *key, request[0])
            yield request

    def _load(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        for batch in super().make_many(requests, epoch):
            parcel = parcels.wrap(batch)
            self._has_parcels |= parcel is not batch
            yield parcel


class PartLoader(_Numbered):
    """One rank's part of a map-style dataset, or all of it."""

    def __init__(
        self,
        loader: DataLoader,
        part: Part,
        rows: int,
        drop_last: bool,
        seeds: Seeds,
        is_forked: bool,
    ) -> None:
        self._part, self._indices, self._is_forked = part, part.indices(), is_forked
        size = len(self._indices) if part.by_batch else part.count
        if part.world_size > 1:
            seeds = Seeds(*(derive_seed(seed, part.rank) for seed in seeds))
        super().__init__(loader, size, rows, seeds, part.shuffle, drop_last)

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        requests = self._seeding(requests, epoch) if self._is_forked else requests
        return self._load((self._samples(request, epoch) for request in requests), epoch)

    def _samples(self, request: list[int], epoch: int) -> list[int]:
        part, indices = self._part, self._indices
        samples = indices.take(request, mode="clip").tolist()
        if part.by_batch:
            # The short batch comes last in a pass, where gather_for_metrics takes the padding off.
            if part.count > len(indices) and len(request) < part.stride:
                samples += self._padding(part.stride - len(request), epoch)
        elif len(indices) != part.count and part.count - 1 in request:
            is_padding = len(indices) < part.count
            spare = self._padding(1, epoch)[0] if is_padding else int(indices[-1 - epoch % 2])
            samples[request.index(part.count - 1)] = spare
        return samples

    def _padding(self, count: int, epoch: int) -> list[int]:
        drawn = random.Random(derive_seed(self._seeds.order, epoch))
        return drawn.sample(range(self._part.total), count)


class SamplerLoader(_Numbered):
    """A DataLoader with a sampler of its own, indexed by batch, so that it can resume anywhere.

    Such a sampler's `len` is often an estimate, so there is room for more, and `END` marks the end.
    """

    def __init__(self, loader: DataLoader, batches: Any, seeds: Seeds, rank: int) -> None:
        super().__init__(loader, len(batches) * 5 // 4 + 8, 1, seeds, False, False)
        self._unused, self._rank = batches, rank
        self._batches: Any = None
        self._lists: dict[int, list[Any]] = {}
        self._next, self._has_state = 0, False

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        lists = self._epoch_lists(epoch)
        requests = self._seeding(requests, self._rank, epoch)
        for is_inside, run in itertools.groupby(requests, lambda one: one[0] < len(lists)):
            if is_inside:
                yield from self._load((lists[number] for [number] in run), epoch)
            else:
                yield from ({END: True} for _ in run)

    def _epoch_lists(self, epoch: int) -> list[Any]:
        """A sampler that changes as it is iterated is taken through every epoch before."""
        if self._batches is None or (self._has_state and epoch not in self._lists):
            if self._batches is None or epoch < self._next:
                dataset = self.given.dataset
                self._batches, self._next = copy.deepcopy(self._unused, {id(dataset): dataset}), 0
            while self._next <= epoch and (self._has_state or not self._next):
                before = self._state()
                self._list(self._next)
                self._has_state |= self._state() != before
                self._next += 1
        if epoch not in self._lists:
            self._list(epoch)
        return self._lists[epoch]

    def _state(self) -> str:
        return facts.look(self._batches, "", draws=True, without=self.given.dataset).digest

    def _list(self, epoch: int) -> None:
        room = (self.size or 0) - 1
        with globals_restored():
            seed_globals(self._seeds.others, "order", epoch)
            set_epoch(changed(self.given, batch_sampler=self._batches), epoch)
            # A sampler may reuse its list.
            lists = [copy.copy(one) for one in itertools.islice(self._batches, room + 1)]
        if len(lists) > room:
            raise UsageError(
                f"The sampler gave over {room} batches in epoch {epoch}, far more than its len(). "
                "Correct its __len__, or remove it."
            )
        self._lists = dict(list(self._lists.items())[1 - _EPOCHS_KEPT :]) | {epoch: lists}


class IterableLoader(OrderedLoader):
    """A DataLoader that cannot seek. An epoch depends on the seed alone, so it can be replayed."""

    can_repeat = False

    def __init__(self, loader: DataLoader, is_forked: bool, workers_seed: int) -> None:
        super().__init__(loader)
        self._is_forked, self._workers_seed = is_forked, workers_seed

    def batches(self, epoch: int, first: int = 0) -> Iterator[Any]:
        seed = derive_seed(self._workers_seed, "workers", epoch)
        self._seeder = torch.Generator().manual_seed(seed)
        batches = super().batches(epoch, first)
        if self._is_forked:
            batches = _seeded(batches, self._seed, epoch)
        yield from map(parcels.wrap, batches)


class AnyIterable(Batches):
    def __init__(self, batches: Iterable[Any], is_forked: bool) -> None:
        super().__init__(batches)
        self._is_forked = is_forked

    def setup(self, device: torch.device, seed: int) -> None:
        self._seed = seed

    def batches(self, epoch: int) -> Iterator[Any]:
        batches = super().batches(epoch)
        if self._is_forked:
            batches = _seeded(batches, self._seed, epoch)
        yield from map(parcels.wrap, batches)


def _seeded(batches: Iterable[Any], seed: int, epoch: int) -> Iterator[Any]:
    """Iterators run side by side, so each has the global generators to itself in its turn."""
    seed_globals(seed, "epoch", epoch)
    for batch in batches:
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        yield batch
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
