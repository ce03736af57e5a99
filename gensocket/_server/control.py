"""The control thread: it turns messages into scheduler events, and actions into messages."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from gensocket._base.checks import one_line
from gensocket._base.limits import MAX_TRAINERS
from gensocket._memory.block import Block
from gensocket._memory.pool import Stored
from gensocket._schedule.group import Entry
from gensocket._schedule.jobs import Action, Deliver, Dismiss, Ending, Notice, Start
from gensocket._schedule.position import START
from gensocket._server.produce import explain
from gensocket._server.publishers import Publisher
from gensocket._server.status import Reporter, Trainer, publishers
from gensocket._server.stream import Meter, Stream
from gensocket._wire import protocol
from gensocket._wire.listener import Client, Listener

log = logging.getLogger("gensocket")
_MOMENT = 0.001
_TICK = 0.1
_ADDRESS_CHECK = 2.0
_LINGER = 10.0
_LINGER_UNMADE = 2.0


class Control:
    def __init__(self, stream: Stream, *, exit_on_failure: bool) -> None:
        self.error: BaseException | None = None
        self._stream = stream
        self._scheduler = stream.scheduler
        self._exit_on_failure = exit_on_failure
        self._listener = Listener(stream.options.name, stream.fileno())
        self._trainers: dict[Client, Trainer] = {}
        self._peeks: dict[Client, int] = {}
        """The samples that each waits for."""
        self._peeked: dict[Client, list[Stored]] = {}
        self._copier = ThreadPoolExecutor(1, "gensocket-copies")
        self._reporter = Reporter(stream)
        self._described: protocol.StreamInfo | None = None
        self._ticked = self._occupied = self._checked = time.monotonic()
        self._failed: float | None = None
        self._told = 0

    def run(self) -> None:
        ending: tuple[Ending, str] = ("stopped", "Its server was stopped.")
        try:
            while not self._stream.stopping and not self._step():
                pass
            if self._scheduler.failure is not None:
                ending = ("failed", self._scheduler.failure)
            elif self._scheduler.finished:
                ending = ("ended", "Its server has served all of its epochs, and has exited.")
        except Exception as error:
            self.error = error
            ending = ("failed", explain(error))
        finally:
            self._stream.stop()
            self._listener.close(*ending)
            self._copier.shutdown(cancel_futures=True)
            with self._stream.lock:
                for client in [*self._trainers, *self._peeked]:
                    self._forget(client)
            self._stream.weights.clear()

    def status(self) -> dict[str, Any]:
        """Safe to call from any thread."""
        with self._stream.lock:
            return self._reporter.status(time.monotonic())

    def _step(self) -> bool:
        """Handle what has come in. Returns whether the server's work is over."""
        stream, scheduler, listener = self._stream, self._scheduler, self._listener
        timed = listener.clients or self._failed or stream.options.idle_exit is not None
        news = listener.poll(_MOMENT if stream.will_look else _TICK if timed else _ADDRESS_CHECK)
        now = time.monotonic()
        notices: list[Action] = []
        if ticks := now - self._ticked >= _TICK:
            listener.reap()
            if now - self._checked >= _ADDRESS_CHECK:
                self._checked = now
                listener.keep_address()
        with stream.lock:
            if stream.stopping:  # A signal may have left the scheduler half changed.
                return True
            stream.is_rung = False
            if stream.description is not self._described:
                self._described = stream.description
                listener.send(self._described, *self._trainers)
            for client, message, fds in news:
                self._handle(client, message, fds, now)
            while stream.errands:
                stream.errands.popleft()()
            while scheduler.failure and stream.questions:
                self._refuse(stream.questions.popleft()[0], scheduler.failure, "failed")
            if self._peeks:
                self._answer_peeks()
            if ticks:
                elapsed, self._ticked = min(now - self._ticked, 1.0), now
                scheduler.tick(elapsed)
                notices += self._reporter.tick(elapsed)
            actions = scheduler.advance(now)
            if is_hungry := scheduler.hungry():
                stream.nudge()
            is_busy = (is_hungry or scheduler.task) and (news or actions)
            stream.will_look = stream.is_quick and bool(is_busy)
            over = self._is_over(now)
        for action in actions + notices:
            self._act(action, now)
        return over

    def _is_over(self, now: float) -> bool:
        scheduler, options = self._scheduler, self._stream.options
        if self._trainers or self._peeks or self._peeked or self._described is None:
            self._occupied = now
        elif options.idle_exit is not None and now - self._occupied >= options.idle_exit:
            return True
        if scheduler.failure is None:
            return scheduler.finished
        if self._failed is None:
            self._failed = now
            if self._exit_on_failure:
                log.error("The source failed: %s", one_line(scheduler.failure.splitlines()[-1]))
        if not self._exit_on_failure or any(g.jobs and g.unread() for g in scheduler.groups):
            return False
        # Trainers that were started with the server deserve the error, not a missing stream.
        linger = _LINGER if self._stream.made.total else _LINGER_UNMADE
        all_told = self._told >= options.min_consumers and not scheduler.jobs
        return (all_told and options.idle_exit is None) or now - self._failed >= linger

    def _handle(self, client: Client, message: Any, fds: Sequence[int], now: float) -> None:
        trainer, scheduler = self._trainers.get(client), self._scheduler
        match message:
            case protocol.Release(number, batch, waiting, thread) if trainer:
                if number == trainer.number:
                    scheduler.release(trainer, batch, now, waiting, thread)
            case protocol.Ask(number, position) if trainer and self._can_answer(message):
                if number > trainer.number:  # Otherwise its `Stop` has overtaken it.
                    trainer.number = number
                    facts = message.exact, message.passes, message.thread
                    scheduler.ask(trainer, now, position, *facts)
            case protocol.Stop(number, reached, then, finished, borrowed) if trainer:
                trainer.number = number
                scheduler.stop(trainer, reached, then, finished, borrowed)
            case protocol.Publish() if trainer and self._stream.learner:
                try:
                    trainer.publisher.take(message, fds)
                except Exception as error:  # It is this trainer's trouble alone.
                    self._refuse(client, f"Its server cannot map the published weights: {error!r}")
            case _ if not client.is_open:
                self._forget(client)
            case _ if isinstance(message, protocol.Question) and self._can_answer(message):
                self._stream.questions.append((client, message, self._listener.send))
                self._stream.nudge()
            case protocol.Fetch():
                self._fetch(client, message)
            case protocol.Attach() if not trainer:
                self._attach(client, message, now)
            case protocol.Peek(samples) if client not in self._peeked:
                self._peeks[client] = samples
            case protocol.Query():
                self._listener.send(protocol.Report(self._reporter.status(now)), client)
            case _:
                self._refuse(client, "Unexpected message.")

    def _can_answer(self, message: Any) -> bool:
        spec = self._scheduler.spec
        if isinstance(message, protocol.Ask):
            return self._described is not None and message.position.fits(spec)
        if isinstance(message, protocol.Remake):
            return spec.seeks
        if isinstance(message, protocol.Renew):
            return spec.indexed
        (epoch, number), firsts = message.batch, [first for first, _ in message.cuts]
        is_a_pass = number >= 0 and message.batch < message.until <= (epoch + 1, number)
        return spec.indexed and not spec.endless and is_a_pass and min([1, *firsts]) > 0

    def _attach(self, client: Client, message: protocol.Attach, now: float) -> None:
        if len(self._trainers) >= MAX_TRAINERS:
            text = f"It has {MAX_TRAINERS} trainers, which is the limit. Serve a second stream."
            return self._refuse(client, text)
        options, pid = message.options, client.peer.pid
        label = f"{one_line(message.label)} (pid {pid})"
        job = label if options.job is None else f"job {one_line(options.job)}"
        trainer = Trainer(label, client, pid, Meter(now), Publisher(self._stream.weights))
        if refusal := self._scheduler.attach(trainer, job, options, message.rank):
            return self._refuse(client, refusal)
        self._trainers[client] = trainer
        self._listener.send(protocol.Attached(), client)
        if self._described is not None:
            self._listener.send(self._described, client)
        log.info("%s joined; %d attached.", label, len(self._trainers))

    def _refuse(self, client: Client, text: str, ending: Ending = "refused") -> None:
        self._listener.disconnect(client, ending, text)
        self._forget(client)

    def _forget(self, client: Client) -> None:
        self._peeks.pop(client, None)
        for stored in self._peeked.pop(client, ()):
            stored.keepers -= 1
        if (trainer := self._trainers.pop(client, None)) is not None:
            trainer.publisher.forget()
            if trainer in self._scheduler.ranks:  # It may have gone with its job.
                self._scheduler.detach(trainer)
            log.info("%s left; %d attached.", trainer.label, len(self._trainers))
        if not self._peeked and all(t.transport != "host-copy" for t in self._trainers.values()):
            self._stream.pool.drop_host_copies()

    def _answer_peeks(self) -> None:
        stream, info = self._stream, self._described.info if self._described else {}
        for client, samples in list(self._peeks.items()):
            if "fields" in info and (kept := stream.pool.keep_newest(samples)):
                if stream.first is not None:
                    kept.append(stream.first)
                    info = info | {"publishers": publishers(self._trainers.values())}
                records = [protocol.Record(START, False, 0, 0, 0, *one.place) for one in kept]
                first = records.pop() if stream.first else None
                self._listener.send(protocol.Peeked(records, first, info), client)
                self._peeked[client] = kept
                del self._peeks[client]
            elif self._scheduler.failure is not None:
                self._refuse(client, self._scheduler.failure, "failed")

    def _fetch(self, client: Client, message: protocol.Fetch) -> None:
        pool = self._stream.pool
        with pool.lock:
            batches = self._peeked.get(client) or list(pool.intact.values())
        found = ((s, b, r) for s in batches for b, r in zip(s.blocks, s.regions, strict=True))
        if (match := next((one for one in found if one[1].id == message.block), None)) is None:
            return self._refuse(client, "It asked for a block that it was not told of.")
        stored, block, region = match
        if (trainer := self._trainers.get(client)) is not None:
            trainer.note_transport(region.on_gpu, message.host_copy)
        if message.host_copy and region.on_gpu:
            self._copier.submit(self._copy, client, stored, block)
        else:
            self._hand_over(client, block)

    def _copy(self, client: Client, stored: Stored, block: Block) -> None:
        """On a thread of its own, so that no trainer waits for another's copy."""
        try:
            errand = partial(self._hand_over, client, self._stream.pool.host_copy(stored, block))
        except Exception as error:
            errand = partial(self._refuse, client, f"It cannot copy a batch: {error!r}")
        with self._stream.lock:
            self._stream.ring(errand)

    def _hand_over(self, client: Client, block: Block) -> None:
        self._listener.send(protocol.Handover(block.id, block.size), client, block=block)

    def _act(self, action: Action, now: float) -> None:
        match action:
            case Deliver(trainers, entries):
                records = [self._record(entry) for entry in entries]
                count = sum(record.count for record in records)
                for trainer in trainers:
                    trainer.meter.add(count, now)
                ready = protocol.Ready(records, len(self._scheduler.groups) == 1)
                self._listener.send(ready, *[trainer.client for trainer in trainers])
            case Start(trainer, moved_to, is_drawn):
                started = protocol.Started(trainer.number, moved_to, is_drawn)
                self._listener.send(started, trainer.client)
            case Dismiss(trainer, ending, text):
                self._told += ending == "failed"
                self._refuse(trainer.client, text, ending)
            case Notice(trainers, text):
                log.warning("%s", text)
                self._listener.send(protocol.Warn(text), *[trainer.client for trainer in trainers])

    def _record(self, entry: Entry) -> protocol.Record:
        batch, head = entry.batch, (entry.id, entry.last, entry.before, entry.checksum)
        if batch.payload is None:
            return protocol.Record(*head, self._stream.epoch_size or 0)
        if not self._scheduler.spec.draws:
            return protocol.Record(*head, *batch.payload)
        start = entry.id[1] * self._scheduler.spec.batch_size
        return protocol.Record(*head, start, *batch.payload[1:], batch.samples.tobytes())  # type: ignore[call-arg]
