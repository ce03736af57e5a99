"""The epochs and the order of a loader that was given a seed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from gensocket._base.seeds import derive_seed
from gensocket._source.epochs import has_set_epoch, wrapped_parts


class Request(NamedTuple):
    """What a seeded loader asks of a worker."""

    epoch: tuple[int, ...]
    index: Any
    repeats: list[int]
    """How often the pass has asked for each sample before. A repeat is augmented afresh."""


@dataclass
class History:
    """What a process knows of one dataset object, whichever loader reads it."""

    since: int
    """When it was first shared, in monotonic nanoseconds."""
    passes: int = 0


@dataclass
class Epochs:
    seed: int
    history: History
    next: int
    _told: tuple[int, int] = (-1, 0)

    def set_epoch(self, epoch: int) -> None:
        """The epoch of the next pass. Later passes count up from there."""
        self.next = int(epoch)

    def advance(self) -> int:
        self.next = self.history.passes = self.next + 1
        return self.next - 1

    def begin(self, *owners: Any) -> tuple[int, int, int]:
        """The seed, the epoch, and the passes that the script has made in that epoch before."""
        for part in (part for owner in owners for part in wrapped_parts(owner, set())):
            if isinstance(part, Shuffle):
                return self.seed, self.next, 0
            epoch: Any = getattr(part, "epoch", None) if has_set_epoch(part) else None
            if hasattr(epoch, "__index__"):
                self._told = int(epoch), self._told[1] + 1 if self._told[0] == epoch else 0
                return self.seed, *self._told
        return self.seed, self.advance(), 0


class Shuffle(RandomSampler):
    """Stands in for `shuffle=True`. Frameworks that resume a run call its `set_epoch`."""

    def __init__(self, data_source: Any, epochs: Epochs) -> None:
        super().__init__(data_source)
        self.epochs = epochs

    def set_epoch(self, epoch: int) -> None:
        self.epochs.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        generator = np.random.default_rng(derive_seed(self.epochs.seed, self.epochs.advance()))
        yield from generator.permutation(len(self.data_source)).tolist()


def is_plain_shuffle(sampler: Any) -> bool:
    if type(sampler) not in (RandomSampler, Shuffle):
        return False
    return not sampler.replacement and sampler.num_samples == len(sampler.data_source)


@dataclass
class Requests:
    """A loader's sampler or batch sampler, with what the random numbers follow from."""

    sampler: Any
    dataset: Any
    epochs: Epochs
    is_batched: bool
    rank: int | None
    """`None` for an iterable dataset, whose ranks may count on drawing alike."""

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Request]:
        inner = self.sampler.sampler if type(self.sampler) is BatchSampler else self.sampler
        may_repeat = type(inner) not in (Shuffle, SequentialSampler, DistributedSampler)
        may_repeat &= self.rank is not None
        epoch = (*self.epochs.begin(self.sampler, self.dataset), (self.rank or 0) * may_repeat)
        asked: Counter[str] = Counter()
        for index in self.sampler:
            indices = list(index) if self.is_batched else [index]
            repeats = [0] * len(indices)
            for place, key in enumerate(map(repr, indices)) if may_repeat else ():
                repeats[place] = asked[key]
                asked[key] += 1
            yield Request(epoch, indices if self.is_batched else index, repeats)
