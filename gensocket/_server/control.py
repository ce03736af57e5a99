"""The control thread: it turns messages into scheduler events, and actions into messages."""

import contextlib
import itertools
import logging
import time
from functools import partial
from typing import Any

import msgspec
import numpy as np

from gensocket._base.checks import one_line
from gensocket._base.limits import MAX_TRAINERS
from gensocket._memory.block import Block
from gensocket._schedule.members import (
    Action,
    Deliver,
    Dismiss,
    Ending,
    Notice,
    Resume,
    Start,
)
from gensocket._server.copies import CopyThread
from gensocket._server.ledgers import Ledgers, started
from gensocket._server.peeks import Peeks
from gensocket._server.produce import explain
from gensocket._server.status import Reporter, Trainer
from gensocket._server.stream import Meter, Stream
from gensocket._wire import ledger, protocol
from gensocket._wire.listener import Client, Listener

log = logging.getLogger("gensocket")
_TICK = 0.1
_ADDRESS_CHECK = 2.0
_MAX_SAVED = 2**30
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
        self._ledgers = Ledgers()
        self._peeks = Peeks(stream, self._listener)
        self._host_thread = CopyThread(stream)
        self._ids = itertools.count()
        self._reporter = Reporter(stream, self._trainers)
        self._described: protocol.Description | None = None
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
            self._ledgers.close()
            self._trainers.clear()
            self._by_client.clear()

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
            if self._scheduler.has_task():
                stream.nudge()
            over = self._is_over(now)
        if stream.description is not self._described:
            self._described = stream.description
            for trainer in self._trainers.values():
                self._listener.send(trainer.client, self._described)
        self._ledgers.write(actions, self._trainers)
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
        head = scheduler.window.head
        if self._failed is None:
            self._failed = now
            if self._exit_on_failure:
                log.error("The source failed: %s", one_line(scheduler.failure.splitlines()[-1]))
        if not self._exit_on_failure or any(m.has_unread(head) for m in scheduler.members):
            return False
        # Trainers that were started with the server deserve the error, not a missing stream.
        linger = _LINGER if self._stream.made.total else _LINGER_UNMADE
        all_told = self._told >= options.min_consumers and not scheduler.members
        return (all_told and options.idle_exit is None) or now - self._failed >= linger

    def _handle(self, client: Client, message: Any) -> None:
        trainer, now = self._by_client.get(client), time.monotonic()
        match message:
            case protocol.Release(number, mark, waiting, thread) if trainer:
                if number == trainer.number:
                    with self._stream.lock:
                        self._scheduler.release(trainer.id, mark, now, waiting, thread)
            case protocol.Ask(number, resume, thread) if trainer and self._fits(resume):
                trainer.number, trainer.epoch = number, None
                if trainer.saved:
                    with contextlib.suppress(msgspec.DecodeError):  # It is then not resumed.
                        saved = msgspec.msgpack.decode(trainer.saved, type=Resume)
                        resume = saved if self._fits(saved) else None
                trainer.saved.clear()
                with self._stream.lock:
                    self._scheduler.ask(trainer.id, now, resume, thread)
            case protocol.Saved(part) if trainer and len(trainer.saved) < _MAX_SAVED:
                trainer.saved += part
            case protocol.Stop(position, finished, borrowed) if trainer:
                with self._stream.lock:
                    self._scheduler.stop(trainer.id, position, finished, borrowed)
            case protocol.Fetch() if client in self._peeks.ready:
                self._peeks.hand_over(client)
            case protocol.Fetch(ledger.BLOCK) if trainer:
                self._lend_ledger(trainer)
            case protocol.Fetch() if trainer:
                self._fetch(trainer, message)
            case protocol.Attach() if not trainer:
                self._attach(client, message, now)
            case protocol.Peek(samples):
                self._peeks.waiting[client] = samples
            case protocol.Query():
                self._listener.send(client, protocol.Report(self.status()))
            case _:
                self._listener.disconnect(
                    client, "refused" if message else None, "Unexpected message."
                )
                self._peeks.forget(client)
                if trainer:
                    self._forget(trainer)
                    self._detach(trainer)

    def _fits(self, resume: Resume | None) -> bool:
        stream = self._described
        if resume is None or stream is None:
            return resume is None
        return not stream.traits.indexed or resume.fits(stream.batches)

    def _attach(self, client: Client, message: protocol.Attach, now: float) -> None:
        if len(self._trainers) >= MAX_TRAINERS:
            text = f"It has {MAX_TRAINERS} trainers, which is the limit. Serve a second stream."
            self._listener.disconnect(client, "refused", text)
            return
        id, terms, pid = next(self._ids), message.terms, client.peer.pid
        label = f"{one_line(message.label)} (pid {pid})"
        member = label if terms.job is None else f"job {one_line(terms.job)}"
        with self._stream.lock:
            refusal = self._scheduler.attach(id, member, terms, message.rank)
        if refusal is not None:
            self._listener.disconnect(client, "refused", refusal)
            return
        trainer = Trainer(id, label, client, pid, Meter(now), terms.own_pace)
        self._trainers[id] = self._by_client[client] = trainer
        self._listener.send(client, protocol.Attached())
        if self._described is not None:
            self._listener.send(client, self._described)
        log.info("%s joined; %d attached.", label, len(self._trainers))

    def _detach(self, trainer: Trainer) -> None:
        with self._stream.lock:
            if trainer.id in self._scheduler.readers:  # It may have gone with its job.
                self._scheduler.detach(trainer.id)

    def _forget(self, trainer: Trainer) -> None:
        del self._trainers[trainer.id], self._by_client[trainer.client]
        self._ledgers.forget(trainer.id)
        if all(other.transport != "host-copy" for other in self._trainers.values()):
            self._stream.pool.drop_host_copies()
        log.info("%s left; %d attached.", trainer.label, len(self._trainers))

    def _lend_ledger(self, trainer: Trainer) -> None:
        if (reader := self._scheduler.readers.get(trainer.id)) is not None:
            fd = self._ledgers.open(trainer.id, reader.member)
            self._listener.hand_over(trainer.client, protocol.Handover(ledger.BLOCK, 0), fd)

    def _fetch(self, trainer: Trainer, message: protocol.Fetch) -> None:
        pool = self._stream.pool
        with pool.lock:
            batches = [*pool.intact.values(), *trainer.lent]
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
        if isinstance(action, Notice):
            log.warning("%s", action.text)
            for id in action.readers:
                if id in self._trainers:
                    self._listener.send(self._trainers[id].client, protocol.Warn(action.text))
            return
        trainer = self._trainers.get(action.reader)
        match action:
            case Deliver() if trainer:
                self._deliver(trainer, action, now)
            case Start() if trainer:
                self._listener.send(trainer.client, started(trainer, action))
            case Dismiss(_, ending, text) if trainer:
                self._told += ending == "failed"
                self._listener.disconnect(trainer.client, ending, text)
                self._forget(trainer)

    def _deliver(self, trainer: Trainer, action: Deliver, now: float) -> None:
        records, lineages = [], {}
        for entry in action.entries:
            end = self._stream.epoch_size or 0
            record, stored = entry.payload or (protocol.Record(entry.mark, True, end), None)
            if trainer.own_pace:  # The batch may have another place in another's pass.
                record = msgspec.structs.replace(
                    record,
                    mark=entry.mark,
                    last=entry.last,
                    samples=np.asarray(entry.samples, np.int64).tobytes(),
                    epoch=record.mark[0],
                )
            records.append(record)
            trainer.meter.add(record.count, now)
            trainer.lent = [stored] if stored else []
            if entry.mark[0] != trainer.epoch:
                trainer.epoch = entry.mark[0]
                lineages[trainer.epoch] = entry.lineage
        self._listener.send(trainer.client, protocol.Ready(trainer.number, records, lineages))
