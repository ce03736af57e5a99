"""Keeping every own-pace member's queue filled, with as few batches as will do.

A queue takes a batch from the first of these that has one that fits: the window, the latest batches
of any lane, the requests under way, and a new request. It never holds the window up.
"""

import itertools
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from gensocket._schedule.courses import course_for
from gensocket._schedule.members import Resume
from gensocket._schedule.queues import Draw, Errand, Lane, Queue
from gensocket._schedule.window import Entry, Mark, Window

_MAX_DRAWS = 256
"""Bounds the queues behind a source that would read all of its requests at once."""
_MEMORY = 8
"""Batches over which an appetite is judged."""


class Pacer:
    """Made once the source is set up."""

    def __init__(self, window: Window) -> None:
        self.queues: list[Queue] = []
        self.lanes: list[Lane] = []
        self._window = window
        self._spares = window.spares
        self._course = course_for(window.traits, self.queues)
        self._recent: deque[Entry] = deque()
        self._serials = itertools.count(1)

    # The members' events

    def join(self, per_step: int, passes: float) -> Queue:
        """A queue for a member that uses that many batches in a step."""
        slots = self._window.slots
        low = min(slots, max(slots // 2, per_step))
        queue = Queue(low, max(slots, low + 1), passes)
        self.queues.append(queue)
        self._course.begin(queue, (self._course.next_epoch(queue, 0), 0), None)
        return queue

    def leave(self, queue: Queue) -> None:
        self.queues.remove(queue)
        self._course.leave(queue)
        self._empty(queue)
        while self._recent and not self.queues:
            self._spares.drop(self._recent.popleft().slot)

    def rewind(self) -> None:
        """With no queue left: begin again with the source's first epoch."""
        self._course = course_for(self._window.traits, self.queues)

    def clear(self) -> None:
        """The stream is over. Let go of every batch."""
        self._recent.clear()
        for queue in self.queues:
            queue.entries.clear()

    def restart(self, queue: Queue, mark: Mark, resume: Resume | None = None) -> None:
        """Forget what was made for it, and go on from `mark`."""
        self._empty(queue)
        self._course.begin(queue, mark, resume)

    def join_others(self, queue: Queue) -> None:
        """Before a pass: move it to an epoch that another member has just begun."""
        epoch, number = queue.front
        if number == 0 and (later := self._course.next_epoch(queue, epoch)) > epoch:
            self.restart(queue, (later, 0))

    def allow(self, queue: Queue, passes: float) -> None:
        """Between passes: it has that many left, so read no further ahead."""
        queue.passes = passes - sum(entry.last for entry in (*queue.entries, *queue.due))
        self.feed(queue)

    def release(self, queue: Queue, mark: Mark) -> None:
        while queue.entries and queue.entries[0].mark < mark:
            self._spares.drop(queue.entries.popleft().slot)
            queue.used += 1

    def feed(self, queue: Queue) -> bool:
        """Give it what has been made or asked for already. Says whether it has new entries."""
        had, window = len(queue.entries), self._window
        if not queue.due and had < queue.high:
            for entry in sorted((*window.entries, *self._recent), key=lambda entry: entry.mark):
                if len(queue.entries) < queue.high and self._fits(queue, entry):
                    self._land(queue, self._give(entry, [queue])[0])
                    queue.followed = entry.mark
        for lane in self.lanes:
            for draw in lane.draws if not queue.due or queue.lane is lane else ():
                if queue.expected(lane) >= queue.high:
                    break
                is_later = not queue.due or draw.serial > queue.serial
                if is_later and self._fits(queue, draw.entry):
                    self._promise(lane, draw, [queue])
        return len(queue.entries) > had

    # The producer's events

    def wanted(self, window_fills: bool) -> list[Queue]:
        """The queues for which a lane should make a batch now."""
        return [
            queue
            for queue in self.queues
            if queue.is_hungry
            and (queue.due or (queue.passes > 0 and not (window_fills and self._follows(queue))))
        ]

    def errand(self, queue: Queue) -> Errand:
        lane = queue.lane if queue.due else self._lane_for(queue)
        assert lane is not None
        queue.lane = lane
        self._close_unused()
        slot = self._spares.take()
        mark = (lane.epoch, lane.number)
        is_wanted = self._window.traits.indexed or any(q.cursor == mark for q in self.queues)
        return Errand(lane, slot, self._window.must_replace(slot), is_wanted)

    def draw(self, lane: Lane, order: np.ndarray | None) -> Entry | None:
        """The source reads the lane's next request, maybe long before it makes that batch.

        `order` is the shuffle of the lane's epoch. With `None` back, the lane has no more.
        """
        ready = [
            queue
            for queue in self.queues
            if queue.passes > 0
            and len(queue.entries) < queue.high
            and (queue.lane is lane or not queue.due)
            and self._course.lane_epoch(queue) == lane.epoch
        ]
        ready.sort(key=lambda queue: (round(queue.expected(lane)), queue.serial))
        ready[1:] = [queue for queue in ready[1:] if queue.expected(lane) < queue.high]
        choice = None
        if ready and not lane.is_over and len(lane.draws) < _MAX_DRAWS:
            choice = self._course.choose(lane, ready, order)
        if choice is None:
            lane.is_over = True
            return None
        lane.draws.append(draw := Draw(next(self._serials), choice[0], []))
        self._promise(lane, draw, choice[1])
        return draw.entry

    def made(self, errand: Errand, payload: Any, *, last: bool, digest: int | None) -> None:
        """The lane has made a batch, or with no payload has none."""
        lane, slot = errand.lane, None if payload is None else errand.slot
        if lane in self.lanes and not self._window.traits.indexed:
            digests = (lane.digest if lane.number else -lane.id, digest)
            entry = Entry((lane.epoch, lane.number), last, slot, (), payload, digests=digests)
            lane.number, lane.digest, lane.is_over = lane.number + 1, digest, last
            if errand.is_wanted or last:
                self._remember(entry)
        elif lane in self.lanes and payload is not None:
            draw = lane.draws.popleft()
            for queue in draw.takers:
                self._land(queue, replace(queue.due.popleft(), slot=slot, payload=payload))
            self._remember(replace(draw.entry, slot=slot, payload=payload))
            for queue in self.queues:
                if queue.lane is lane:
                    queue.appetite += (queue.used - queue.appetite) / _MEMORY
                    queue.used = 0
        else:
            lane.is_over = True
        self._spares.drop(errand.slot)
        for queue in self.queues:
            self.feed(queue)
        self._close_unused()

    def epochs(self) -> set[int]:
        """Those that a queue is in, or could enter with a batch that is made."""
        marks = [queue.cursor for queue in self.queues] + [entry.mark for entry in self._recent]
        return {epoch for epoch, _ in marks} | {lane.epoch for lane in self.lanes}

    def astray(self, queue: Queue) -> bool:
        """Whether its lane has come to its place by other batches than those that it had."""
        lane, (epoch, number) = queue.lane, queue.cursor
        if self._window.traits.repeats or lane is None or lane.epoch != epoch or not number:
            return False
        ended_early = lane.is_over and lane.number <= number
        return ended_early or (lane.number == number and lane.digest != queue.digest)

    def _fits(self, queue: Queue, entry: Entry) -> bool:
        return queue.passes > 0 and self._course.fits(queue, entry)

    def _follows(self, queue: Queue) -> bool:
        """Whether the window's next batch is likely to serve it."""
        window = self._window
        in_step = not window.entries or queue.followed == window.entries[-1].mark
        return in_step and self._course.may_come(queue, window.head)

    def _give(self, entry: Entry, takers: list[Queue]) -> list[Entry]:
        seen = self._course.give(entry, takers)
        for queue, own in zip(takers, seen, strict=True):
            queue.passes -= own.last
        return seen

    def _promise(self, lane: Lane, draw: Draw, takers: list[Queue]) -> None:
        draw.takers += takers
        for queue, own in zip(takers, self._give(draw.entry, takers), strict=True):
            queue.due.append(own)
            queue.lane, queue.serial = lane, draw.serial

    def _land(self, queue: Queue, entry: Entry) -> None:
        self._spares.hold(entry.slot)
        queue.entries.append(entry)

    def _remember(self, entry: Entry) -> None:
        self._spares.hold(entry.slot)
        self._recent.append(entry)
        if len(self._recent) > self._window.slots:
            self._spares.drop(self._recent.popleft().slot)

    def _lane_for(self, queue: Queue) -> Lane:
        traits, epoch, number = self._window.traits, self._course.lane_epoch(queue), queue.cursor[1]
        lanes = [lane for lane in self.lanes if lane.epoch == epoch and not lane.is_over]
        if not traits.indexed:
            same = [
                lane
                for lane in lanes
                if lane.number == number
                and (traits.repeats or (number and lane.digest == queue.digest))
            ]
            own = [lane for lane in lanes if lane is queue.lane and lane.number <= number]
            lanes = same or ([] if traits.seeks else own)
        if not lanes:
            lanes = [Lane(next(self._serials), epoch, number=number if traits.seeks else 0)]
            self.lanes += lanes
        return lanes[0]

    def _empty(self, queue: Queue) -> None:
        while queue.entries:
            self._spares.drop(queue.entries.pop().slot)
        for draw in queue.lane.draws if queue.lane else ():
            draw.takers = [taker for taker in draw.takers if taker is not queue]
        queue.due.clear()
        queue.lane = queue.followed = None
        self._close_unused()

    def _close_unused(self) -> None:
        for lane in list(self.lanes):
            is_done = lane.is_over and not any(draw.takers for draw in lane.draws)
            if is_done or all(queue.lane is not lane for queue in self.queues):
                lane.is_over = True
                self.lanes.remove(lane)
