"""Reading a producer without end, epoch after epoch, any number of samples at a time."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gensocket import kit
from gensocket.kit import Samples, UsageError, epoch_requests, epoch_size, opened
from gensocket.producer import Producer
from gensocket.producers._stages.common import epoch_samples, probing

Part = tuple[list[int], Samples]
"""Some samples, and the place of each in the request that they answer."""

_PROBES = 100


class Feed:
    """A producer's epochs laid end to end, with the samples numbered from 0."""

    def __init__(self, name: str, source: Producer, seed: int) -> None:
        self._name, self._source, self._seed = name, source, seed
        self._orders: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        """By epoch, for as long as a reader is in it, so readers far apart do not reshuffle."""
        self._newest: np.ndarray | None = None
        """Kept for a reader that is yet to come."""
        self._splitter = kit.splitter_for(source)
        self._unread: tuple[Samples, Iterator[Samples]] | None = None

    def example(self) -> Samples:
        """A sample that shows the producer's fields."""
        if not self._source.indexed:
            # Kept for `read`, because a one-shot iterator cannot start again.
            batches = self._batches()
            self._unread = next(batches), batches
            return self._unread[0].take([0])
        for number in range(_PROBES if epoch_size(self._source) != 0 else 0):
            before = probing.set(True)
            try:
                [[(_, samples)]] = self.read([[number]])
            finally:
                probing.reset(before)
            if samples.count:
                return samples.take([0])
        raise UsageError(f"The source {self._name!r} gives no samples. Check its data.")

    def read(self, requests: Iterable[list[int]]) -> Iterator[list[Part]]:
        """The samples with these numbers. A sequential producer just gives its next ones."""
        return self._seek(requests) if self._source.indexed else self._follow(requests)

    def close(self) -> None:
        if self._unread is not None:
            with opened(self._unread[1]):
                self._unread = None

    def _seek(self, requests: Iterable[list[int]]) -> Iterator[list[Part]]:
        plans, ahead = kit.tee(self._plans(requests))
        with opened(self._make(itertools.chain.from_iterable(ahead)), self._source) as batches:
            for plan in plans:
                parts: list[Part] = []
                start = 0
                for _, indices in plan:
                    _keep_last(parts)
                    kit.check_nesting(batch := next(batches))
                    samples = self._splitter.split(batch, len(indices))
                    if samples.count > len(indices):
                        raise UsageError(
                            f"The source {self._name!r} gave {samples.count} rows for "
                            f"{len(indices)} samples. A mix needs one row per sample: stack "
                            "several views along a later dimension."
                        )
                    places = samples.places(indices) or range(samples.count)
                    parts.append(([start + place for place in places], samples))
                    start += len(indices)
                yield parts

    def _make(self, pieces: Iterator[tuple[int, list[int]]]) -> Iterator[Any]:
        # One call for each epoch, so that the producer reads ahead as it would for a server.
        for epoch, group in itertools.groupby(pieces, key=lambda piece: piece[0]):
            yield from self._source.make_many((indices for _, indices in group), epoch)

    def _plans(self, requests: Iterable[list[int]]) -> Iterator[list[tuple[int, list[int]]]]:
        """For each request, the producer's own (epoch, indices) requests that cover it."""
        size, step = epoch_size(self._source), self._source.batch_size
        for numbers in requests:
            plan = []
            for epoch, run in itertools.groupby(numbers, key=lambda n: n // size if size else 0):
                indices = [number % size if size else number for number in run]
                if size and self._source.shuffle:
                    order = self._epoch_order(epoch)  # This name keeps it in `_orders`.
                    indices = order[indices].tolist()
                plan += [(epoch, indices[at : at + step]) for at in range(0, len(indices), step)]
            yield plan

    def _epoch_order(self, epoch: int) -> np.ndarray:
        if (order := self._orders.get(epoch)) is None:
            drawn = itertools.chain.from_iterable(epoch_requests(self._source, self._seed, epoch))
            order = self._newest = self._orders[epoch] = np.fromiter(drawn, np.int64)
        return order

    def _follow(self, requests: Iterable[list[int]]) -> Iterator[list[Part]]:
        rest, source = self._unread or (None, self._batches())
        self._unread = None
        with opened(source) as batches:
            for numbers in requests:
                parts: list[Part] = []
                start = 0
                while start < len(numbers):
                    if rest is None or not rest.count:
                        _keep_last(parts)
                        rest = next(batches)
                    count = min(rest.count, len(numbers) - start)
                    parts.append((list(range(start, start + count)), rest.take(slice(count))))
                    rest = rest.take(slice(count, None))
                    start += count
                yield parts

    def _batches(self) -> Iterator[Samples]:
        for epoch in itertools.count():
            empty = True
            with opened(epoch_samples(self._source, self._seed, epoch)) as batches:
                for samples in (one for one in batches if one.count):
                    empty = False
                    yield samples
            if empty:
                raise UsageError(
                    f"The source {self._name!r} has no samples in its epoch {epoch}. A mix starts "
                    "each source again when it ends, so it must work more than once. "
                    "An iterator does not."
                )


def _keep_last(parts: list[Part]) -> None:
    """Copy the newest part, because the producer may make its next batch in the same memory."""
    if parts:
        places, samples = parts[-1]
        parts[-1] = places, Samples.join([samples])
