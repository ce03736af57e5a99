"""Evidence of what a sequential source gave in this epoch, to hold the next server to."""

from typing import Any

from gensocket._batch.digest import digest
from gensocket._schedule.window import Mark, Traits
from gensocket._wire.protocol import Record


class Witness:
    """A server that can seek vouches for its order. From any other, the batches are compared."""

    def __init__(self) -> None:
        self._first: Mark | None = None
        self._last: Mark = (0, 0)
        self._digest = 0
        self._again: int | None = None
        """While the batches come again: their digest so far."""

    def rewind(self, mark: Mark, traits: Traits) -> Mark:
        """Where to read from, so as to have checked the new server on reaching `mark`."""
        if self._first is not None and self._last[0] == mark[0]:
            self._again = 0
            return min(mark, self._last) if traits.seeks else (mark[0], 0)
        self._first = self._again = None
        return mark if traits.indexed or traits.seeks else (mark[0], 0)

    @property
    def is_checking(self) -> bool:
        return self._again is not None

    def see(self, record: Record, views: Any, traits: Traits) -> bool:
        """Note a batch. Says whether it agrees with what was seen before."""
        if traits.indexed:
            return True
        mark = record.mark
        if self._again is not None and self._first is not None:
            if mark >= self._first:
                self._again = record.order if traits.seeks else digest(views, self._again)
            if mark < self._last:
                return not record.last
            again, self._again = self._again, None
            return mark == self._last and again == self._digest
        if self._first is not None and mark == self._last and mark[1]:
            return True  # The half-used batch with which the last pass ended.
        if traits.seeks or self._first is None or mark != (self._last[0], self._last[1] + 1):
            self._first, self._digest = mark, 0
        self._last = mark
        self._digest = record.order if traits.seeks else digest(views, self._digest)
        return True
