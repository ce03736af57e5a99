"""A batch sampler's index lists: kept, so that an epoch can be loaded again, and seeded."""

import copy
import itertools
import threading
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from gensocket._base.seeds import derive_seed
from gensocket._source import draws
from gensocket._source.epochs import wrapped_parts
from gensocket._source.generators import OwnGenerators


class SampledIndices:
    """One epoch's lists. It reads the sampler no sooner than a DataLoader would."""

    def __init__(self) -> None:
        self.lists: list[Any] = []
        self.rest: Iterator[Any] = iter(())
        self._checksums = [0]

    def read(self, first: int) -> Iterator[Any]:
        for number in itertools.count(first):
            self.wind_to(number + 1)
            if number >= len(self.lists):
                return
            yield self.lists[number]

    def checksum(self, count: int) -> int:
        """Of that many lists, which have been read, or -1 if there are fewer."""
        for one in self.lists[len(self._checksums) - 1 : count]:
            indices = one.tolist() if hasattr(one, "tolist") else one
            self._checksums.append(zlib.crc32(ascii(indices).encode(), self._checksums[-1]))
        return self._checksums[count] if count < len(self._checksums) else -1

    def wind_to(self, count: int) -> None:
        more = itertools.islice(self.rest, max(0, count - len(self.lists)))
        self.lists += (one.copy() if isinstance(one, list) else one for one in more)


class Feed:
    """Stands for a batch sampler, and yields whatever the server last asked for."""

    def __init__(self, batch_sampler: Iterable[Any] = ()) -> None:
        self.batch_sampler = batch_sampler
        """Here, so that `set_epoch` reaches it."""
        self.requests: Any = tuple

    def __iter__(self) -> Iterator[Any]:
        return iter(self.requests())


class Seeded:
    """Arrives in a worker as its indices, and seeds the worker's generators as it does.

    Torch seeds a worker once, so a batch's random numbers would depend on where its iterator began.
    It has no hook for a batch, but a worker unpickles each request just before it loads it.
    """

    def __init__(self, indices: Any, seed: int) -> None:
        self._arguments = indices, seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


def _seed_worker(indices: Any, seed: int) -> Any:
    _reseed(getattr(get_worker_info(), "dataset", None), seed)
    return indices


def seeded_here(batches: Iterator[Any], dataset: Any, seeds: Iterable[int]) -> Iterator[Any]:
    """The batches of a loader with no workers, drawn as a worker would. For the main thread."""
    for seed in seeds:
        with draws.restored(draws.GLOBAL):
            _reseed(dataset, seed)
            made = list(itertools.islice(batches, 1))
        if not made:
            return
        yield made.pop()


def sampled(batch_sampler: Iterable[Any], seed: int, most: int) -> list[Any]:
    """An epoch's lists, with what the sampler draws from global generators following from `seed`.

    Off the main thread a trainer may be using Python's and NumPy's, so they are left alone.
    """
    ours = draws.GLOBAL if threading.current_thread() is threading.main_thread() else ()
    with draws.restored(ours), OwnGenerators(seed):
        for number, generator in enumerate(ours):
            draws.reseed(generator, derive_seed(seed, number))
        return [copy.copy(indices) for indices in itertools.islice(batch_sampler, most)]


def _reseed(dataset: Any, seed: int) -> None:
    """The global generators, and those that the dataset and its transforms hold."""
    held = (getattr(part, "__dict__", {}).values() for part in wrapped_parts(dataset, set()))
    own = (one for one in itertools.chain(*held) if isinstance(one, draws.GENERATORS))
    for number, generator in enumerate((*draws.GLOBAL, *own)):
        draws.reseed(generator, derive_seed(seed, number))
