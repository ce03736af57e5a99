"""A consumer's position, kept up to date from the records that it reads."""

import copy
from collections import deque

import numpy as np

from gensocket._schedule.position import BatchId, Had, Position, drawn_checksum, following
from gensocket._wire.protocol import Record, Started


class Tracker:
    def __init__(self, position: Position, started: Started, samples: int) -> None:
        """Of a pass that was asked for at `position`, from a source with that many `samples`."""
        if started.moved_to is not None:
            position = Position(started.moved_to)
        self.batch, self.offset, had = position.batch, position.offset, position.had
        self._checksum = position.checksum
        self._flags: np.ndarray | None = None
        if started.is_drawn:
            self._flags = had.flags(samples) if had else np.zeros(samples, bool)
        self._next = had.next if had else ()
        self.read: deque[Record] = deque()
        """The records that have been read, but whose samples the trainer does not all have."""

    def reach(self, batch: BatchId, offset: int) -> None:
        """The trainer has been handed all before that row of that batch."""
        self.batch, self.offset, read = batch, offset, self.read
        while read and read[0].id < batch:
            record = read.popleft()
            self._checksum = 0 if record.last else self._through(record)
            if self._flags is not None:
                samples = np.frombuffer(record.samples, np.int64)
                self._flags[slice(None) if record.last else samples] = not record.last
                self._next = self._next[len(samples) :]

    def handed(self, *, in_pass: bool = False) -> Position:
        """Just past what the trainer has been handed. `in_pass`: its batches stay drawn."""
        checksum, first = self._checksum, self._next
        if self.offset and self.read:
            checksum = self._through(self.read[0])
            first = first or tuple(np.frombuffer(self.read[0].samples, np.int64).tolist())
        if self._flags is None or not (in_pass or self.batch[1] or self.offset):
            return Position(self.batch, self.offset, checksum)
        return Position(self.batch, self.offset, checksum or 0, Had.of(self._flags, first))

    def ahead(self) -> Position:
        """Just past what has been read."""
        ahead = copy.deepcopy(self)
        if self.read:
            ahead.reach(following(self.read[-1].id, self.read[-1].last), 0)
        return ahead.handed(in_pass=True)

    def _through(self, record: Record) -> int:
        """Of drawn batches, only those count that this trainer had, so that it matches no other."""
        if self._flags is None:
            return record.checksum
        return drawn_checksum(self._checksum, record.id, record.samples)
