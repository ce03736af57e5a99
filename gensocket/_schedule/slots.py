"""Which batch lies in which slot. A slot is free once no group or rank holds its batch."""

from dataclasses import dataclass
from typing import Any

from gensocket._schedule.position import BatchId


@dataclass(eq=False, slots=True)
class Batch:
    """What the source made or has been asked for. Made with no payload, it ends an epoch."""

    id: BatchId
    """A drawn batch has an epoch, and the number -1."""
    last: bool = False
    before: int = 0
    checksum: int = 0
    """Of its iterator's batches, without and with it. An indexed source needs none."""
    samples: Any = None
    """Its indices, if the source draws."""
    payload: Any = None
    is_made: bool = True
    slot: int | None = None
    holders: int = 0


class Slots:
    """There are as many as were ever needed at once."""

    def __init__(self) -> None:
        self.count = 0
        self.held: dict[Batch, None] = {}
        self._free: list[int] = []
        self._spoilt: set[int] = set()

    def take(self) -> tuple[int, bool]:
        """A slot to write, and whether it needs new memory first."""
        if not self._free:
            self._free.append(self.count)
            self.count += 1
        slot = self._free.pop()
        is_spoilt = slot in self._spoilt
        self._spoilt.discard(slot)
        return slot, is_spoilt

    def free(self, slot: int) -> None:
        self._free.append(slot)

    def hold(self, batch: Batch) -> None:
        batch.holders += 1
        self.held[batch] = None

    def drop(self, batch: Batch) -> None:
        batch.holders -= 1
        if not batch.holders:
            del self.held[batch]
            if batch.slot is not None:
                self.free(batch.slot)

    def spoil(self, batch: Batch) -> None:
        """A rank that is out of reach may read this batch at any time."""
        if batch.slot is not None:
            self._spoilt.add(batch.slot)
