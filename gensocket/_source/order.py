"""Which samples a source makes, and in what order."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gensocket._base.errors import UsageError
from gensocket._base.seeds import derive_seed
from gensocket._source.iterators import opened
from gensocket.producer import Producer

Cuts = tuple[tuple[int, tuple[int, ...]], ...]
"""In states before version 3: where trainers joined, as runs of (first epoch, batch numbers)."""


class Order:
    """The index lists of each epoch."""

    def __init__(self, producer: Producer, seed: int) -> None:
        self._producer = producer
        self._seed = seed
        self._latest: tuple[int, np.ndarray] | None = None

    def requests(self, epoch: int, first: int = 0) -> Iterator[list[int]]:
        """The epoch's index lists, from batch number `first` on."""
        step, size = self._producer.batch_size, epoch_size(self._producer)
        if size is None:
            return (list(range(at, at + step)) for at in itertools.count(first * step, step))
        spans = (range(at, min(at + step, size)) for at in range(first * step, size, step))
        if not self._producer.shuffle:
            return map(list, spans)
        order = self.shuffle(epoch)
        return (order[span.start : span.stop].tolist() for span in spans)

    def shuffle(self, epoch: int) -> np.ndarray:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = None  # So that two are not kept at once.
            self._latest = epoch, self._own_shuffle(epoch)
        return self._latest[1]

    def with_cuts(self, batch: tuple[int, int], until: tuple[int, int], cuts: Cuts) -> np.ndarray:
        """The samples from `batch` to `until`, in the orders that those cuts made."""
        step, size, epoch = self._producer.batch_size, epoch_size(self._producer), batch[0]
        order = self.shuffle(cuts[0][0] - 1 if cuts else epoch)
        # Segments keep their samples while the cuts stay, so each run's last epoch is enough.
        lasts = [first - 1 for first, _ in cuts[1:]] + [epoch]
        for last, (_, numbers) in zip(lasts, cuts, strict=False):
            order = self._cut(last, order, numbers)
        following = self._cut(epoch + 1, order, until[1:])[:size]
        both = np.concatenate([order[:size], following])
        return both[batch[1] * step : (until[0] - epoch) * len(following) + until[1] * step]

    def _cut(self, epoch: int, before: np.ndarray, cuts: tuple[int, ...]) -> np.ndarray:
        """The epoch's shuffle, sorted by the segment that each sample was in the epoch before."""
        segment = np.empty(len(before), np.uint16)
        edges = [cut * self._producer.batch_size for cut in cuts]
        for number, samples in enumerate(np.split(before, edges)):
            segment[samples] = number
        shuffled = self.shuffle(epoch)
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
