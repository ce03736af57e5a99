"""What the server keeps about one attached consumer."""

from dataclasses import dataclass, field

from gensocket._memory.pool import Stored
from gensocket._server.meter import Meter
from gensocket._wire.listener import Line


@dataclass(eq=False)
class Trainer:
    id: int
    label: str
    line: Line
    pid: int
    meter: Meter
    number: int = 0
    """Its current pass, as it counts them."""
    epoch: int | None = None
    """The latest epoch that it has been told of in this pass."""
    lent: list[Stored] = field(default_factory=list)
    """Its latest batch, if it skips. That keeps the memory even if the slot gets new memory."""
    transport: str | None = None
    held_up: float = 0.0
    """The recent share of time that the producer stood still for it."""
    reported: tuple[float, float] = (-1.0, 0.0)
    """The start of the wait that was last logged, and how long it had lasted."""
