"""What a run has read under a name. It outlasts a loader, which may be built anew for each epoch.

Alone, a pass is fresh because the last one moved a generator on, and repeats if that is put back.
So a shared pass draws from the same generator, and its state tells which of the two is meant.
"""

import functools
import hashlib
import os
import weakref
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from gensocket._share import parts, seeds
from gensocket._wire.address import stream_dir

Pass = Generator[Any, None, None]
Round = tuple[int, int]
"""Of the order and of the other draws. Each changes when an epoch read again must differ in it."""
_STATES_KEPT = 4096


def is_open(batches: "weakref.ref[Pass] | None") -> bool:
    return getattr(batches and batches(), "gi_frame", None) is not None


@dataclass
class Lane:
    """Passes that follow one another. One that overlaps them is in another lane."""

    number: int
    latest: "weakref.ref[Pass] | None" = None
    round: Round = (0, 0)
    _read: set[int] = field(default_factory=set)
    """The epochs of this round."""
    _next: int = 0
    _began: dict[bytes, tuple[int, Round, bytes | None]] = field(default_factory=dict)
    """By the generator's state: the epoch, the round, and what decided the augmentations."""
    _sampler: tuple[Any, bytes] | None = None

    def begin(self, source: Any, told: int | None, is_new: bool) -> tuple[int, Round, bool]:
        """The epoch and round of a pass, and whether it is to repeat one before it.

        `told` is the epoch that the script has set, and `is_new` marks a loader's first pass.
        """
        epoch, must_differ = self._next if told is None else told, is_new
        state, others = b"", None
        if isinstance(source, DataLoader):
            own, generator = seeds.generators(source)
            batches = parts.without_skips(source.batch_sampler)[0]
            if own is not None and parts.part_of(batches) is None:
                # The stream starts from a copy of this one, so it is not drawn from.
                if self._sampler != (now := (own, _state(own))) and told is None:
                    epoch, must_differ, self._next = 0, True, 0
                self._sampler = now
            else:
                generator = own or generator or torch.default_generator
                state = _draw(generator)
                others = _augmentations(source, generator)
        if (before := self._began.get(state)) and told in (None, before[0]):
            if others is not None and before[2] == others:
                return before[0], before[1], True
            epoch, self.round, self._read = before[0], (before[1][0], self.round[1] + 1), set()
        elif must_differ and epoch in self._read:
            self.round, self._read = (self.round[1] + 1,) * 2, set()
        self._read.add(epoch)
        self._next = max(self._next, epoch + 1)
        if state:
            self._began[state] = epoch, self.round, others
            if len(self._began) > _STATES_KEPT:
                del self._began[next(iter(self._began))]
        return epoch, self.round, False


@dataclass
class History:
    facts: dict[str, str] | None = None
    """Those under which the run was last admitted to the name."""
    said: set[str] = field(default_factory=set)
    served: list[Any] = field(default_factory=list)
    """The source's own generators, when it was last given to a stream."""
    _lanes: list[Lane] = field(default_factory=list)

    def free_lane(self, beside: "weakref.ref[Pass] | None" = None) -> Lane:
        """The first in which no pass is under way, other than `beside`."""
        for lane in self._lanes:
            if lane.latest is beside or not is_open(lane.latest):
                return lane
        self._lanes.append(Lane(len(self._lanes)))
        return self._lanes[-1]


def of(name: str) -> History:
    return _of(os.getpid(), stream_dir(), name)


@functools.cache
def _of(pid: int, folder: Path, name: str) -> History:
    return History()


def _augmentations(loader: DataLoader, order: torch.Generator) -> bytes | None:
    """What decides them besides `order`, or `None` if they are to be taken as new."""
    default = torch.default_generator
    if order is default or (loader.num_workers and order is loader.generator):
        return b""
    if loader.num_workers:
        return _draw(loader.generator or default)
    # Only the dataset would draw from it, if at all, so it is left alone unless just seeded.
    is_fresh = _state(default) == _state(torch.Generator().manual_seed(default.initial_seed()))
    return _draw(default) if is_fresh else None


def _draw(generator: torch.Generator) -> bytes:
    """Returns the state that it had."""
    state = _state(generator)
    torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
    return state


def _state(generator: torch.Generator) -> bytes:
    return hashlib.blake2b(generator.get_state().numpy().tobytes(), digest_size=16).digest()
