"""Turning the records of a pass into a trainer's batches."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gensocket._base.errors import StreamEnded, UsageError
from gensocket._batch.samples import Samples, Splitter, Unjoinable, key_name
from gensocket._client.collector import Collector
from gensocket._client.inbox import PassReader
from gensocket._client.slots import Slots
from gensocket._schedule.members import Position
from gensocket._schedule.scheduler import ONE_SHOT
from gensocket._schedule.window import Mark, following
from gensocket._wire.protocol import Description, Record, Started

log = logging.getLogger("gensocket")


@dataclass(slots=True)
class Step:
    batch: Any
    position: Position
    """Where the trainer is once it has this batch."""
    resting: Mark
    """The first batch that it has not touched."""
    final: bool
    borrowed: Mark | None = None


class Losses:
    """Counts the samples that a skipping trainer did not get."""

    def __init__(self) -> None:
        self.missed = 0
        self.expected: tuple[int, int] | None = None

    def see(self, record: Record, size: int | None) -> None:
        epoch = record.mark[0]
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
        started: Started,
        stream: Description,
        losses: Losses | None,
    ) -> None:
        self.position = started.position
        self._reader = reader
        self._slots = slots
        self._started = started
        self._stream = stream
        self._losses = losses
        if losses is not None and started.until is not None:
            losses.expected = (started.until[0] - 1, 0)

    def whole(self, *, copy: bool, drop_last: bool) -> Iterator[Step]:
        """The batches as they were made."""
        slots, full, size = self._slots, self._stream.batch_size or 1, self._stream.size
        drop_last = drop_last and (size is None or size % full > 0)
        for record, after, final in self._records():
            short = drop_last and record.last and record.count < full
            if record.slot is None or short or (record.count == 0 and self._stream.traits.indexed):
                self._reader.release(after)
                continue
            views = slots.views(record)
            batch = slots.own(views) if copy else slots.borrow(views)
            slots.copier.wait()
            slots.copier.recycler.end_batch()
            if copy:
                self._reader.release(after)
            yield Step(batch, (after, 0), after, final, None if copy else record.mark)
            if not copy:
                slots.settle()
                self._reader.release(after)

    def cut(
        self, splitter: Splitter, rows: int, rank: int, world_size: int, drop_last: bool
    ) -> Iterator[Step]:
        """Batches of `rows` samples for each rank."""
        wanted, size = rows * world_size, self._stream.size
        if size is not None and self._stream.traits.indexed and self._started.until is not None:
            rows = min(rows, size)
        # Batches that divide the producer's need no joins, except behind a short one.
        divides = bool(self._stream.batch_size) and (self._stream.batch_size or 0) % wanted == 0
        collector = Collector(self._slots, rows, rank, world_size)

        def flush(position: Position, resting: Mark, final: bool) -> Iterator[Step]:
            nonlocal collector
            done, collector = collector, Collector(self._slots, rows, rank, world_size)
            self._slots.copier.recycler.end_batch()
            if done.seen < wanted and drop_last:
                return
            if tail := done.seen % world_size:
                log.warning("Dropped %d samples: too few for %d ranks.", tail, world_size)
            if done.seen >= world_size:
                yield Step(done.batch(), position, resting, final)

        for record, after, final in self._records():
            at = self._started.position[1] if record.mark == self._started.position[0] else 0
            samples = self._split(splitter, record) if record.count > at else None
            if samples is None or self._losses is not None:
                self._reader.release(after)
            while samples is not None and at < samples.count:
                stop = min(samples.count, at + wanted - collector.seen)
                try:
                    collector.add(samples, at, stop)
                except Unjoinable as error:
                    if not divides:
                        raise self._cannot_join(error, wanted, world_size) from None
                    yield from flush((record.mark, 0), record.mark, False)
                    continue
                at = stop
                if at == samples.count and self._losses is None:
                    self._reader.release(after)
                if collector.seen == wanted:
                    used_up = at == samples.count
                    position = (after, 0) if used_up else (record.mark, at)
                    yield from flush(position, after, final and used_up)
        yield from flush(self.position, self.position[0], True)

    def _records(self) -> Iterator[tuple[Record, Mark, bool]]:
        """Each record, the mark after it, and whether it ends the pass."""
        until, final = self._started.until, False
        while not final:
            record = self._reader.next()
            after = following(record.mark, record.last)
            final = until is not None and after >= until
            if final and self._started.partial:
                self._reader.release(after)
                raise StreamEnded(f"Stream {self._stream.info['name']!r} has ended. {ONE_SHOT}")
            if self._losses is not None:
                self._losses.see(record, self._stream.size)
            self.position = (after, 0)
            yield record, after, final

    def _split(self, splitter: Splitter, record: Record) -> Samples:
        batch = self._slots.views(record)
        if self._losses is not None:  # A skipping trainer keeps no slot between steps.
            batch = self._slots.own(batch)
            self._slots.copier.wait()
        try:
            samples = splitter.split(batch, record.count)
            if samples.count != record.count:
                raise UsageError(
                    f"{key_name(next(iter(samples.columns)))} has {samples.count} rows in a batch "
                    f"of {record.count} samples"
                )
        except UsageError as error:
            raise UsageError(
                f"This stream's batches cannot be cut: {error}. Cutting needs one row per sample "
                "in every field; to take batches whole, leave batch_size and shard unset."
            ) from None
        return samples

    def _cannot_join(self, error: Unjoinable, wanted: int, world_size: int) -> UsageError:
        made = self._stream.batch_size or 0
        sizes = [n // world_size for n in range(1, made + 1) if made % n == 0 == n % world_size]
        fix = "Make the producer's batch size a multiple of the world size"
        if sizes:
            near = min(sizes, key=lambda size: abs(size * world_size - wanted))
            fix = f"Use batch_size={near}, which divides the producer's {made}"
        return UsageError(
            f"Batches cannot be joined into {wanted} samples: {error}. "
            f"{fix}, or pad every batch alike."
        )
