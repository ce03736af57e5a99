"""Which samples an own-pace pass over a shuffled source has had, for its saved state."""

import zlib
from collections import deque

import numpy as np

from gensocket._schedule.members import Had, Position
from gensocket._wire.protocol import Record


class Progress:
    def __init__(self, samples: int, had: Had | None) -> None:
        self._flags = had.flags(samples) if had else np.zeros(samples, bool)
        self._epoch = had.epoch if had else 0
        self._read: deque[Record] = deque()
        """The records that have been read, but whose samples the trainer does not all have."""
        self._half_used = had.half_used if had else ()

    def see(self, record: Record) -> None:
        self._read.append(record)

    def reach(self, position: Position) -> None:
        """The trainer has been handed all before `position`."""
        while self._read and self._read[0].mark < position[0]:
            self._epoch = _enter(self._flags, self._read.popleft())
        self._half_used = ()
        if position[1] and self._read:
            self._half_used = tuple(np.frombuffer(self._read[0].samples, np.int64).tolist())
            self._epoch = self._read[0].epoch

    def start(self, position: Position) -> None:
        """A pass begins at `position`, which is where the last one stopped unless it is new."""
        self._read.clear()
        if position[0][1] == 0:
            self._flags[:] = False
        if position[1] == 0:
            self._half_used = ()

    def had(self) -> Had:
        return _had(self._flags, self._epoch, self._half_used)

    def ahead(self) -> Had:
        """With the records that have been read, but not yet handed over."""
        flags, epoch = self._flags.copy(), self._epoch
        for record in self._read:
            epoch = _enter(flags, record)
        is_open = self._half_used and not self._read
        return _had(flags, epoch, self._half_used if is_open else ())

    def afresh(self) -> Had:
        """For a new pass, after one that may have been left unfinished."""
        return _had(np.zeros_like(self._flags), self._epoch + bool(self._flags.any()), ())


def _enter(flags: np.ndarray, record: Record) -> int:
    """Count its samples. Returns the epoch that the next ones may come from."""
    flags[np.frombuffer(record.samples, np.int64)] = True
    if record.last:
        flags[:] = False
    return record.epoch + record.last


def _had(flags: np.ndarray, epoch: int, half_used: tuple[int, ...]) -> Had:
    return Had(zlib.compress(np.packbits(flags).tobytes(), 1), epoch, half_used)
