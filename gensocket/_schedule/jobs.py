"""Who reads the stream, and what they are told. A job is one trainer, or all the ranks of one."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal

from gensocket._schedule.position import START, BatchId, Position
from gensocket._schedule.slots import Batch

if TYPE_CHECKING:
    from gensocket._schedule.group import Entry, Group

RankId = Any
"""Whatever the caller knows a rank by."""
Ending = Literal["ended", "stopped", "lost", "failed", "dropped", "refused"]


@dataclass(frozen=True)
class Cohort:
    """Jobs that start together, whatever else is on the stream."""

    name: str
    size: int
    """Or 0, for as many as have attached."""
    timeout: float
    ticket: str = field(default="", compare=False)
    """The same for all the consumers that count as one of them."""


@dataclass(frozen=True)
class ReadOptions:
    """How a trainer reads. The ranks of a job agree on these."""

    on_lag: Literal["wait", "skip", "own_pace"] = "wait"
    join: Literal["auto", "epoch", "now"] = "auto"
    order: Literal["fixed", "any"] | None = None
    grace: float = 60.0
    step_size: int | None = None
    steps: int | None = None
    """Steps per pass. The trainer then ends its passes itself, regardless of epochs."""
    drop_last: bool = False
    keep_tail: bool = False
    job: str | None = None
    world_size: int = 1
    cohort: Cohort | None = None
    apart: bool = False
    """It is a rank that a restart parted from its job, whose other ranks may be waiting for it."""


class Phase(Enum):
    IDLE = "between passes"
    ASKING = "waiting to start"
    READING = "reading"


@dataclass(eq=False, slots=True)
class Rank:
    """One process's end of the stream."""

    id: RankId
    number: int
    job: Job
    phase: Phase = Phase.IDLE
    cursor: BatchId = START
    """The first batch that it has not released, or between passes the one that it wants next."""
    sent: BatchId = START
    """The first batch that it has not been told of."""
    waiting_since: float | None = None
    thread: int = 0
    """The thread that last read it, or 0."""
    lent: Batch | None = None
    """A batch that it may read though its group has moved on."""


@dataclass(eq=False, slots=True)
class Job:
    label: str
    options: ReadOptions
    ranks: dict[int, Rank] = field(default_factory=dict)
    reading: list[Rank] = field(default_factory=list)
    group: Group | None = None
    """Where it reads, or between passes where its place is kept."""
    position: Position = field(default_factory=Position)
    """Where it last asked to begin."""
    exact: bool = False
    """Whether it must go on from just there."""
    until: BatchId | None = None
    """Where its pass ends, unless it flows over epochs."""
    end: float = math.inf
    """The first epoch that none of its passes will reach."""
    passes: int = 0
    has_started: bool = False
    broke_at: BatchId | None = None
    """Where a rank left the current or latest pass early."""
    stalled: float = 0.0
    """Seconds that it has made others wait since it last did anything."""
    missing: str | None = None
    """The rank that has left."""

    @property
    def asking(self) -> bool:
        if self.reading or len(self.ranks) != self.options.world_size:
            return False
        return all(rank.phase is Phase.ASKING for rank in self.ranks.values())

    @property
    def cursor(self) -> BatchId:
        return min(rank.cursor for rank in self.ranks.values())


@dataclass(frozen=True)
class Start:
    """Action: a pass begins, where it was asked to or else at `moved_to`."""

    rank: RankId
    moved_to: BatchId | None
    is_drawn: bool


@dataclass(frozen=True)
class Deliver:
    """Action: announce these batches to these ranks."""

    ranks: list[RankId]
    entries: list[Entry]


@dataclass(frozen=True)
class Dismiss:
    """Action: the rank has been removed. Tell it why."""

    rank: RankId
    ending: Ending
    text: str


@dataclass(frozen=True)
class Notice:
    """Action: log a warning, here and in these ranks."""

    ranks: list[RankId]
    text: str


Action = Start | Deliver | Dismiss | Notice
