"""Who reads the stream. A member is one trainer, or all the ranks of one job."""

import zlib
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

import numpy as np

from gensocket._schedule.queues import Queue
from gensocket._schedule.window import START, Entry, Mark, Traits
from gensocket._source.order import Lineage

Position = tuple[Mark, int]
"""A batch, and how many of its samples have been used."""

Ending = Literal["ended", "stopped", "lost", "failed", "dropped", "refused"]


@dataclass(frozen=True)
class Cohort:
    """Trainers that start on the same sample, whatever else is on the stream."""

    name: str
    size: int
    timeout: float
    ticket: str = field(default="", compare=False)
    """Tells a consumer that attaches again, once it has learnt its rank, from one that leaves."""


@dataclass(frozen=True)
class Terms:
    """How a trainer reads. The ranks of a job agree on these."""

    join: Literal["auto", "epoch", "now"] = "auto"
    skip: bool = False
    grace: float = 60.0
    step_size: int | None = None
    steps: int | None = None
    """Steps per pass. The trainer then ends its passes itself, regardless of epochs."""
    drop_last: bool = False
    job: str | None = None
    world_size: int = 1
    cohort: Cohort | None = None
    keep_tail: bool = False
    own_pace: bool = False

    @property
    def on_lag(self) -> str:
        return "own_pace" if self.own_pace else "skip" if self.skip else "wait"


@dataclass(frozen=True)
class Had:
    """The samples that an own-pace pass over a shuffled source has had."""

    bits: bytes
    """One for each index, deflated."""
    epoch: int
    """The source's epoch that the next samples may come from."""
    half_used: tuple[int, ...] = ()
    """The batch that it was in the middle of. These are not in `bits`."""

    def flags(self, samples: int) -> np.ndarray:
        packed = zlib.decompressobj().decompress(self.bits, samples // 8 + 1)
        return np.unpackbits(np.frombuffer(packed, np.uint8), count=samples).astype(bool)

    def fits(self, traits: Traits) -> bool:
        """Whether a pass over such a source could have had these, with more to come."""
        try:
            had, rest = self.flags(traits.samples), set(self.half_used)
        except (zlib.error, ValueError):
            return False
        return (
            0 <= self.epoch < 2**30
            and len(rest) == len(self.half_used) <= traits.batch_size
            and all(0 <= sample < traits.samples and not had[sample] for sample in rest)
            and int(had.sum()) + max(1, len(rest)) <= traits.size
        )


@dataclass(frozen=True)
class Resume:
    """Where a saved trainer was."""

    position: Position
    until: Mark | None
    lineage: Lineage
    passes: int
    had: Had | None = None
    rejoins: bool = False
    """It was reading an earlier server, and must go on exactly or not at all."""
    later: Lineage | None = None
    """The next epoch's lineage, if that server had fixed it."""
    script: tuple[tuple[Mark, tuple[int, ...]], ...] | None = None
    """For a rank apart from its job: the marks and samples that the job was promised next."""

    def fits(self, batches: int | None) -> bool:
        """Whether a stream with that many batches in an epoch could have been there."""
        (epoch, number), offset = self.position
        if min(epoch, number, offset, self.passes) < 0:
            return False
        if batches is None:
            return not self.lineage
        ends = self.until is None or (epoch, number) < self.until <= (epoch + 1, number)
        numbers = [number, (self.until or START)[1], *(c for _, cuts in self.lineage for c in cuts)]
        return (
            ends
            and all(0 <= n < batches for n in numbers)
            and all(0 < first <= epoch for first, _ in self.lineage)
        )


class Phase(Enum):
    IDLE = "between passes"
    ASKING = "waiting to start"
    READING = "reading"


@dataclass(eq=False)
class Reader:
    """One process's end of the stream."""

    id: int
    rank: int
    member: "Member"
    ticket: str = ""
    phase: Phase = Phase.IDLE
    cursor: Mark = START
    """The first batch that it has not released."""
    sent: Mark = START
    """The first batch that it has not been told of."""
    waiting_since: float | None = None
    thread: int = 0
    """The thread that last read it, or 0."""
    kept: list[Entry] = field(default_factory=list)
    """Batches that it was told of before the window went back. It holds their slots."""


@dataclass(eq=False)
class Member:
    label: str
    terms: Terms
    readers: dict[int, Reader] = field(default_factory=dict)
    reading: list[Reader] = field(default_factory=list)
    passes: int = 0
    started: int = 0
    place: Position | None = None
    """Where the next pass starts, if that place is being kept. In a pass, the furthest stop."""
    until: Mark | None = None
    floor: Position = (START, 0)
    """Where it has got to on a stream without epochs."""
    whole: bool = True
    """No rank has left the current or latest pass early."""
    borrowed: Mark | None = None
    resume: Resume | None = None
    stalled: float = 0.0
    """Seconds that it has made others wait since it last did anything."""
    missing: str | None = None
    """The rank that has left."""
    queue: Queue | None = None
    """At its own pace, once the source is set up: what it reads in place of the window."""

    @property
    def asking(self) -> bool:
        if self.reading or len(self.readers) != self.terms.world_size:
            return False
        return all(reader.phase is Phase.ASKING for reader in self.readers.values())

    @property
    def mark(self) -> Mark | None:
        """The first batch that it still wants."""
        if len(self.reading) == 1:
            return self.reading[0].cursor
        if self.reading:
            return min([reader.cursor for reader in self.reading])
        return self.place[0] if self.place else None

    def has_unread(self, head: Mark) -> bool:
        """Whether batches that were made before the window's `head` still wait for it."""
        if self.queue is not None:
            return bool(self.mark and self.queue.entries)
        return self.mark is not None and self.mark < head

    def holds(self, mark: Mark) -> bool:
        """Whether the batch at `mark` must stay in the pool for it."""
        own = None if self.terms.skip or self.terms.own_pace else self.mark
        return own is not None and (own <= mark or self.borrowed == mark)

    @property
    def cut(self) -> int:
        """The cut that its passes rely on, or 0."""
        if self.terms.skip or self.terms.own_pace or self.terms.steps:
            return 0
        mark = self.until if self.reading else self.mark
        return mark[1] if mark else 0


@dataclass
class Gate:
    """Opens for good once `size` members have come, or `timeout` seconds after the first."""

    size: int
    timeout: float
    is_open: bool = False
    gone: int = 0
    """Members that left before it opened, and so will not be coming."""
    _first: float | None = field(default=None, repr=False)

    def update(self, asking: list[Member], now: float) -> str | None:
        """Open if it is time. Returns a warning if that was for lack of patience."""
        if self.is_open:
            return None
        if not asking:
            self._first = None
            return None
        if self._first is None:
            self._first = now
        enough = len(asking) + self.gone >= self.size
        self.is_open = enough or now - self._first >= self.timeout
        if self.is_open and not enough:
            return (
                f"Only {len(asking)} of {self.size} trainers (min_consumers) asked for a batch "
                f"within {self.timeout:g} s. Starting without the rest, who can join late."
            )
        return None


@dataclass(frozen=True)
class Start:
    """Action: a pass begins. `partial` says that it missed the start of the only epoch."""

    reader: int
    position: Position
    until: Mark | None
    resumed: bool = False
    partial: bool = False


@dataclass(frozen=True)
class Deliver:
    """Action: announce these batches."""

    reader: int
    entries: list[Entry]


@dataclass(frozen=True)
class Dismiss:
    """Action: the reader has been removed. Tell it why."""

    reader: int
    ending: Ending
    text: str


@dataclass(frozen=True)
class Notice:
    """Action: log a warning, here and in these readers."""

    readers: list[int]
    text: str


Action = Start | Deliver | Dismiss | Notice
