"""One pass: its records come in, from one server or from several in turn, and releases go out."""

import time
from typing import Any

import msgspec

from gensocket._base.errors import (
    ConsumerDropped,
    GensocketError,
    ProducerError,
    ProducerLost,
    UsageError,
)
from gensocket._client.inbox import thread_id
from gensocket._client.link import Link
from gensocket._client.state import UNCHECKED
from gensocket._client.tracker import Tracker
from gensocket._schedule.position import BatchId, Position, following
from gensocket._wire import protocol

_CHECK_INTERVAL = 0.05
_BRISK_STEP = 0.001
_BRISK_STEPS = 32
_SAVING = 0.0002
_MAX_DROPS = 1000
_STALE = (
    "Stream {!r} cannot keep to max_staleness={}. The published weights must have no NaNs, and its "
    "producer must call learner.latest() for each batch. The ranks of a job cannot drop a "
    "sequential source's stale samples, so give the producer the batch_size of all ranks together "
    "and publish once a step, or raise the bound."
)


class PassReader:
    tracker: Tracker
    """Once it has started."""

    def __init__(self, link: Link, position: Position, passes: int, *, is_loaded: bool) -> None:
        """It is to begin at `position`, after so many `passes`."""
        self._link = link
        self._passes = passes
        self._is_loaded = is_loaded
        self._pulls = link.options.on_lag == "skip"
        """The server then sends nothing until it is asked."""
        self._expected = position.batch, position.offset, position.checksum
        """Where the next record should be, with the checksum that a sequential source owes."""
        self._done = position.batch
        self._has_reconnected = False
        self._bound: Any = None
        self._drops = self._brisk_steps = 0
        self._checked = self._released = self._saved_at = 0.0
        self._stopped = self._is_sequential = self._says_waits = False

    def start(self, position: Position) -> None:
        """Wait until the pass has begun, and has a record."""
        link, is_free = self._link, position.begins_epoch
        # Otherwise the server, which knows this trainer, may move one in any order on.
        started = link.persist(lambda: self._ask(position, self._is_loaded or link.is_new, is_free))
        self.tracker = Tracker(position, started, link.describe().spec.samples)

    def next(self) -> tuple[protocol.Record, Any]:
        """The next record, and views of its batch. All before it must have been released."""
        record, views = self._link.persist(self._next)
        if self._is_sequential:
            self._verify(record)
        self.tracker.read.append(record)
        return self.fresh(record, views) if record.versions else (record, views)

    def fresh(
        self, record: protocol.Record, views: Any, used: int = 0
    ) -> tuple[protocol.Record, Any]:
        """The same, unless the rows after those `used` are too stale for this trainer.

        An indexed source then makes them again. Those of any other are dropped.
        """
        link, publisher = self._link, self._link.publisher
        if not (record.versions and publisher.is_stale(record.versions, self._bound)):
            self._drops = 0
            return record, views
        if not self._is_sequential and (new := link.persist(lambda: self._renew(record))):
            return new
        self._drops += 1
        if not self._is_sequential or self._drops == _MAX_DROPS or link.seat.world_size > 1:
            raise UsageError(_STALE.format(link.name, self._bound))
        publisher.dropped += record.count - used
        return msgspec.structs.replace(record, slot=None, count=0), None

    def release(self, batch: BatchId) -> None:
        """Let go of all before `batch`.

        A trainer whose steps all take under a millisecond would spend its time on messages, and the
        server's too, so it saves releases up for a moment while it has more batches to read.
        """
        inbox, self._done, self._released = self._link.inbox, batch, time.monotonic()
        self._saved_at = self._saved_at or self._released
        is_brisk = self._brisk_steps > _BRISK_STEPS and self._released - self._saved_at < _SAVING
        if not (is_brisk and inbox.records and inbox.is_alone):
            self._flush(waiting=False)

    def check(self) -> None:
        """Raise if the stream is over, even if batches are left. Called after every step."""
        now = time.monotonic()
        self._brisk_steps = self._brisk_steps + 1 if now - self._released < _BRISK_STEP else 0
        if now - self._checked >= _CHECK_INTERVAL:
            self._checked = now
            try:
                self._link.inbox.connection.check()
            except GensocketError as error:
                # The source's error is raised in its turn, after the batches before it.
                if not (isinstance(error, ProducerError) or self._link.can_recover(error)):
                    raise

    def stop(
        self,
        reached: BatchId | None,
        then: BatchId | None,
        finished: bool,
        borrowed: BatchId | None,
    ) -> None:
        inbox = self._link.inbox
        if not self._stopped and inbox.connection.is_ours:
            self._stopped = True
            reached = reached or self._done
            stop = protocol.Stop(inbox.number, reached, then or reached, finished, borrowed)
            inbox.connection.tell(stop)

    def _next(self) -> tuple[protocol.Record, Any]:
        link = self._link
        if link.is_new:
            self._ask(self.tracker.ahead(), True, False)
        self._wait()
        record = link.inbox.records.popleft()
        return record, None if record.slot is None else link.slots.views(record)

    def _renew(self, record: protocol.Record) -> tuple[protocol.Record, Any] | None:
        link, publisher = self._link, self._link.publisher
        publisher.catch_up(link.inbox.connection, link.describe().learner)
        new = link.inbox.question(protocol.Renew(record.id, publisher.id, record.samples))
        if new is None or publisher.is_stale(new.versions or {}, self._bound):
            return None
        kept = {name: getattr(record, name) for name in ("last", "start", "samples")}
        return msgspec.structs.replace(new, **kept), link.slots.views(new)

    def _ask(self, position: Position, is_foreign: bool, is_free: bool) -> protocol.Started:
        link = self._link
        stream = link.describe()
        spec, self._bound = stream.spec, stream.learner and stream.learner.max_staleness
        self._says_waits = self._pulls or spec.lead == 0
        link.publisher.catch_up(link.inbox.connection, stream.learner)
        wants_fresh = spec.endless and link.options.on_lag == "own_pace"
        exact = link.is_fixed() or (is_foreign and not (is_free or wants_fresh))
        self._has_reconnected |= link.is_new
        started = link.inbox.ask(position, exact, self._passes)
        link.is_new, link.has_started = False, True
        position = Position(started.moved_to) if started.moved_to else position
        self._expected = position.batch, position.offset, position.checksum
        self._done, self._is_sequential = position.batch, not spec.indexed
        self._wait()
        link.check_facts()
        return started

    def _verify(self, record: protocol.Record) -> None:
        """Raise unless a sequential source came to this record by the batches that the pass had."""
        batch, offset, ours = self._expected
        self._expected = following(record.id, record.last), 0, 0 if record.last else record.checksum
        if record.id != batch or (self._pulls and record.slot is None):
            return  # It has skipped.
        if record.before >= 0 and ours in (None, record.checksum if offset else record.before):
            return
        text = (
            f"This pass over stream {self._link.name!r} cannot be finished: its source gave other "
            "batches when it was iterated again. Serve an indexed source, or derive its order and "
            "its random numbers from the seed and the epoch."
        )
        if self._has_reconnected:
            raise self._link.fail(ProducerLost(text))
        raise UsageError(f"{text} {UNCHECKED}") if self._is_loaded else ConsumerDropped(text)

    def _wait(self) -> None:
        inbox = self._link.inbox
        if not inbox.records:
            if said := self._says_waits:
                self._flush(waiting=True)
            while not inbox.records:
                # Only a wait that lasts is reported, which keeps it off the fast path.
                if not inbox.read() and not said:
                    said = True
                    self._flush(waiting=True)

    def _flush(self, waiting: bool) -> None:
        inbox, self._saved_at = self._link.inbox, 0.0
        inbox.connection.tell(protocol.Release(inbox.number, self._done, waiting, thread_id()))
