"""What an own-pace member reads from, and the work that is under way for it.

        entries                 due
| made, and not released | asked of the source |  cursor: not asked for yet
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from gensocket._schedule.window import START, Entry, Mark


@dataclass(eq=False)
class Lane:
    """One iterator of the source, beside the one that fills the window."""

    id: int
    epoch: int
    draws: deque["Draw"] = field(default_factory=deque)
    """Indexed: the requests that the source has read, and not yet answered."""
    is_over: bool = False
    """Indexed: it gets no more requests."""
    number: int = 0
    """Sequential: the batch that it makes next."""
    digest: int | None = None
    """Sequential: of the batches that it has made."""


@dataclass(eq=False)
class Queue:
    """One member's batches. They carry its own marks, and may share slots with anyone's."""

    low: int
    """With fewer entries it is hungry, and the producer works for it."""
    high: int
    """With fewer, it takes part in batches that are made for others."""
    passes: float
    """How many more passes may be asked for to their end."""
    entries: deque[Entry] = field(default_factory=deque)
    due: deque[Entry] = field(default_factory=deque)
    cursor: Mark = START
    lane: Lane | None = None
    """Where `due` comes from."""
    serial: int = -1
    """Of the latest draw in `due`."""
    turn: int = 0
    """When the producer last worked for it."""
    appetite: float = 1.0
    """The batches that it has lately used for each that its lane made."""
    used: int = 0
    """The batches that it has used since its lane last made one."""
    followed: Mark | None = None
    """The latest batch that it took ready-made."""
    digest: int | None = None
    """Sequential: of the batches of its pass so far."""
    lacking: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """Shuffled: by sample, whether its pass has yet to ask for it."""
    epochs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    """Shuffled: by sample, the latest epoch in which it was made for this member."""
    left: int = 0
    """Shuffled: the samples that its pass has yet to ask for."""
    first: tuple[int, ...] = ()
    """Shuffled: the samples of its next batch, if they are fixed, as a half-used one's are."""
    script: deque[tuple[Mark, tuple[int, ...]]] | None = None
    """For a rank apart from its job: its next batches. After them, timing still has no say."""

    @property
    def front(self) -> Mark:
        """Its next batch."""
        ahead = self.entries or self.due
        return ahead[0].mark if ahead else self.cursor

    @property
    def is_hungry(self) -> bool:
        return len(self.entries) < self.low

    def expected(self, lane: Lane) -> float:
        """The entries that it will have once `lane` has answered all its requests."""
        return len(self.entries) + len(self.due) - self.appetite * len(lane.draws)


@dataclass(eq=False)
class Draw:
    """A request that the source has read, and who gets its batch."""

    serial: int
    entry: Entry
    takers: list[Queue]


@dataclass(frozen=True, slots=True)
class Errand:
    """An order to make a lane's next batch."""

    lane: Lane
    slot: int
    replace: bool
    """Someone may still read the slot's memory, so it needs new memory."""
    is_wanted: bool = True
    """If not, a sequential source only has to get past it."""
