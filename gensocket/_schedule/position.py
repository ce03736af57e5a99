"""Where a consumer is in a stream, and what the stream's source can do."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

BatchId = tuple[int, int]
"""An epoch, and a batch's number within it."""

START: BatchId = (0, 0)
LOOK = 3
"""A first pass that is left within this many batches was only a look, and uses up no epoch."""


def following(batch: BatchId, last: bool) -> BatchId:
    return (batch[0] + 1, 0) if last else (batch[0], batch[1] + 1)


def drawn_checksum(before: int | None, batch: BatchId, samples: Any) -> int:
    """Of a pass's drawn batches so far. Two passes that agree in it lack the same samples."""
    return zlib.crc32(samples, (before or 0) ^ batch[1])


@dataclass(frozen=True)
class SourceSpec:
    """What the source can do, as it is served."""

    indexed: bool = False
    endless: bool = False
    one_shot: bool = False
    repeats: bool = True
    """Two iterators of one epoch are known to give the same samples in the same batches."""
    seeks: bool = False
    """An iterator can begin at any batch."""
    draws: bool = False
    """It is shuffled, so a pass in any order can have its batches put together for it."""
    samples: int = 0
    """Indexed and finite: how many indices there are."""
    size: int = 0
    """Samples in an epoch, which `drop_last` may make fewer. Like `batches`, 0 if unknown."""
    batches: int = 0
    batch_size: int = 1
    seeded: bool = False
    late_join: bool = True
    no_fixed: str = ""
    """Why it cannot be read in fixed order, if it cannot."""
    no_own_pace: str = ""
    lead: int | None = None
    """The most batches to make ahead, if they go stale. At 0, one is made when it is waited for."""


@dataclass(frozen=True)
class Had:
    """The samples that a pass in any order has had."""

    bits: bytes
    """One for each index, deflated."""
    next: tuple[int, ...] = ()
    """Samples that must come first, such as those of a half-used batch. They are not in `bits`."""

    @classmethod
    def of(cls, flags: np.ndarray, next: tuple[int, ...] = ()) -> "Had":
        return cls(zlib.compress(np.packbits(flags).tobytes(), 1), next)

    def flags(self, samples: int) -> np.ndarray:
        packed = zlib.decompressobj().decompress(self.bits, samples // 8 + 1)
        return np.unpackbits(np.frombuffer(packed, np.uint8), count=samples).view(bool)

    def fits(self, spec: SourceSpec) -> bool:
        """Whether a pass over such a source could have had these, with more to come."""
        try:
            had, first = self.flags(spec.samples), set(self.next)
        except (zlib.error, ValueError):
            return False
        return (
            len(first) == len(self.next)
            and all(0 <= sample < spec.samples and not had[sample] for sample in first)
            and int(np.count_nonzero(had)) + max(1, len(first)) <= spec.size
        )


@dataclass(frozen=True)
class Position:
    """All that a server needs to know to go on with a consumer's pass."""

    batch: BatchId = START
    offset: int = 0
    """Rows of that batch that have been used."""
    checksum: int | None = None
    """Of the epoch's batches that have been touched, if it is known."""
    had: Had | None = None
    """If its batches are drawn. They are then numbered as they come."""

    @property
    def begins_epoch(self) -> bool:
        return self.batch[1] == self.offset == 0

    def fits(self, spec: SourceSpec) -> bool:
        """Whether a consumer of such a source could be here."""
        epoch, number = self.batch
        if min(epoch, number, self.offset) < 0 or (spec.endless and epoch):
            return False
        if self.had is not None:
            return self.had.fits(spec)
        return not (spec.indexed and 0 < spec.batches <= number)
