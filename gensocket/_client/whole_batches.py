"""Steps whose batches cannot be cut or joined: the ranks take them whole, in turn."""

from typing import Any

from gensocket._base.errors import UsageError
from gensocket._batch.splitter import Splitter
from gensocket._batch.tree import copy_batch, unmarked
from gensocket._client.slots import Slots
from gensocket._schedule.jobs import ReadOptions
from gensocket._wire.protocol import Record, StreamInfo


class WholeBatches:
    """Rank k gets the step's batch k. A tail of fewer batches than ranks may be shared out."""

    def __init__(self, slots: Slots, rank: int, world_size: int, *, is_tail: bool) -> None:
        self.records: list[Record] = []
        self._slots = slots
        self._rank = rank
        self._world_size = world_size
        self._is_tail = is_tail
        self._kept: dict[int, Any] = {}
        """Its own batch, or another in case the step ends before its own; of a tail, all."""

    @property
    def is_full(self) -> bool:
        return len(self.records) >= self._world_size

    def add(self, record: Record, views: Any, *, is_needed: bool) -> None:
        """Count a batch. Unless `is_needed`, it is kept only in case a later one does not join."""
        place = len(self.records)
        self.records.append(record)
        is_spare = is_needed and place < self._rank and not self._kept
        if self._is_tail or is_spare or (place == self._rank and (is_needed or not self.is_full)):
            self._kept[place] = self._slots.own(views, marks=self._is_tail)
            self._slots.copier.wait()

    def batch(self, options: ReadOptions) -> list[Any]:
        """This rank's batch, if there is one."""
        if not self.is_full:
            if options.drop_last:
                return []
            if part := self._shared_out():
                return part
            if self._rank not in self._kept and self._kept and not options.keep_tail:
                kept = list(self._kept.values())
                return [unmarked(kept[self._rank % len(kept)])]
        return [unmarked(self._kept[self._rank])] if self._rank in self._kept else []

    def _shared_out(self) -> list[Any]:
        """This rank's part of the tail, if every rank can have a part of one batch."""
        counts = [record.count for record in self.records]
        cuttable = self._is_tail and not any(record.uncuttable for record in self.records)
        if not cuttable or sum(counts) < self._world_size:
            return []
        parts = [1] * len(counts)
        while sum(parts) < self._world_size:
            parts[max(range(len(counts)), key=lambda at: counts[at] / parts[at])] += 1
        place, part = [(at, n) for at, many in enumerate(parts) for n in range(many)][self._rank]
        samples = Splitter().split(self._kept[place], counts[place])
        return [unmarked(copy_batch(samples.take(slice(part, None, parts[place])).batch()))]


def cannot_cut(why: Exception | str, made: int) -> UsageError:
    return UsageError(
        f"This stream's batches cannot be cut: {why}. To take batches whole, leave batch_size "
        f"unset or give the producer's, {made}."
    )


def cannot_join(why: Exception, stream: StreamInfo, rows: int, world_size: int) -> UsageError:
    made, step = stream.batch_size or 0, f"{rows} samples"
    sizes = [size for size in range(1, made + 1) if made % (size * world_size) == 0]
    fix = "Leave batch_size unset to take batches whole"
    if sizes and not stream.whole:  # Otherwise its batches are not all of that size.
        near = min(sizes, key=lambda size: abs(size - rows))
        what = "which" if world_size == 1 else f"since {near} x {world_size} ranks"
        fix += f", use batch_size={near}, {what} divides the producer's {made}"
    if world_size > 1:
        step = f"a step of batch_size={rows} x {world_size} ranks"
    return UsageError(
        f"Batches cannot be joined into {step}: {why}. {fix}, or pad every batch alike."
    )
