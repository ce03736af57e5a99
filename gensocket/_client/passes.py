"""Turning the records of a pass into a trainer's batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gensocket._base.errors import StreamEnded, UsageError
from gensocket._batch.samples import Samples, Unjoinable
from gensocket._batch.splitter import Splitter
from gensocket._client.collector import Collector
from gensocket._client.reader import PassReader
from gensocket._client.shard import Seat
from gensocket._client.slots import Slots
from gensocket._client.whole_batches import WholeBatches, cannot_cut, cannot_join
from gensocket._schedule.jobs import ReadOptions
from gensocket._schedule.position import BatchId, following
from gensocket._schedule.scheduler import ONE_SHOT
from gensocket._wire.protocol import Record, StreamInfo

Row = tuple[BatchId, int]
"""A batch, and how many of its samples have been used."""


@dataclass(slots=True)
class Step:
    batch: Any
    position: Row
    """Where the trainer is once it has this batch."""
    resting: BatchId
    """The first batch that it has not touched."""
    final: bool
    borrowed: BatchId | None = None


class Losses:
    """Counts the samples that a skipping trainer did not get."""

    def __init__(self) -> None:
        self.missed = 0
        self.expected: tuple[int, int] | None = None

    def see(self, record: Record, size: int | None) -> None:
        epoch = record.id[0]
        if self.expected is not None:
            epochs = (epoch - self.expected[0]) * (size or 0)
            self.missed += max(0, epochs + record.start - self.expected[1])
        self.expected = (epoch + 1, 0) if record.last else (epoch, record.start + record.count)


class Reading:
    """One pass. After it, `position` is where it ended."""

    def __init__(
        self,
        reader: PassReader,
        slots: Slots,
        stream: StreamInfo,
        losses: Losses | None,
        *,
        flows: bool,
        is_refused: bool,
    ) -> None:
        """If it `flows`, it goes on past an epoch's end. If it `is_refused`, it raises there."""
        self.position = self._start = reader.tracker.batch, reader.tracker.offset
        self._reader = reader
        self._slots = slots
        self._stream = stream
        self._losses = losses
        self._flows = flows
        self._is_refused = is_refused
        if losses is not None and not flows:
            losses.expected = (self._start[0][0], 0)

    def whole(self, *, copy: bool, drop_last: bool) -> Iterator[Step]:
        """The batches as they were made."""
        slots = self._slots
        for record, views, after, final in self._records():
            short = drop_last and self._is_short(record)
            if record.slot is None or short or (record.count == 0 and self._stream.spec.indexed):
                self._reader.release(after)
                continue
            batch = slots.own(views) if copy else slots.borrow(views)
            slots.copier.wait()
            slots.copier.recycler.end_batch()
            if copy:
                self._reader.release(after)
            yield Step(batch, (after, 0), after, final, None if copy else record.id)
            if not copy:
                slots.settle()
                self._reader.release(after)

    def cut(self, rows: int, seat: Seat, options: ReadOptions) -> Iterator[Step]:
        """Batches of `rows` samples for each rank.

        At the producer's own size, a step whose batches cannot be cut or joined goes to the ranks
        as whole batches. Every rank sees every batch, so they all decide alike.
        """
        stream, slots, rank, world_size = self._stream, self._slots, seat.rank, seat.world_size
        wanted, made = rows * world_size, stream.batch_size or 0
        is_own_size = rows == made
        if stream.size is not None and stream.spec.indexed and not self._flows:
            rows = min(rows, stream.size)
        collector = Collector(slots, rows, rank, world_size)
        turns: WholeBatches | None = None  # The step's batches, if it began with a whole one.
        in_turn = False

        def flush(position: Row, resting: BatchId, final: bool) -> Iterator[Step]:
            nonlocal collector, turns, in_turn
            if turns is not None and in_turn:
                batches = turns.batch(options)
            else:
                batches = _collected(collector, wanted, options)
            collector, turns, in_turn = Collector(slots, rows, rank, world_size), None, False
            slots.copier.recycler.end_batch()
            while batches:
                yield Step(batches.pop(), position, resting, final)

        for record, views, after, final in self._records():
            at, samples = self._start[1] if record.id == self._start[0] else 0, None
            if self._losses is not None and record.count > at:
                views = slots.own(views, marks=True)  # A skipping trainer keeps no slot in a step.
                slots.copier.wait()
            if record.count <= at or self._losses is not None:
                self._reader.release(after)
            while at < record.count:
                if is_own_size and not (at or collector.seen or in_turn):
                    is_tail = not stream.whole and self._batches_left(record) < world_size
                    turns = WholeBatches(slots, rank, world_size, is_tail=is_tail)
                    in_turn = stream.whole or (world_size == 1 and record.count == made)
                stop = min(record.count, at + wanted - collector.seen)
                try:
                    if not in_turn:
                        samples = samples or split(views, record)
                        collector.add(samples, at, stop)
                except UsageError as error:
                    # Batches that divide the producer's need no joins, except behind a short one.
                    divides = isinstance(error, Unjoinable) and made and made % wanted == 0
                    if stream.whole and collector.seen % world_size:
                        divides = (
                            False  # Short batches are the rule here, and each would lose rows.
                        )
                    if turns is not None and not turns.is_full:
                        in_turn = True
                    elif collector.seen and (is_own_size or divides):
                        yield from flush((record.id, 0), record.id, False)
                        continue
                    elif isinstance(error, Unjoinable):
                        raise cannot_join(error, stream, rows, world_size) from None
                    else:
                        raise cannot_cut(error, made) from None
                is_left_out = in_turn and options.drop_last and self._is_short(record)
                if turns is not None and not is_left_out:
                    turns.add(record, views, is_needed=in_turn)
                at = record.count if in_turn else stop
                used_up = at == record.count
                if used_up and self._losses is None:
                    self._reader.release(after)
                if turns.is_full if turns and in_turn else collector.seen == wanted:
                    position = (after, 0) if used_up else (record.id, at)
                    yield from flush(position, after, final and used_up)
                if record.versions and not used_up:  # The trainer may have published meanwhile.
                    (record, views), samples = self._reader.fresh(record, views, at), None
                    if record.count <= at:
                        self._reader.release(after)
        yield from flush(self.position, self.position[0], True)

    def _records(self) -> Iterator[tuple[Record, Any, BatchId, bool]]:
        """Each record, its views, the batch after it, and whether it ends the pass."""
        final = False
        while not final:
            record, views = self._reader.next()
            after, final = following(record.id, record.last), record.last and not self._flows
            if final and self._is_refused:
                self._reader.release(after)
                raise StreamEnded(f"Stream {self._stream.info['name']!r} has ended. {ONE_SHOT}")
            if self._losses is not None:
                self._losses.see(record, self._stream.size)
            self.position = (after, 0)
            yield record, views, after, final

    def _is_short(self, record: Record) -> bool:
        """Whether it is the remainder of an epoch."""
        full, size = self._stream.batch_size or 1, self._stream.size
        return record.last and record.count < full and (size is None or size % full > 0)

    def _batches_left(self, record: Record) -> float:
        """In this pass, with `record`."""
        batches = self._stream.batches
        return math.inf if self._flows or batches is None else batches - record.id[1]


def split(batch: Any, record: Record) -> Samples:
    if record.uncuttable:
        raise UsageError(record.uncuttable)
    samples = Splitter().split(batch, record.count)
    if samples.count != record.count:  # Of the fields that the trainer takes.
        raise UsageError(f"it does not have {record.count} rows")
    return samples


def _collected(collector: Collector, wanted: int, options: ReadOptions) -> list[Any]:
    """This rank's batch, if there is one."""
    if collector.seen < wanted and options.drop_last:
        return []
    return collector.batch(pad=not options.keep_tail)
