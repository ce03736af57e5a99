"""The jobs at one position, and the batches that are kept for them.

oldest                     tail                           head
  |  passed, and kept while  |  wanted by some job: made,   |  not asked for yet
  |  there is room           |  or drawn and in the making  |
"""

import math
from collections import deque
from dataclasses import dataclass

from gensocket._schedule.any_order import Lacking
from gensocket._schedule.jobs import Job
from gensocket._schedule.position import START, BatchId, Position, drawn_checksum, following
from gensocket._schedule.slots import Batch, Slots


@dataclass(slots=True)
class Entry:
    """A batch as one group sees it. A drawn one has another place in each group's pass."""

    id: BatchId
    last: bool
    before: int
    checksum: int
    batch: Batch

    @property
    def after(self) -> BatchId:
        return following(self.id, self.last)


class Group:
    """It takes any batch that fits, whichever group that was made for."""

    def __init__(self, slots: Slots, position: Position, lacking: Lacking | None) -> None:
        self.jobs: list[Job] = []
        self.entries: deque[Entry] = deque()
        self.head = self.tail = position.batch
        self.frontier = position.batch
        """The first batch that no rank has released."""
        self.checksum = None if position.offset and not lacking else position.checksum
        """Of the epoch's batches before `head`, if it is known."""
        self.lacking = lacking
        """If its batches are drawn."""
        self.allows_gaps = False
        """Its jobs want only fresh samples of an endless source."""
        self.end = math.inf
        """The first epoch that none of its jobs will read."""
        self.waits_for: Group | None = None
        self.held_up = 0.0
        """Seconds that groups ahead have waited for it."""
        self.turn = 0
        """When the producer last worked for it."""
        self.taken = 0
        self.made_alone = 0.0
        self.seconds = 0.0
        """Its batches, those of them that no other group took, and how long it has been read."""
        self._slots = slots

    @property
    def oldest(self) -> BatchId:
        return self.entries[0].id if self.entries else self.head

    @property
    def binds(self) -> bool:
        """Whether its jobs wait for each other, so that others may join them."""
        return all(job.options.on_lag != "own_pace" for job in self.jobs)

    @property
    def holders(self) -> list[Job]:
        return [job for job in self.jobs if job.options.on_lag != "skip"]

    def is_waited_for(self) -> bool:
        """By all the ranks of some job, since any of them may yet publish."""
        waits = ({rank.waiting_since is not None for rank in job.reading} for job in self.jobs)
        return {True} in waits

    def unread(self, first: BatchId | None = None) -> int:
        """Batches that can be read, and that some job has yet to pass, or from `first` on."""
        return len(self.between(first or self.tail, None))

    def promised(self) -> int:
        """Those, and the ones in the making."""
        return sum(entry.id >= self.tail for entry in self.entries)

    def between(self, first: BatchId, until: BatchId | None) -> list[Entry]:
        """The made batches from `first` up to, but without, `until`."""
        found = []
        for entry in self.entries:
            if not entry.batch.is_made or (until is not None and entry.id >= until):
                break
            if entry.id >= first:
                found.append(entry)
        return found

    def has(self, position: Position) -> bool:
        """Whether a consumer at `position` can go on with this group's batches."""
        if (position.had is None) != (self.lacking is None):
            return False
        entry = next((entry for entry in self.entries if entry.id == position.batch), None)
        if entry is None and position.batch != self.head:
            return False
        known = (entry.before, entry.checksum) if entry else (self.checksum,)
        return position.checksum in known or None in (position.checksum, *known)

    def fits(self, batch: Batch, repeats: bool) -> bool:
        """Unless the source `repeats`, an epoch's first batch says nothing of its others."""
        if self.head[0] >= self.end:
            return False
        if self.lacking is not None:
            return self.lacking.fits(batch)
        if self.allows_gaps:
            return batch.id >= self.head
        is_next = batch.id == self.head and self.checksum in (None, batch.before)
        return is_next and (repeats or batch.id[1] > 0)

    def add(self, batch: Batch) -> None:
        if self.lacking is None:
            entry = Entry(batch.id, batch.last, batch.before, batch.checksum, batch)
        else:
            checksum = drawn_checksum(self.checksum, self.head, batch.samples)
            entry = Entry(self.head, self.lacking.take(batch), self.checksum or 0, checksum, batch)
        self._slots.hold(batch)
        self.entries.append(entry)
        self.head, self.checksum = entry.after, 0 if entry.last else entry.checksum
        self.taken += 1

    def trim(self, keep: int) -> None:
        """Let go of batches that every job has passed, until only `keep` made ones are left."""
        entries = self.entries
        while len(entries) > keep and entries[0].id < self.tail and entries[keep].batch.is_made:
            self._slots.drop(entries.popleft().batch)

    def jump(self, batch: BatchId = START) -> None:
        """Let go of everything, and go on from `batch`."""
        while self.entries:
            self._slots.drop(self.entries.pop().batch)
        self.head = self.tail = self.frontier = batch
        self.checksum = 0

    def absorb(self, ahead: "Group") -> bool:
        """Take over the jobs and batches of a group whose oldest this one has come to."""
        before = ahead.entries[0].before if ahead.entries else ahead.checksum
        ours = {entry.id: entry.batch for entry in self.entries}
        # Ranks have been told of their own group's slots, so both must have the very same.
        is_same = all(ours.get(entry.id, entry.batch) is entry.batch for entry in ahead.entries)
        if not (is_same and self.has(Position(ahead.oldest, checksum=before))):
            return False
        for entry in ahead.entries:
            if entry.id >= self.head:
                self.add(entry.batch)
        for job in ahead.jobs:
            job.group = self
        self.jobs += ahead.jobs
        self.frontier, self.held_up = max(self.frontier, ahead.frontier), 0.0
        self.taken, self.seconds = ahead.taken, ahead.seconds
        ahead.jobs = []
        return True
