"""Keeping every group supplied, with as few batches as will do.

A group takes a batch that another holds or has been promised, if it fits. Only what is left is made
for it: the next batch in order, or one that is drawn.
"""

import itertools
from collections import deque
from dataclasses import dataclass

import numpy as np

from gensocket._schedule.any_order import Lacking
from gensocket._schedule.group import Group
from gensocket._schedule.position import BatchId, Position, SourceSpec
from gensocket._schedule.slots import Batch, Slots

_MAX_DRAWS = 256
"""Bounds the groups behind a source that would read all of its requests at once."""


@dataclass(slots=True)
class Task:
    """An order to work towards a group's next batch."""

    group: Group
    id: BatchId
    """That batch. If it is drawn: its epoch, and the number of the run of draws."""
    checksum: int | None
    is_drawn: bool
    heads: dict[Group, BatchId]
    """Where each group that reads in order goes on."""
    has_draws: bool
    """Whether the latest run of draws is still of use."""
    slot: int
    replace: bool
    """Someone may still read the slot's memory, so it needs new memory."""


class Supply:
    def __init__(self, spec: SourceSpec, size: int, slots: Slots, groups: list[Group]) -> None:
        self._spec = spec
        self._size = size
        self._slots = slots
        self._groups = groups
        self._turns = itertools.count(1)
        self._run: BatchId = (-1, 0)
        self._is_drawing = self._has_made = False
        self._drawn: deque[Batch] = deque()
        """The requests of this run that the source has read, and not yet answered."""
        self._random = np.random.default_rng(0)

    def lacking(self, position: Position, but: Group | None = None) -> Lacking:
        """For a group whose batches are drawn from `position` on, in the epoch of the others."""
        others = [group for group in self._groups if group.jobs and group is not but]
        epochs = (group.lacking.epoch if group.lacking else group.oldest[0] for group in others)
        return Lacking(self._spec, max(epochs, default=position.batch[0]), position.had)

    def feed(self, group: Group) -> None:
        """Give it what fits of the batches that others hold."""
        if self._has_room(group):
            for batch in sorted(self._slots.held, key=lambda batch: batch.id):
                self._offer(batch, group)

    def hungry(self) -> Group | None:
        """The group that the producer should work for next."""
        if len(self._groups) == 1:
            return self._groups[0] if self._wants(self._groups[0]) else None
        # One that waits until it runs low has room for what is drawn for a faster one meanwhile.
        low = max(1, self._size // 2)
        wanting = [g for g in self._groups if self._wants(g, low if g.lacking else None)]
        newest = [g.entries[-1].batch for g in wanting if g.entries and not g.lacking]
        # One that has kept up with a group in order is likely to be served by its next batch too.
        wanting = [
            g for g in wanting if not (g.lacking and g.entries and g.entries[-1].batch in newest)
        ]
        # The neediest first. In turns, one ahead would keep dropping what one behind needs next.
        return min(wanting, key=lambda group: (group.unread(), group.turn), default=None)

    def task(self, group: Group) -> Task:
        group.turn = next(self._turns)
        group.trim(self._size - 1)
        heads = {other: other.head for other in self._groups if not other.lacking}
        if group.allows_gaps:  # The one in front makes the batches for all.
            heads[group] = max(other.head for other in heads if other.allows_gaps)
        if not group.lacking:
            if len(heads) == len(self._groups):
                self._end_run()
            facts = group.checksum, False, heads, self._is_drawing or bool(self._drawn)
            return Task(group, heads[group], *facts, *self._slots.take())
        epoch = self._epoch()
        if self._drawn and not any(batch.holders for batch in self._drawn):
            self._end_run()
        if not (self._drawn or (self._is_drawing and epoch == self._run[0])):
            self._run, self._is_drawing = (epoch, self._run[1] + 1), True
        return Task(group, self._run, None, True, heads, True, *self._slots.take())

    def draw(self, run: BatchId, order: np.ndarray) -> Batch | None:
        """The source reads a run's next request, maybe long before it makes that batch.

        `order` is the shuffle of the run's epoch. With `None` back, the run has no more.
        """
        if run != self._run or not self._is_drawing:
            return None
        drawn = {g: g.lacking for g in self._groups if g.lacking and g.head[0] < g.end}
        if not drawn or len(self._drawn) >= _MAX_DRAWS or self._epoch() != run[0]:
            self._is_drawing = False
            return None
        lead, *rest = sorted(drawn, key=lambda group: (group.promised(), -group.turn))
        for lacking in drawn.values():
            lacking.enter(run[0])
        ready = [drawn[group] for group in rest if self._has_room(group)]
        samples = drawn[lead].draw(order, ready, [drawn[group] for group in rest], self._random)
        if samples is None:
            drawn[lead].enter(run[0] + 1)
            self._is_drawing = False
            return None
        batch = Batch((run[0], -1), samples=samples, is_made=False)
        lead.add(batch)
        batch.last = lead.entries[-1].last and not rest
        for group in rest:
            self._offer(batch, group)
        self._drawn.append(batch)
        return batch

    def made(self, task: Task, batch: Batch | None) -> None:
        """With no batch, the source only got nearer to one."""
        self._has_made |= batch is not None
        if batch is not None and task.is_drawn:
            payload, batch = batch.payload, self._drawn.popleft()
            batch.payload, batch.is_made = payload, True
        elif batch is not None:
            # It is the group's even if its checksum is wrong, which its consumers will notice.
            own = task.group
            if own in self._groups and (own.head == batch.id or own.fits(batch, True)):
                own.add(batch)
            for group in self._groups:
                if group is not own:
                    self._offer(batch, group)
            own.made_alone += batch.holders == 1 and len(self._groups) > 1
        if batch is not None and batch.holders and batch.payload is not None:
            batch.slot = task.slot
        else:
            self._slots.free(task.slot)
        if len(self._groups) > 1 and task.group in self._groups:
            self.feed(task.group)  # Before its next task, which may be for a batch that is there.

    def _end_run(self) -> None:
        self._drawn.clear()
        self._is_drawing = False

    def _epoch(self) -> int:
        return max((group.lacking.epoch for group in self._groups if group.lacking), default=0)

    def _wants(self, group: Group, low: int | None = None) -> bool:
        if self._spec.lead == 0 and self._has_made and not group.is_waited_for():
            return False
        has_more = group.head[0] < group.end or group.promised() > group.unread()
        if not has_more or group.waits_for is not None or group.unread() >= self._size:
            return False
        return low is None or group.unread(max(group.frontier, group.tail)) < low

    def _has_room(self, group: Group) -> bool:
        ahead = len(self._drawn) + (self._size == 1) if group.lacking else 0
        return group.promised() < self._size + ahead

    def _offer(self, batch: Batch, group: Group) -> None:
        if group.fits(batch, self._spec.repeats) and self._has_room(group):
            group.add(batch)
            group.trim(self._size)
