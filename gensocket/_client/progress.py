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
        self._is_half_used = False

    def see(self, record: Record) -> None:
        self._read.append(record)

    def reach(self, position: Position) -> None:
        """The trainer has been handed all before `position`."""
        while self._read and self._read[0].mark < position[0]:
            record = self._read.popleft()
            self._flags[np.frombuffer(record.samples, np.int64)] = True
            self._epoch = record.epoch + record.last
            if record.last:
                self._flags[:] = False
        self._is_half_used = position[1] > 0

    def start(self, position: Position) -> None:
        """A pass begins at `position`, which is where the last one stopped unless it is new."""
        self._read.clear()
        if position[0][1] == 0:
            self._flags[:] = False

    def had(self) -> Had:
        rest, epoch = list[int](), self._epoch
        if self._is_half_used and self._read:
            rest = np.frombuffer(self._read[0].samples, np.int64).tolist()
            epoch = self._read[0].epoch
        return Had(zlib.compress(np.packbits(self._flags).tobytes(), 1), epoch, tuple(rest))
