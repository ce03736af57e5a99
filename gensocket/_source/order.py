"""Which samples a source makes, and in what order."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gensocket._base.errors import UsageError
from gensocket._base.seeds import derive_seed
from gensocket._source.iterators import opened
from gensocket.producer import Producer

Lineage = tuple[tuple[int, tuple[int, ...]], ...]
"""The cuts behind an epoch's order, as runs of (first epoch, cuts in batches).

It reaches back to the last epoch without cuts, so with the seed it fixes the order.
"""


class Order:
    """The index lists of each epoch.

    An epoch with cuts takes its ordinary shuffle and sorts it, stably, by the segment that each
    sample was in during the epoch before. Whoever read from a cut to the end of that epoch then
    finds exactly the samples that it lacks before the same cut of this one.
    """

    def __init__(
        self, producer: Producer, seed: int, shuffle: Callable[[int], np.ndarray] | None = None
    ) -> None:
        self._producer = producer
        self._seed = seed
        self._shuffle = shuffle or self._own_shuffle
        self._latest: tuple[int, np.ndarray] | None = None

    def requests(self, epoch: int, first: int = 0, lineage: Lineage = ()) -> Iterator[list[int]]:
        """The epoch's index lists, from batch number `first` on."""
        step, samples = self._producer.batch_size, epoch_size(self._producer)
        numbers = itertools.count(first) if samples is None else range(first, -(-samples // step))
        order = None
        if samples is not None and self._producer.shuffle:
            order = self._order(epoch, lineage)
            self._latest = epoch, order
        return (self.batch(number, order) for number in numbers)

    def uncut(self, epoch: int) -> np.ndarray | None:
        """The epoch's own shuffle, if it has one."""
        is_shuffled = self._producer.shuffle and self._producer.size is not None
        return self._shuffle(epoch) if is_shuffled else None

    def batch(self, number: int, order: np.ndarray | None) -> list[int]:
        """One of the index lists of an epoch with that order."""
        step, samples = self._producer.batch_size, epoch_size(self._producer)
        start, stop = number * step, (number + 1) * step
        stop = stop if samples is None else min(stop, samples)
        return list(range(start, stop)) if order is None else order[start:stop].tolist()

    def forget(self) -> None:
        """The next epoch asked for does not follow on from the last one."""
        self._latest = None

    def _order(self, epoch: int, lineage: Lineage) -> np.ndarray:
        if not lineage:
            return self._shuffle(epoch)
        if self._latest is not None and self._latest[0] == epoch - 1:
            return self._cut(epoch, self._latest[1], lineage[-1][1])
        # Segments keep their samples while the cuts stay, so each run's last epoch is enough.
        order = self._shuffle(lineage[0][0] - 1)
        lasts = [first - 1 for first, _ in lineage[1:]] + [epoch]
        for last, (_, cuts) in zip(lasts, lineage, strict=True):
            order = self._cut(last, order, cuts)
        return order

    def _cut(self, epoch: int, before: np.ndarray, cuts: tuple[int, ...]) -> np.ndarray:
        segment = np.empty(len(before), np.uint16)
        edges = [cut * self._producer.batch_size for cut in cuts]
        for number, samples in enumerate(np.split(before, edges)):
            segment[samples] = number
        shuffled = self._shuffle(epoch)
        return shuffled[np.argsort(segment[shuffled], kind="stable")]

    def _own_shuffle(self, epoch: int) -> np.ndarray:
        size = self._producer.size or 0
        if (own := type(self._producer).epoch_order(self._producer, epoch)) is not None:
            if not np.array_equal(np.sort(own), np.arange(size)):
                raise UsageError(f"epoch_order must hold each index below {size} exactly once.")
            return np.asarray(own)
        # RandomState's stream is frozen across NumPy releases, which saved states rely on.
        bits = np.random.MT19937(derive_seed(self._seed, "order", epoch))
        order = np.arange(size, dtype=np.min_scalar_type(size))
        np.random.RandomState(bits).shuffle(order)
        return order


def epoch_size(producer: Producer) -> int | None:
    """The samples that a server gives in an epoch: `size`, less what `drop_last` leaves out."""
    if producer.size is not None and producer.drop_last and producer.indexed:
        return producer.size - producer.size % producer.batch_size
    return producer.size


def epoch_requests(producer: Producer, seed: int, epoch: int) -> Iterator[list[int]]:
    """The index lists that a server asks of an indexed producer, once that is set up."""
    return Order(producer, seed).requests(epoch)


def epoch_batches(producer: Producer, seed: int, epoch: int) -> Iterator[Any]:
    """One epoch of a producer that has been set up, in the order that a server gives it."""
    if producer.indexed:
        made: Iterable[Any] = producer.make_many(epoch_requests(producer, seed, epoch), epoch)
    else:
        made = producer.batches(epoch)
    with opened(made, producer) as batches:
        yield from batches
