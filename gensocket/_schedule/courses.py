"""Which batch an own-pace member needs next, for each kind of source."""

from collections import deque
from dataclasses import replace

import numpy as np

from gensocket._schedule.members import Resume
from gensocket._schedule.overlaps import Overlaps
from gensocket._schedule.queues import Lane, Queue
from gensocket._schedule.window import START, Entry, Mark, Traits

Choice = tuple[Entry, list[Queue]]


class InOrder:
    """A pass is one epoch's batches, in order. Members share a batch if they are at one place."""

    def __init__(self, traits: Traits, queues: list[Queue]) -> None:
        self.traits = traits
        self.queues = queues

    def begin(self, queue: Queue, mark: Mark, resume: Resume | None) -> None:
        """Its next batch is the one at `mark`."""
        queue.cursor = mark
        queue.script = deque(resume.script) if resume and resume.script is not None else None
        self._follow_script(queue)

    def _follow_script(self, queue: Queue) -> None:
        """Jump where its job did."""
        while queue.script and queue.script[0][0] < queue.cursor:
            queue.script.popleft()
        if queue.script and (self.traits.endless or queue.cursor[1] == queue.script[0][0][1] == 0):
            queue.cursor = queue.script[0][0]

    def leave(self, queue: Queue) -> None:
        """It has been taken out of `queues`."""

    def next_epoch(self, queue: Queue, epoch: int) -> int:
        """The epoch for a pass: `epoch`, or a later one that someone else has just begun."""
        if not (self.traits.late_join and self.traits.repeats):
            return epoch
        marks = [other.front for other in self.queues if other is not queue]
        return max([epoch, *(e for e, number in marks if 2 * number < self.traits.batches)])

    def fits(self, queue: Queue, entry: Entry) -> bool:
        if entry.mark != queue.cursor or self.traits.repeats:
            return entry.mark == queue.cursor
        # Two iterators may give different batches, so a pass follows one, or its exact double.
        if entry.mark[1] == 0:
            return queue.lane is not None and entry.digests[0] == -queue.lane.id
        return entry.digests[0] == queue.digest

    def may_come(self, queue: Queue, head: Mark) -> bool:
        """Whether the window's next batch may fit."""
        return head == queue.cursor and (self.traits.repeats or head[1] > 0)

    def give(self, entry: Entry, takers: list[Queue]) -> list[Entry]:
        """Move each taker past the batch. Returns it as each of them sees it."""
        for queue in takers:
            queue.cursor, queue.digest = entry.after, entry.digests[1]
        for queue in takers:
            if queue.script is not None:
                self._follow_script(queue)
            elif entry.last:
                queue.cursor = (self.next_epoch(queue, entry.mark[0] + 1), 0)
        return [entry] * len(takers)

    def lane_epoch(self, queue: Queue) -> int:
        """The epoch of the lane that can make its next batch."""
        return queue.cursor[0]

    def choose(self, lane: Lane, ready: list[Queue], order: np.ndarray | None) -> Choice | None:
        """The lane's next request, for `ready[0]` and any others. `None` ends the lane."""
        number, batches = ready[0].cursor[1], self.traits.batches
        # Letting one that is a little behind catch up costs less than making the rest twice.
        behind = [q.cursor[1] for q in ready if q.expected(lane) < q.low]
        number = min([number, *(n for n in behind if number - n < batches - number)])
        entry = Entry((lane.epoch, number), last=number + 1 == batches)
        return entry, [queue for queue in ready if queue.cursor == entry.mark]


class Endless(InOrder):
    """A member takes any batch past its last one."""

    def next_epoch(self, queue: Queue, epoch: int) -> int:
        return 0

    def fits(self, queue: Queue, entry: Entry) -> bool:
        return entry.mark >= queue.cursor if queue.script is None else entry.mark == queue.cursor

    def may_come(self, queue: Queue, head: Mark) -> bool:
        return head >= queue.cursor if queue.script is None else head == queue.cursor

    def choose(self, lane: Lane, ready: list[Queue], order: np.ndarray | None) -> Choice | None:
        mark = max(queue.cursor for queue in self.queues)
        entry = Entry(mark if ready[0].script is None else ready[0].cursor, last=False)
        return entry, [queue for queue in ready if self.fits(queue, entry)]


class Shuffled(InOrder):
    """A pass is every sample once, in any order. Batches are put together to serve many passes.

    All are made in one epoch, until a member has had every sample in it. So no member gets a sample
    twice with the same random numbers, and the fastest has the source's own epochs.
    """

    def __init__(self, traits: Traits, queues: list[Queue]) -> None:
        super().__init__(traits, queues)
        self._epoch = 0
        self._overlaps: Overlaps | None = None
        self._drawn = 0

    def begin(self, queue: Queue, mark: Mark, resume: Resume | None) -> None:
        queue.cursor, queue.first = mark, ()
        if resume is not None or not len(queue.epochs):
            queue.epochs = np.full(self.traits.samples, -1, np.int32)
        self._new_pass(queue)
        if resume is not None and resume.had is not None:
            had = resume.had.flags(self.traits.samples)
            queue.lacking &= ~had
            queue.left -= int(had.sum())
            queue.epochs[:] = resume.had.epoch - 1 + had
            queue.first = resume.had.half_used
        elif resume is not None:
            queue.epochs[:] = mark[0] - 1
        queue.script = deque(resume.script) if resume and resume.script is not None else None
        if queue.script or not queue.first:
            self._follow_script(queue)
        if len(self.queues) == 1 and (resume is not None or mark[0]):
            self._epoch = resume.had.epoch if resume and resume.had else self._after(queue)

    def leave(self, queue: Queue) -> None:
        self._overlaps = None

    def next_epoch(self, queue: Queue, epoch: int) -> int:
        return epoch

    def fits(self, queue: Queue, entry: Entry) -> bool:
        samples = entry.samples
        if queue.first and tuple(samples) != queue.first:
            return False
        if not queue.first and (
            len(samples) != self._count(queue) or not queue.lacking[samples[0]]
        ):
            return False
        return bool(queue.lacking[samples].all() and queue.epochs[samples].max() < entry.mark[0])

    def may_come(self, queue: Queue, head: Mark) -> bool:
        return not queue.first

    def give(self, entry: Entry, takers: list[Queue]) -> list[Entry]:
        samples, seen = np.asarray(entry.samples), []
        if self._overlaps is not None:
            self._overlaps.remove(samples, takers)
        for queue in takers:
            queue.lacking[samples], queue.epochs[samples] = False, entry.mark[0]
            queue.left, queue.first = queue.left - len(samples), ()
            seen.append(replace(entry, mark=queue.cursor, last=not queue.left, lineage=()))
            queue.cursor = seen[-1].after
            if not queue.left:
                self._new_pass(queue)
            self._follow_script(queue)
        return seen

    def _follow_script(self, queue: Queue) -> None:
        """Past its script, a rank takes what it lacks in an order that every rank arrives at."""
        if queue.script is None:
            return
        if not queue.script:
            order = np.random.default_rng(queue.cursor[0]).permutation(self.traits.samples)
            rest, step = order[queue.lacking[order]][: queue.left].tolist(), self.traits.batch_size
            queue.script += (
                (START, tuple(rest[at : at + step])) for at in range(0, len(rest), step)
            )
        queue.first = queue.script.popleft()[1]

    def lane_epoch(self, queue: Queue) -> int:
        return self._epoch

    def choose(self, lane: Lane, ready: list[Queue], order: np.ndarray | None) -> Choice | None:
        assert order is not None
        lead, count = ready[0], self._count(ready[0])
        self._drawn += 1
        mark = (lane.epoch, self._drawn)
        if lead.first and lane.epoch > lead.epochs[list(lead.first)].max():
            entry = Entry(mark, False, samples=np.array(lead.first))
            return entry, [lead, *(q for q in ready[1:] if q.first and self.fits(q, entry))]
        if self._overlaps is None:
            usable = {q: q.lacking & (q.epochs < lane.epoch) for q in self.queues}
            self._overlaps = Overlaps(order, usable)  # type: ignore[arg-type]
        others = [q for q in ready[1:] if self._count(q) == count and not q.first]
        if lead.first or (chosen := self._overlaps.choose(count, lead, others)) is None:
            self._epoch, self._overlaps = max(self._epoch + 1, self._after(lead)), None
            return None
        return Entry(mark, False, samples=chosen[0]), chosen[1]  # type: ignore[return-value]

    def _after(self, queue: Queue) -> int:
        return int(queue.epochs.max()) + 1

    def _count(self, queue: Queue) -> int:
        return min(self.traits.batch_size, queue.left)

    def _new_pass(self, queue: Queue) -> None:
        queue.lacking, queue.left = np.ones(self.traits.samples, bool), self.traits.size
        self._overlaps = None


def course_for(traits: Traits, queues: list[Queue]) -> InOrder:
    kind = Endless if traits.endless else Shuffled if traits.cuts else InOrder
    return kind(traits, queues)
