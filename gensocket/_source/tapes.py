"""A batch sampler's index lists, kept so that an epoch can be loaded again in the same order."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any


class Tape:
    """One epoch's lists. It reads the sampler no sooner than a DataLoader would."""

    def __init__(self) -> None:
        self.lists: list[Any] = []
        self.rest: Iterator[Any] = iter(())
        self._digests = [0]

    def read(self, first: int) -> Iterator[Any]:
        for number in itertools.count(first):
            self.wind_to(number + 1)
            if number >= len(self.lists):
                return
            yield self.lists[number]

    def digest(self, number: int) -> int:
        """Of the lists up to that one, which has been read."""
        for one in self.lists[len(self._digests) - 1 : number + 1]:
            indices = one.tolist() if hasattr(one, "tolist") else one
            self._digests.append(zlib.crc32(ascii(indices).encode(), self._digests[-1]))
        return self._digests[number + 1]

    def wind_to(self, count: int) -> None:
        more = itertools.islice(self.rest, max(0, count - len(self.lists)))
        self.lists += (one.copy() if isinstance(one, list) else one for one in more)


class Taped:
    """Stands for a batch sampler. It plays `tape` from `first`, and fills it if it `is_new`."""

    def __init__(self, batch_sampler: Iterable[Any]) -> None:
        self.batch_sampler = batch_sampler
        self.tape, self.first, self.is_new = Tape(), 0, True

    def __iter__(self) -> Iterator[Any]:
        if self.is_new:
            self.tape.rest = iter(self.batch_sampler)
        return self.tape.read(self.first)
