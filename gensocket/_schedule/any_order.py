"""Passes in any order over a shuffled source: drawing batches that several groups all lack.

A batch comes from the samples that all its takers lack, and first from those that the fewest others
do: a sample that someone else lacks is worth saving for a batch that they take too. Every sample is
treated alike, so each group's order is still a uniform shuffle.

All batches are made in one epoch, until some group has had every sample in it. So a group gets no
sample twice with the same random numbers, and alone it has the source's own epochs and orders.
"""

from collections.abc import Sequence

import numpy as np

from gensocket._schedule.position import Had, SourceSpec
from gensocket._schedule.slots import Batch

_IN_PASS, _IN_EPOCH = 1, 2
_LOOKED_AT = 64
"""Batches' worth of samples that a draw chooses among, which bounds its cost."""
_LEAST_LOOKED_AT = 4096


class Lacking:
    """What one group's pass still lacks, in a byte for each sample."""

    def __init__(self, spec: SourceSpec, epoch: int, had: Had | None) -> None:
        self.epoch = epoch
        """The source's epoch that its latest samples were made in."""
        self._spec = spec
        self._had = np.zeros(spec.samples, np.uint8)
        self._next = np.array(had.next if had else (), np.int64)
        if had is not None:
            self._had[had.flags(spec.samples)] = _IN_PASS | _IN_EPOCH
        self._left = spec.size - (int(np.count_nonzero(self._had)) if had else 0)
        self._passed = 0
        """It has no use for this many samples at the front of the epoch's order."""

    @property
    def count(self) -> int:
        """Samples in its next batch."""
        return min(self._spec.batch_size, len(self._next) or self._left)

    def enter(self, epoch: int) -> None:
        if epoch > self.epoch:
            self.epoch, self._passed = epoch, 0
            self._had &= _IN_PASS

    def fits(self, batch: Batch) -> bool:
        samples, epoch = batch.samples, batch.id[0]
        if samples is None or len(samples) != self.count or epoch < self.epoch or len(self._next):
            return False
        bars = _IN_PASS if epoch > self.epoch else _IN_PASS | _IN_EPOCH
        return not (self._had[samples[0]] & bars or (self._had[samples] & bars).any())

    def take(self, batch: Batch) -> bool:
        """Count a batch that fits or was drawn for it. Says whether that ends the pass."""
        self.enter(batch.id[0])
        self._had[batch.samples] = _IN_PASS | _IN_EPOCH
        self._next = self._next[len(batch.samples) :]
        self._left -= len(batch.samples)
        if self._left:
            return False
        self._had &= _IN_EPOCH
        self._left, self._passed = self._spec.size, 0
        return True

    def draw(
        self,
        order: np.ndarray,
        ready: Sequence["Lacking"],
        others: Sequence["Lacking"],
        random: np.random.Generator,
    ) -> np.ndarray | None:
        """Its next batch, which as many as possible of the `ready` among `others` lack too.

        `order` is the epoch's shuffle. `None` says that it has had all that the epoch has for it.
        """
        count = self.count
        if len(self._next):
            return self._next[:count]
        if not others:
            return self._in_order(order)
        pool = self._candidates(order, random)
        if len(pool) < count:
            return None
        for other in ready:
            if other.count == count and len(common := pool[other._had[pool] == 0]) >= count:
                pool = common
        wanted_by = sum((other._had[pool] == 0 for other in others), np.zeros(len(pool), np.uint8))
        return pool[np.argsort(wanted_by, kind="stable")[:count]].astype(np.int64)

    def _in_order(self, order: np.ndarray) -> np.ndarray | None:
        count = width = self.count
        while True:
            window = order[self._passed : self._passed + width].astype(np.int64)
            places = (self._had[window] == 0).nonzero()[0][:count]
            if len(places) == count:
                self._passed += int(places[-1]) + 1
                return window[places]
            if len(window) < width:
                return None
            width *= 4

    def _candidates(self, order: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Samples that it can use, from a stretch of `order` that is long enough to hold many."""
        enough = max(_LOOKED_AT * self.count, _LEAST_LOOKED_AT)
        width = enough
        while True:
            start = random.integers(max(0, len(order) - width) + 1)
            window = order[start : start + width]
            pool = window[self._had[window] == 0]
            if len(pool) >= enough // 4 or width >= len(order):
                return pool[:enough]
            width *= 4
