"""A trainer's attachment to a stream, and the bookkeeping of its passes."""

import contextlib
import dataclasses
import logging
import os
import sys
import time
from collections.abc import Generator, Iterator
from typing import Any

from gensocket._base.errors import GensocketError, ProducerError, StreamEnded, UsageError
from gensocket._client import state as saved
from gensocket._client.inbox import Inbox, PassReader
from gensocket._client.passes import Losses, Reading, Step
from gensocket._client.progress import Progress
from gensocket._client.shard import Seat, Shard
from gensocket._client.slots import Slots, Target
from gensocket._schedule.members import Position, Resume, Terms
from gensocket._wire import protocol
from gensocket._wire.connection import Connection

log = logging.getLogger("gensocket")
_ATTACH_TIMEOUT = 30.0


class Session:
    def __init__(
        self,
        name: str,
        terms: Terms,
        shard: Shard,
        target: Target,
        *,
        copy: bool,
        timeout: float,
        label: str | None,
    ) -> None:
        self.name = name
        self.losses = Losses()
        self.state = saved.State()
        self._resuming = False
        self._label = (label or _label()).encode(errors="backslashreplace").decode()[:120]
        self._terms = terms
        self._shard = shard
        self._target = target
        self._copy = copy
        self._timeout = timeout
        self._reader: PassReader | None = None
        self._step: Step | None = None
        self._progress: Progress | None = None
        self._closed = False
        with shard.attaching() as seat:
            self._attach(seat)

    def describe(self, *, fields: bool = False) -> protocol.Description:
        if not self._closed:
            self._check_usable()
        elif self._inbox.description is None:
            raise self._closed_error()
        else:
            return self._inbox.description
        return self._inbox.describe(fields=fields)

    def length(self) -> int | None:
        """Batches in a whole pass, if that is known."""
        terms = self._terms
        if terms.steps is not None:
            return terms.steps
        stream = self.describe()
        rank, world_size = self._seat.rank, self._seat.world_size
        if world_size == 1 and terms.step_size is None and not terms.drop_last:
            return stream.batches
        if stream.size is None and stream.batches is None:
            return None
        if stream.batch_size is None or (world_size > 1 and self._is_own_size(stream)):
            stream = self.describe(fields=True)
        if self._takes_whole(stream) and stream.batches is not None:
            if terms.drop_last and stream.size is None and stream.batches % world_size == 0:
                return None  # The last step depends on whether the last batch is short.
            is_short = terms.drop_last and (stream.size or 0) % self._rows(stream) > 0
            full, rest = divmod(stream.batches - is_short, world_size)
            return full + (terms.keep_tail and rank < rest)
        if stream.size is None:
            return None
        full, rest = divmod(stream.size, self._rows(stream) * world_size)
        return full + (
            rank < rest if terms.keep_tail else rest >= world_size and not terms.drop_last
        )

    def one_pass(self) -> Generator[Any, None, None]:
        self._check_usable()
        self._abandon()
        self._slots.settle()
        stream = self.describe()
        length = self.length()
        self._shard.check_together(stream.run)
        resume = self._resume(stream)
        reader = self._reader = PassReader(self._inbox, resume, pull=self._terms.skip)
        try:
            started = reader.start()
            stream = self.describe()  # By now it knows the size of a batch.
            count = self._steps_done(started, resume)
            if self._terms.own_pace and stream.traits.cuts:
                reader.progress = self._track(stream, started, resume)
            losses = self.losses if self._terms.skip else None
            reading = Reading(reader, self._slots, started, stream, losses)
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
            self._inbox.connection.close()
            self._slots.close()

    def _attach(self, seat: Seat) -> None:
        terms = dataclasses.replace(self._terms, job=seat.job, world_size=seat.world_size)
        deadline = time.monotonic() + self._timeout
        while True:
            connection = Connection(self.name, self._timeout)
            try:
                # A failed source is reported where a DataLoader would report it: on first use.
                with contextlib.suppress(ProducerError):
                    attach = protocol.Attach(self._label, terms, seat.rank)
                    connection.request(
                        attach, protocol.Attached, max(self._timeout, _ATTACH_TIMEOUT)
                    )
                break
            except BaseException as error:
                connection.close()
                # That server was on its way out, and another may follow.
                if not isinstance(error, StreamEnded) or time.monotonic() > deadline:
                    raise
        self._seat, self._inbox, self._slots = (
            seat,
            Inbox(connection),
            Slots(connection, self._target),
        )

    def _check_usable(self) -> None:
        if self._closed:
            raise self._closed_error()
        if not self._inbox.connection.is_ours:
            raise GensocketError(
                "This Consumer belongs to the process that made it. Make a new one in the forked "
                "process, and do not put a Consumer inside a DataLoader."
            )
        if (seat := self._shard.seat()) != self._seat:
            old = self._inbox.connection
            self._abandon()
            self._attach(seat)
            old.close()

    def _check_current(self, reader: PassReader) -> None:
        if self._reader is not reader or not self._inbox.connection.is_ours:
            self._check_usable()
            raise GensocketError(
                "A newer pass over this Consumer has begun, which ended this one. "
                "Use a second Consumer for a second loop."
            )
        reader.check()

    def _closed_error(self) -> GensocketError:
        return GensocketError(f"This Consumer of stream {self.name!r} is closed. Make a new one.")

    def _rows(self, stream: protocol.Description) -> int:
        return self._terms.step_size or stream.batch_size or 1

    def _is_own_size(self, stream: protocol.Description) -> bool:
        return self._terms.step_size in (None, stream.batch_size)

    def _takes_whole(self, stream: protocol.Description) -> bool:
        """Whether no batch is cut or joined. Otherwise some may be, as behind a skipped sample."""
        if not self._is_own_size(stream) or self._seat.world_size > 1:
            return self._is_own_size(stream) and stream.whole
        if_even = stream.size and -(-stream.size // self._rows(stream))
        is_uneven = stream.batches not in (None, if_even)
        return self._terms.step_size is None or stream.whole or is_uneven

    def _steps(self, reading: Reading, stream: protocol.Description) -> Iterator[Step]:
        terms, seat = self._terms, self._seat
        if seat.world_size == 1 and self._takes_whole(stream) and reading.position[1] == 0:
            return reading.whole(copy=self._copy, drop_last=terms.drop_last)
        return reading.cut(self.state.lists, self._rows(stream), seat, terms)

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
        self._resuming = False
        state.stream, state.run = stream.identity, stream.run
        state.producer_batch_size = stream.batch_size or 0
        (state.epoch, state.batch), state.offset = mark, offset
        state.lists = stream.lists or state.lists
        state.until, state.steps, state.had = started.until, steps, None
        if self._progress is not None:
            self._progress.reach(position)
        state.cuts = saved.lineage_at(mark, started.until, self._inbox.lineages)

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
        reader, step, stream = self._reader, self._step, self._inbox.description
        self._reader = self._step = None
        if reader is None:
            return
        if step is None or stream is None:
            reader.stop(None, False, None)
            return
        # The rest of a half-used batch is kept only where passes follow on from each other.
        flows = stream.traits.endless or stream.traits.one_shot or self._terms.steps is not None
        reader.stop(step.position if flows else (step.resting, 0), False, step.borrowed)


def _label() -> str:
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    script = os.path.basename(sys.argv[0]) if sys.argv and sys.argv[0] not in ("", "-c") else ""
    return spec.name.removesuffix(".__main__") if spec else script or "python"
