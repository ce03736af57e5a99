"""The stretch of the stream that is in the pool, and what the producer makes next.

oldest                         frontier              head
  |  taken by some, held by others  |  taken by no one  |  not made yet
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gensocket._source.order import Lineage

Mark = tuple[int, int]
"""A place in the stream: (epoch, batch number within it)."""

START: Mark = (0, 0)
_MAX_RUNS = 256
_FORGOTTEN = (-1, ())
"""Stands for runs that were dropped to bound a lineage. No saved state can resume from it."""


@dataclass(frozen=True)
class Traits:
    """What the source can do."""

    indexed: bool = False
    cuts: bool = False
    """Shuffled, indexed and finite, with late joins allowed."""
    endless: bool = False
    one_shot: bool = False
    late_join: bool = True
    samples: int = 0
    """Indexed and finite: how many indices there are."""
    size: int = 0
    """Samples in an epoch, which `drop_last` may make fewer. Like `batches`, 0 if unknown."""
    batches: int = 0
    batch_size: int = 1
    repeats: bool = True
    """Two iterators of one epoch are known to give the same samples in the same batches."""
    seeks: bool = False
    """Sequential, but an iterator can begin at any batch."""
    no_own_pace: str = ""
    """Why it cannot serve a member at its own pace, if it cannot."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A batch, or with no slot the end of an epoch whose length was not known."""

    mark: Mark
    last: bool
    slot: int | None = None
    lineage: Lineage = ()
    payload: Any = None
    samples: Any = ()
    """Its indices, if the source is shuffled."""
    digests: tuple[int | None, int | None] = (None, None)
    """Of its iterator's batches, without and with it, unless the source is known to repeat."""

    @property
    def after(self) -> Mark:
        return following(self.mark, self.last)


@dataclass(frozen=True, slots=True)
class Task:
    """An order to make one batch. `generation` changes when it does not follow the last one."""

    generation: int
    mark: Mark
    lineage: Lineage
    slot: int
    replace: bool
    """Someone may still read the slot's memory, so it needs new memory."""


def following(mark: Mark, last: bool) -> Mark:
    """The mark after a batch."""
    return (mark[0] + 1, 0) if last else (mark[0], mark[1] + 1)


def between(entries: Iterable[Entry], first: Mark, until: Mark | None) -> list[Entry]:
    """The entries from `first` up to, but without, `until`."""
    return [e for e in entries if first <= e.mark and (until is None or e.mark < until)]


def extend(lineage: Lineage, epoch: int, cuts: tuple[int, ...]) -> Lineage:
    """The lineage of `epoch`, from that of the epoch before."""
    if not cuts:
        return ()
    if lineage and lineage[-1][1] == cuts:
        return lineage
    if len(lineage) >= _MAX_RUNS:
        return (_FORGOTTEN, (epoch, cuts))
    return (*lineage, (epoch, cuts))


class Spares:
    """The slots beyond the window's, and the own-pace queues' holds on any slot."""

    def __init__(self, first: int) -> None:
        self.count = first
        """All the slots that there are."""
        self._holds: Counter[int] = Counter()
        self._ours: set[int] = set()
        self._free: deque[int] = deque()

    def take(self) -> int:
        """A slot with one hold."""
        if not self._free:
            self._free.append(self.count)
            self._ours.add(self.count)
            self.count += 1
        self.hold(slot := self._free.popleft())
        return slot

    def hold(self, slot: int | None) -> None:
        if slot is not None:
            self._holds[slot] += 1

    def drop(self, slot: int | None) -> None:
        if slot is not None:
            self._holds[slot] -= 1
            if not self._holds[slot] and slot in self._ours:
                self._free.append(slot)

    def swap(self, slot: int) -> int:
        """One of the window's slots, or another in its place if a queue still holds it."""
        if not self._holds[slot]:
            return slot
        self._ours.remove(other := self.take())
        self._ours.add(slot)
        self.drop(other)
        return other


class Window:
    """The batches in the pool, oldest first, and the slots that hold none."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.traits = Traits()
        self.entries: deque[Entry] = deque()
        self.head = START
        self.frontier = START
        self.lineages: dict[int, Lineage] = {}
        self.free = deque(range(slots))
        self.spares = Spares(slots)
        self.lent: dict[int, int] = {}
        """For each reader that reads a slot without holding the stream: that slot."""
        self._spoilt: set[int] = set()
        self._generation = 0

    @property
    def oldest(self) -> Mark:
        return self.entries[0].mark if self.entries else self.head

    @property
    def exhausted(self) -> bool:
        return self.traits.one_shot and self.head[0] > 0

    def cuts(self, epoch: int) -> tuple[int, ...] | None:
        """An epoch's cuts, or `None` while its order is still open."""
        lineage = self.lineages.get(epoch)
        return None if lineage is None else lineage[-1][1] if lineage else ()

    def oldest_is_taken(self) -> bool:
        # The first batch of a one-shot source stays until someone takes the second, so that
        # `next(iter(loader))` does not cost the only epoch.
        pinned = self.traits.one_shot and self.slots > 1 and self.frontier <= (0, 1)
        return bool(self.entries) and self.oldest < self.frontier and not pinned

    def evict(self) -> None:
        entry = self.entries.popleft()
        if entry.slot is not None:
            self.free.append(entry.slot)

    def spoil(self, slots: Iterable[int | None]) -> None:
        """A reader that is out of reach may read these slots at any time."""
        self._spoilt.update(slot for slot in slots if slot is not None)

    def task(self, cuts: Iterable[int]) -> Task:
        """Give a free slot to the producer. The first task of an epoch fixes its cuts."""
        epoch = self.head[0]
        if epoch not in self.lineages:
            before = self.lineages.get(epoch - 1, ())
            self.lineages = {e: kept for e, kept in self.lineages.items() if e >= self.oldest[0]}
            self.lineages[epoch] = extend(before, epoch, tuple(sorted(set(cuts))))
        slot = self.spares.swap(self.free.popleft())
        return Task(
            self._generation, self.head, self.lineages[epoch], slot, self.must_replace(slot)
        )

    def must_replace(self, slot: int) -> bool:
        """Whether a slot that is about to be written needs new memory."""
        replace = slot in self._spoilt or slot in self.lent.values()
        if replace:
            self._spoilt.discard(slot)
            self.lent = {reader: lent for reader, lent in self.lent.items() if lent != slot}
        return replace

    def add(self, task: Task, payload: Any, *, last: bool, empty: bool, **facts: Any) -> None:
        """Record the outcome of a task, unless the stream has moved elsewhere since."""
        stale = task.generation != self._generation
        if stale or empty:
            self.free.appendleft(task.slot)
        if not stale:
            slot = None if empty else task.slot
            entry = Entry(task.mark, last, slot, task.lineage, payload, **facts)
            self.entries.append(entry)
            self.head = entry.after

    def seek(self, mark: Mark, lineage: Lineage = ()) -> None:
        """Drop everything, and start again from `mark`."""
        while self.entries:
            self.evict()
        self._generation += 1
        self.head = self.frontier = mark
        self.lineages = {mark[0]: lineage}
