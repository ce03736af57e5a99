"""A trainer's attachment to a stream, and the bookkeeping of its passes."""

from collections.abc import Generator, Iterator
from typing import Any

from gensocket._base.errors import GensocketError, UsageError
from gensocket._client import lengths
from gensocket._client import state as saved
from gensocket._client.link import Link
from gensocket._client.passes import Losses, Reading, Step
from gensocket._client.reader import PassReader
from gensocket._client.shard import Shard
from gensocket._client.tracker import Tracker
from gensocket._schedule.position import LOOK, START, BatchId, Position
from gensocket._wire.protocol import StreamInfo


class Session:
    _stream: StreamInfo
    """That of its latest pass."""

    def __init__(self, link: Link, shard: Shard, *, copy: bool) -> None:
        self.name = link.name
        self.losses = Losses()
        self.passes = 0
        """Those that it has finished."""
        self.publisher = link.publisher
        self._link = link
        self._options = link.options
        self._shard = shard
        self._copy = copy
        self._loaded: saved.State | saved.OldState | None = None
        """Until a batch has been handed over from there."""
        self._tracker: Tracker | None = None
        self._steps = 0
        """Batches handed over in the pass under way, or in the one that was left."""
        self._restart: Position | None = None
        """After a break: where the next pass begins, if not where that one ended."""
        self._is_first = True
        self._began: BatchId | None = None
        """Where its latest pass began, unless passes flow over epochs."""
        self._reader: PassReader | None = None
        self._step: Step | None = None
        self._closed = False
        with shard.attaching() as seat:
            link.attach(seat)

    def describe(self, *, fields: bool = False) -> StreamInfo:
        if not self._closed:
            self._check_usable()
        elif self._link.inbox.description is None:
            raise self._closed_error()
        else:
            return self._link.inbox.description
        return self._link.describe(fields=fields)

    def length(self) -> int | None:
        """Batches in a whole pass, if that is known."""
        self._shard.check_known()
        if self._options.steps is not None:
            return self._options.steps
        self.describe()  # It may find that this process has become a rank.
        return lengths.length(self._options, self._link.seat, self.describe)

    def one_pass(self) -> Generator[Any, None, None]:
        self._check_usable()
        self._abandon()
        self._link.slots.settle()
        options, loaded, stream = self._options, self._loaded, self.describe()
        length = self.length()
        self._shard.check_together(stream.run)
        flows = stream.spec.endless or options.steps is not None
        if loaded is not None:
            position = saved.position_of(loaded, self._link, flows or stream.spec.one_shot)
        else:
            position = self._restart or (self._tracker.handed() if self._tracker else Position())
        count = loaded.steps if loaded and loaded.steps < (options.steps or 2**62) else 0
        is_resumed = loaded is not None and not position.begins_epoch
        reader = self._reader = PassReader(self._link, position, self.passes, is_loaded=is_resumed)
        try:
            reader.start(position)
            tracker, stream = reader.tracker, self.describe()  # By now it knows a batch's size.
            start = tracker.batch, tracker.offset
            is_short = stream.spec.one_shot and start != (START, 0) and not (flows or is_resumed)
            reading = Reading(
                reader,
                self._link.slots,
                stream,
                self.losses if options.on_lag == "skip" else None,
                flows=flows,
                is_refused=is_short and options.join != "now" and options.on_lag != "skip",
            )
            steps = self._cut(reading, stream)
            step = next(steps, None)
            if step is None and not (options.keep_tail or is_resumed):
                raise UsageError(
                    f"A pass over stream {self.name!r} holds too few samples for one batch. "
                    "Use a smaller batch_size or world size, or drop_last=False."
                )
            self._tracker, self._stream, self._loaded, self._restart = tracker, stream, None, None
            self._began = None if flows else start[0]
            while step is not None:
                count += 1
                ahead = None
                if count == options.steps:
                    step.final = True
                elif count == length and not step.final and self._copy:
                    # Callers that trust len() never ask again, so read past the remainder now.
                    ahead = next(steps, None)
                    step.final = ahead is None
                    step.position = reading.position if step.final else step.position
                self._step, self._steps = step, count
                tracker.reach(*step.position)
                if step.final:
                    self._finish(reader)
                    yield step.batch
                    return
                yield step.batch
                self._check_current(reader)
                step = ahead or next(steps, None)
            tracker.reach(*reading.position)
            self._finish(reader)
        finally:
            if self._reader is reader:
                self._abandon()

    def publish(self, model: Any) -> int:
        self._check_usable()
        link, learner = self._link, self._link.describe().learner
        return link.publisher.publish(model, link.inbox.connection, learner)

    def load(self, state: saved.State | saved.OldState) -> None:
        self._abandon()
        self._loaded, self.passes = state, state.passes
        self._is_first = state.stream is None

    def save(self) -> dict[str, Any]:
        if self._loaded is not None or self._tracker is None:
            return saved.dump(self._loaded or saved.State())
        position, stream = self._tracker.handed(), self._link.inbox.description or self._stream
        state = saved.State(
            stream=stream.identity,
            producer_batch_size=stream.batch_size or 0,
            epoch=position.batch[0],
            batch=position.batch[1],
            offset=position.offset,
            steps=self._steps,
            passes=self.passes,
            had=position.had,
            checksums=(stream.first, position.checksum),
        )
        return saved.dump(state)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._abandon()
            self._link.close()

    def _check_usable(self) -> None:
        if self._closed:
            raise self._closed_error()
        if not self._link.inbox.connection.is_ours:
            raise GensocketError(
                "This Consumer belongs to the process that made it. Make a new one in the forked "
                "process, and do not put a Consumer inside a DataLoader."
            )
        if (seat := self._shard.seat()) != self._link.seat:
            self._abandon()
            self._link.attach(seat)

    def _check_current(self, reader: PassReader) -> None:
        if self._reader is not reader or not self._link.inbox.connection.is_ours:
            self._check_usable()
            raise GensocketError(
                "A newer pass over this Consumer has begun, which ended this one. "
                "Use a second Consumer for a second loop."
            )
        reader.check()

    def _closed_error(self) -> GensocketError:
        return GensocketError(f"This Consumer of stream {self.name!r} is closed. Make a new one.")

    def _cut(self, reading: Reading, stream: StreamInfo) -> Iterator[Step]:
        options, seat = self._options, self._link.seat
        is_whole = seat.world_size == 1 and lengths.takes_whole(options, seat, stream)
        if is_whole and reading.position[1] == 0:
            return reading.whole(copy=self._copy, drop_last=options.drop_last)
        return reading.cut(lengths.rows(options, stream), seat, options)

    def _finish(self, reader: PassReader) -> None:
        step, then = self._step, reader.tracker.batch
        self.passes, self._steps, self._is_first, self._step = self.passes + 1, 0, False, None
        reached, borrowed = (max(then, step.resting), step.borrowed) if step else (then, None)
        reader.stop(reached, then, True, borrowed)

    def _abandon(self) -> None:
        """End the pass under way, if any, where it is."""
        reader, step = self._reader, self._step
        self._reader = self._step = None
        if reader is None:
            return
        if step is None:
            reader.stop(None, None, False, None)
            return
        if self._began is not None:
            self._restart = self._after_break(step)
        then = self._restart.batch if self._restart else step.position[0]
        self._is_first = False
        reader.stop(step.resting, then, False, step.borrowed)

    def _after_break(self, step: Step) -> Position | None:
        """The next epoch, unless this was only a look at the first."""
        is_at_start = self._is_first and self._began == START
        if self._stream.spec.one_shot:
            return Position() if is_at_start and step.resting <= (0, 1) else None
        is_look = is_at_start and self._steps <= LOOK and self._link.is_fixed()
        return Position() if is_look else Position(((self._began or START)[0] + 1, 0))
