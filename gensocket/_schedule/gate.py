"""Holding trainers back until enough of them can start together."""

from dataclasses import dataclass, field

from gensocket._schedule.members import Member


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
