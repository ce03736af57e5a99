"""A batch sampler's index lists: kept, so that an epoch can be loaded again, and seeded."""

import copy
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from gensocket._base.seeds import derive_seed
from gensocket._source import draws
from gensocket._source.generators import OwnGenerators
from gensocket._source.workers import on_main_thread

_AT_ONCE = 64


class SampledIndices:
    """One epoch's lists. It reads the sampler no sooner than a DataLoader would."""

    def __init__(self, sampler: Iterator[Any]) -> None:
        self._lists: list[Any] = []
        self._rest = sampler
        self._checksums = [0]

    def read(self, first: int) -> Iterator[Any]:
        for number in itertools.count(first):
            self.wind_to(number + 1)
            if number >= len(self._lists):
                return
            yield self._lists[number]

    def checksum(self, count: int) -> int:
        """Of that many lists, which have been read, or -1 if there are fewer."""
        for one in self._lists[len(self._checksums) - 1 : count]:
            indices = one.tolist() if hasattr(one, "tolist") else one
            self._checksums.append(zlib.crc32(ascii(indices).encode(), self._checksums[-1]))
        return self._checksums[count] if count < len(self._checksums) else -1

    def wind_to(self, count: int) -> None:
        more = itertools.islice(self._rest, max(0, count - len(self._lists)))
        self._lists += (one.copy() if isinstance(one, list) else one for one in more)


def sampled(sampler: Iterable[Any], seed: int) -> Iterator[Any]:
    """An epoch's lists, with what the sampler draws from global generators following from `seed`.

    Off the main thread a trainer may be using Python's and NumPy's, so they are left alone.
    """
    lists = itertools.chain(sampler)  # Its `__iter__` may draw too, so it is called late.
    for first in itertools.count(0, _AT_ONCE):
        ours = draws.GLOBAL if on_main_thread() else ()
        with draws.restored(ours), OwnGenerators(derive_seed(seed, first)):
            for number, generator in enumerate(ours):
                draws.reseed(generator, derive_seed(seed, first, number))
            read = [copy.copy(indices) for indices in itertools.islice(lists, _AT_ONCE)]
        yield from read
        if len(read) < _AT_ONCE:
            return
