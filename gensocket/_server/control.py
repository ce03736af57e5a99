"""The control thread: it turns messages into scheduler events, and actions into messages."""

import itertools
import logging
import time
from functools import partial
from typing import Any

import msgspec

from gensocket._base.checks import one_line
from gensocket._base.limits import MAX_TRAINERS
from gensocket._memory.block import Block
from gensocket._schedule.group import Entry
from gensocket._schedule.jobs import Action, Deliver, Dismiss, Ending, Notice, Start
from gensocket._schedule.position import Position
from gensocket._server.copies import CopyThread
from gensocket._server.peeks import Peeks
from gensocket._server.produce import explain
from gensocket._server.publishers import Publisher
from gensocket._server.status import Reporter, Trainer
from gensocket._server.stream import Meter, Stream
from gensocket._wire import protocol
from gensocket._wire.listener import Client, Listener

log = logging.getLogger("gensocket")
_TICK = 0.1
_ADDRESS_CHECK = 2.0
_MAX_POSITION = 2**30
_LINGER = 10.0
_LINGER_UNMADE = 2.0


class Control:
    def __init__(self, stream: Stream, *, exit_on_failure: bool) -> None:
        self.error: BaseException | None = None
        self._stream = stream
        self._scheduler = stream.scheduler
        self._exit_on_failure = exit_on_failure
        self._listener = Listener(stream.options.name, stream.fileno())
        self._trainers: dict[int, Trainer] = {}
        self._by_client: dict[Client, Trainer] = {}
        self._peeks = Peeks(stream, self._listener)
        self._host_thread = CopyThread(stream)
        self._ids = itertools.count()
        self._reporter = Reporter(stream, self._trainers)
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
            self._peeks.close()
            self._host_thread.close()
            self._trainers.clear()
            self._by_client.clear()
            self._stream.weights.clear()

    def status(self) -> dict[str, Any]:
        """Safe to call from any thread."""
        with self._stream.lock:
            return self._reporter.status(time.monotonic())

    def _step(self) -> bool:
        """Handle what has come in. Returns whether the server's work is over."""
        stream = self._stream
        timed = self._listener.clients or self._failed or stream.options.idle_exit is not None
        for client, message in self._listener.poll(_TICK if timed else _ADDRESS_CHECK):
            self._handle(client, message)
        now = time.monotonic()
        notices: list[Action] = []
        if ticks := now - self._ticked >= _TICK:
            for client, message in self._listener.reap():
                self._handle(client, message)
            if now - self._checked >= _ADDRESS_CHECK:
                self._checked = now
                self._listener.keep_address()
        with stream.lock:
            stream.answer()
            if ticks:
                elapsed, self._ticked = min(now - self._ticked, 1.0), now
                self._scheduler.tick(elapsed)
                notices += self._reporter.tick(elapsed)
            actions = self._scheduler.advance(now)
            if self._scheduler.hungry():
                stream.nudge()
            over = self._is_over(now)
        if stream.description is not self._described:
            self._described = stream.description
            self._listener.send(self._described, *self._by_client)
        while stream.answers:
            client, value = stream.answers.popleft()
            self._listener.send(protocol.Answer(value), client)
        while (failure := self._scheduler.failure) and stream.questions:
            self._listener.disconnect(client := stream.questions.popleft()[0], "failed", failure)
            self._handle(client, None)
        for action in actions + notices:
            self._act(action, now)
        self._host_thread.finish()
        if self._peeks:
            self._peeks.advance()
        return over

    def _is_over(self, now: float) -> bool:
        scheduler, options = self._scheduler, self._stream.options
        if self._trainers or self._peeks or self._described is None:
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

    def _handle(self, client: Client, message: Any) -> None:
        trainer, now = self._by_client.get(client), time.monotonic()
        match message:
            case protocol.Release(number, batch, waiting, thread) if trainer:
                if number == trainer.number:
                    with self._stream.lock:
                        self._scheduler.release(trainer.id, batch, now, waiting, thread)
            case protocol.Ask() if trainer and (position := self._position(trainer, message)):
                trainer.number = message.number
                with self._stream.lock:
                    facts = position, message.exact, message.passes, message.thread
                    self._scheduler.ask(trainer.id, now, *facts)
            case protocol.Part(data) if trainer and len(trainer.parts) < _MAX_POSITION:
                trainer.parts += data
            case protocol.Stop(reached, then, finished, borrowed) if trainer:
                with self._stream.lock:
                    self._scheduler.stop(trainer.id, reached, then, finished, borrowed)
            case protocol.Publish() if trainer and self._stream.learner:
                self._take_weights(trainer, message)
            case protocol.Renew(batch, publisher, end) if trainer and self._scheduler.spec.indexed:
                samples, trainer.parts = bytes(trainer.parts + end), bytearray()
                self._stream.questions.append((client, protocol.Renew(batch, publisher, samples)))
                self._stream.nudge()
            case protocol.Remake() | protocol.Uncut() if trainer and self._can_answer(message):
                self._stream.questions.append((client, message))
                self._stream.nudge()
            case protocol.Fetch() if client in self._peeks.ready:
                self._peeks.hand_over(client)
            case protocol.Fetch() if trainer:
                self._fetch(trainer, message)
            case protocol.Attach() if not trainer:
                self._attach(client, message, now)
            case protocol.Peek(samples):
                self._peeks.waiting[client] = samples
            case protocol.Query():
                self._listener.send(protocol.Report(self.status()), client)
            case _:
                self._listener.disconnect(
                    client, "refused" if message else None, "Unexpected message."
                )
                self._peeks.forget(client)
                if trainer:
                    self._forget(trainer)
                    self._detach(trainer)

    def _position(self, trainer: Trainer, ask: protocol.Ask) -> Position | None:
        data, trainer.parts = trainer.parts + ask.position, bytearray()
        try:
            position = msgspec.msgpack.decode(data, type=Position)
        except msgspec.DecodeError:
            return None
        return position if self._described and position.fits(self._described.spec) else None

    def _take_weights(self, trainer: Trainer, message: protocol.Publish) -> None:
        try:
            trainer.publisher.take(message, trainer.client.fds)
        except Exception as error:  # It is this trainer's trouble alone.
            text = f"Its server cannot map the published weights: {error!r}"
            self._listener.disconnect(trainer.client, "refused", text)
            self._handle(trainer.client, None)

    def _can_answer(self, message: protocol.Remake | protocol.Uncut) -> bool:
        spec = self._scheduler.spec
        if isinstance(message, protocol.Remake):
            return spec.seeks
        (epoch, number), firsts = message.batch, [first for first, _ in message.cuts]
        is_a_pass = number >= 0 and message.batch < message.until <= (epoch + 1, number)
        return spec.indexed and not spec.endless and is_a_pass and min([1, *firsts]) > 0

    def _attach(self, client: Client, message: protocol.Attach, now: float) -> None:
        if len(self._trainers) >= MAX_TRAINERS:
            text = f"It has {MAX_TRAINERS} trainers, which is the limit. Serve a second stream."
            self._listener.disconnect(client, "refused", text)
            return
        id, options, pid = next(self._ids), message.options, client.peer.pid
        label = f"{one_line(message.label)} (pid {pid})"
        job = label if options.job is None else f"job {one_line(options.job)}"
        with self._stream.lock:
            refusal = self._scheduler.attach(id, job, options, message.rank)
        if refusal is not None:
            self._listener.disconnect(client, "refused", refusal)
            return
        trainer = Trainer(id, label, client, pid, Meter(now), Publisher(self._stream.weights))
        self._trainers[id] = self._by_client[client] = trainer
        self._listener.send(protocol.Attached(), client)
        if self._described is not None:
            self._listener.send(self._described, client)
        log.info("%s joined; %d attached.", label, len(self._trainers))

    def _detach(self, trainer: Trainer) -> None:
        with self._stream.lock:
            if trainer.id in self._scheduler.ranks:  # It may have gone with its job.
                self._scheduler.detach(trainer.id)

    def _forget(self, trainer: Trainer) -> None:
        del self._trainers[trainer.id], self._by_client[trainer.client]
        trainer.publisher.forget()
        if all(other.transport != "host-copy" for other in self._trainers.values()):
            self._stream.pool.drop_host_copies()
        log.info("%s left; %d attached.", trainer.label, len(self._trainers))

    def _fetch(self, trainer: Trainer, message: protocol.Fetch) -> None:
        pool = self._stream.pool
        with pool.lock:
            batches = list(pool.intact.values())
        found = ((s, b, r) for s in batches for b, r in zip(s.blocks, s.regions, strict=True))
        match = next((match for match in found if match[1].id == message.block), None)
        if match is None:
            self._handle(trainer.client, "a block that it was not told of")
            return
        stored, block, region = match
        transport = "cuda-ipc" if region.on_gpu else trainer.transport or "shm"
        if message.host_copy and region.on_gpu:
            transport = "host-copy"
        if transport != trainer.transport:
            trainer.transport = transport
            if transport == "host-copy":
                log.warning("%s does not map this GPU, so it reads a host copy.", trainer.label)
            elif transport == "cuda-ipc":
                log.info("%s reads by CUDA IPC.", trainer.label)
        if message.host_copy and region.on_gpu:
            copy = partial(pool.host_copy, stored, block)
            self._host_thread.submit(copy, lambda made: self._hand_over(trainer, made.result()))
        else:
            self._hand_over(trainer, block)

    def _hand_over(self, trainer: Trainer, block: Block) -> None:
        if block.fd is not None and trainer.client.is_open:
            handover = protocol.Handover(block.id, block.size)
            self._listener.hand_over(trainer.client, handover, block.fd)

    def _act(self, action: Action, now: float) -> None:
        trainers = self._trainers
        match action:
            case Deliver(ranks, entries):
                records = [self._record(entry) for entry in entries]
                count = sum(record.count for record in records)
                told = [trainers[id] for id in ranks if id in trainers]
                for trainer in told:
                    trainer.meter.add(count, now)
                self._listener.send(protocol.Ready(records), *[trainer.client for trainer in told])
            case Start(id, moved_to, is_drawn) if id in trainers:
                started = protocol.Started(trainers[id].number, moved_to, is_drawn)
                self._listener.send(started, trainers[id].client)
            case Dismiss(id, ending, text) if id in trainers:
                self._told += ending == "failed"
                self._listener.disconnect(trainers[id].client, ending, text)
                self._forget(trainers[id])
            case Notice(ranks, text):
                log.warning("%s", text)
                clients = (trainers[id].client for id in ranks if id in trainers)
                self._listener.send(protocol.Warn(text), *clients)

    def _record(self, entry: Entry) -> protocol.Record:
        batch, head = entry.batch, (entry.id, entry.last, entry.before, entry.checksum)
        if batch.payload is None:
            return protocol.Record(*head, self._stream.epoch_size or 0)
        start, *place = batch.payload[0]
        if not self._scheduler.spec.draws:
            return protocol.Record(*head, start, *place)
        start = entry.id[1] * self._scheduler.spec.batch_size
        return protocol.Record(*head, start, *place, batch.samples.tobytes())  # type: ignore[call-arg]
