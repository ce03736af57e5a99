"""A trainer's attachment to a stream, and the bookkeeping of its passes."""

import logging
from collections.abc import Generator, Iterator
from typing import Any

from gensocket._base.errors import GensocketError, UsageError
from gensocket._client import lengths
from gensocket._client import state as saved
from gensocket._client.inbox import PassReader
from gensocket._client.link import Link
from gensocket._client.passes import Losses, Reading, Step
from gensocket._client.progress import Progress
from gensocket._client.rejoin import RejoiningReader
from gensocket._client.shard import Shard
from gensocket._client.witness import Witness
from gensocket._schedule.members import Position, Resume, Terms
from gensocket._wire import protocol

log = logging.getLogger("gensocket")


class Session:
    def __init__(self, link: Link, terms: Terms, shard: Shard, *, copy: bool) -> None:
        self.name = link.name
        self.losses = Losses()
        self.state = saved.State()
        self._resuming = False
        self._link = link
        self._terms = terms
        self._shard = shard
        self._copy = copy
        self._witness = Witness()
        self._reader: PassReader | RejoiningReader | None = None
        self._step: Step | None = None
        self._progress: Progress | None = None
        self._closed = False
        with shard.attaching() as seat:
            link.attach(seat)

    def describe(self, *, fields: bool = False) -> protocol.Description:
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
        if self._terms.steps is not None:
            return self._terms.steps
        self.describe()  # It may find that this process has become a rank.
        return lengths.length(self._terms, self._link.seat, self.describe)

    def one_pass(self) -> Generator[Any, None, None]:
        self._check_usable()
        self._abandon()
        self._link.slots.settle()
        stream = self.describe()
        length = self.length()
        self._shard.check_together(stream.run)
        resume = self._resume(stream)
        reader = self._reader = self._new_reader(resume)
        try:
            started = reader.start()
            stream = self.describe()  # By now it knows the size of a batch.
            count = self._steps_done(started, resume)
            if self._terms.own_pace and stream.traits.cuts:
                reader.progress = self._track(stream, started, resume)
            losses = self.losses if self._terms.skip else None
            reading = Reading(reader, self._link.slots, started, stream, losses)
            steps = self._steps(reading, stream)
            step = next(steps, None)
            if step is None and not (self._terms.keep_tail or (started.resumed and count)):
                raise UsageError(
                    f"A pass over stream {self.name!r} holds too few samples for one batch. "
                    "Use a smaller batch_size or world size, or drop_last=False."
                )
            while step is not None:
                count += 1
                ahead = None
                if count == self._terms.steps:
                    step.final = True
                elif count == length and not step.final and self._copy:
                    # Callers that trust len() never ask again, so read past the remainder now.
                    ahead = next(steps, None)
                    step.final = ahead is None
                    step.position = reading.position if step.final else step.position
                self._step = step
                self._remember(stream, started, step.position, count)
                if step.final:
                    self._finish(stream, started, step.position)
                    yield step.batch
                    return
                yield step.batch
                self._check_current(reader)
                step = ahead or next(steps, None)
            self._finish(stream, started, reading.position)
        finally:
            if self._reader is reader:
                self._abandon()

    def load(self, state: saved.State) -> None:
        self._abandon()
        self.state, self._resuming, self._progress = state, True, None

    def save(self) -> dict[str, Any]:
        if self._progress is not None:
            self.state.had = self._progress.had()
        return saved.dump(self.state)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._abandon()
            self._link.close()

    def _new_reader(self, resume: Resume | None) -> PassReader | RejoiningReader:
        link = self._link
        if link.patience is None:
            return PassReader(link.inbox, link.slots, resume, pull=self._terms.skip)
        return RejoiningReader(link, resume, self._witness, self.state.passes, self._next_pass)

    def _next_pass(self) -> Resume | None:
        if self.state.stream is None or self._resuming:
            return None
        flows, had = self._flows(self._link.describe()), None
        if self._progress is not None:
            had = self._progress.had() if flows else self._progress.afresh()
        return saved.next_pass(self.state, flows, had)

    def _flows(self, stream: protocol.Description) -> bool:
        """Whether passes follow on from each other."""
        return stream.traits.endless or stream.traits.one_shot or self._terms.steps is not None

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

    def _check_current(self, reader: PassReader | RejoiningReader) -> None:
        if self._reader is not reader or not self._link.inbox.connection.is_ours:
            self._check_usable()
            raise GensocketError(
                "A newer pass over this Consumer has begun, which ended this one. "
                "Use a second Consumer for a second loop."
            )
        reader.check()

    def _closed_error(self) -> GensocketError:
        return GensocketError(f"This Consumer of stream {self.name!r} is closed. Make a new one.")

    def _steps(self, reading: Reading, stream: protocol.Description) -> Iterator[Step]:
        terms, seat = self._terms, self._link.seat
        is_whole = seat.world_size == 1 and lengths.takes_whole(terms, seat, stream)
        if is_whole and reading.position[1] == 0:
            return reading.whole(copy=self._copy, drop_last=terms.drop_last)
        return reading.cut(lengths.rows(terms, stream), seat, terms)

    def _resume(self, stream: protocol.Description) -> Resume | None:
        if not self._resuming or self.state.stream is None:
            return None
        resume = saved.as_resume(self.state, stream, self._terms.own_pace)
        if isinstance(resume, str):
            log.warning("Cannot resume stream %r: %s. Starting a new pass.", self.name, resume)
            self.state = saved.State()
            return None
        return resume

    def _track(
        self, stream: protocol.Description, started: protocol.Started, resume: Resume | None
    ) -> Progress:
        if self._progress is None:
            had = resume.had if resume and started.resumed else None
            self._progress = Progress(stream.traits.samples, had)
        self._progress.start(started.position)
        return self._progress

    def _steps_done(self, started: protocol.Started, resume: Resume | None) -> int:
        """How much of this pass was had before the state was saved."""
        if resume is None:
            return 0
        stream = self.describe()
        went_on = stream.traits.endless and started.position == resume.position
        if started.resumed or went_on:
            return self.state.steps if self.state.steps < (self._terms.steps or 2**62) else 0
        if not stream.traits.indexed and started.position == resume.position:
            return 0
        why = "other trainers are elsewhere" if stream.traits.indexed else "the source cannot seek"
        if self._terms.own_pace and stream.traits.indexed:
            why = "it was saved in mid-pass with another on_lag"
        log.warning("Cannot resume stream %r exactly: %s. Starting a new pass.", self.name, why)
        return 0

    def _remember(
        self,
        stream: protocol.Description,
        started: protocol.Started,
        position: Position,
        steps: int,
    ) -> None:
        state, (mark, offset) = self.state, position
        self._resuming, state.keeps_epoch = False, True
        state.stream, state.run = stream.identity, stream.run
        state.producer_batch_size = stream.batch_size or 0
        (state.epoch, state.batch), state.offset = mark, offset
        state.until, state.steps, state.had = started.until, steps, None
        if self._progress is not None:
            self._progress.reach(position)
        if self._reader is not None:
            state.cuts = saved.lineage_at(mark, started.until, self._reader.lineages)

    def _finish(
        self, stream: protocol.Description, started: protocol.Started, position: Position
    ) -> None:
        self._remember(stream, started, position, 0)
        self.state.until = None
        self.state.passes += 1
        if self._reader is not None:
            self._reader.stop(position, True, self._step.borrowed if self._step else None)

    def _abandon(self) -> None:
        """End the pass under way, if any, where it is."""
        reader, step, stream = self._reader, self._step, self._link.inbox.description
        self._reader = self._step = None
        if reader is None:
            return
        if step is None or stream is None:
            reader.stop(None, False, None)
            return
        # The rest of a half-used batch is kept only where passes follow on from each other.
        position = step.position if self._flows(stream) else (step.resting, 0)
        reader.stop(position, False, step.borrowed)
