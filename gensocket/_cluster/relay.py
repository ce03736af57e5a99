"""One machine's server, steered by the dispatcher."""

import atexit
import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from gensocket._base.errors import GensocketError
from gensocket._cluster.remote_source import Kind, RemoteSource, Want
from gensocket._cluster.replica import Info, Outline
from gensocket._memory.flat import flatten
from gensocket._schedule.group import Group
from gensocket._schedule.jobs import Job
from gensocket._schedule.position import START, BatchId
from gensocket._server.engine import Engine
from gensocket._server.stream import Options
from gensocket._source.learner import Weights

PULSE = 0.25
"""Seconds after which a server reports, even with nothing to ask for."""


@dataclass(frozen=True)
class Orders:
    start: bool = False
    """Enough trainers have asked for a batch, over all the machines."""
    skip_to: BatchId | None = None
    """Where the stream has got to, for a machine that it has left behind."""
    failure: str | None = None
    cluster: dict[str, Any] | None = None
    """For `status`, if it has changed."""


@dataclass(frozen=True)
class Report:
    wants: tuple[Want, ...] = ()
    trainers: int = 0
    asking: int = 0
    reading: bool = False
    holding: bool = False
    """A trainer here expects the stream to wait for it."""
    pacing: bool = False
    """A group here is not in step with other machines, so the server must not be held up."""
    served: bool = False
    """A trainer here has had all of its epochs."""
    owed: bool = False
    """A trainer here has passes left."""
    frontier: BatchId = START
    rate: float = 0.0
    weights: dict[int, Weights] = field(default_factory=dict)
    """Each publisher's newest, whose tensors are a reference into Ray's object store."""
    failure: str | None = None


class MachineServer:
    """Safe to call from any thread."""

    def __init__(self, options: Options) -> None:
        self._source = RemoteSource()
        self.engine = Engine(self._source, options, background=True)
        self._stream = self.engine.stream
        self._source.kind = self._kind
        self._stored: dict[int, Weights] = {}
        self._scheduler = self._stream.scheduler
        self._last_read: dict[Job, float] = {}
        self.give = self._source.give
        self._scheduler.kept_open = True

    def open(self, outline: Outline, ahead: int, info: Info, at: BatchId | None) -> None:
        """Start asking for batches: from `at`, if the stream has left its start behind."""
        if at is not None:
            # A server reads no further ahead than its last epoch, and `info` needs a batch.
            epoch = min(at[0], (self._stream.options.epochs or at[0] + 1) - 1)
            with self._stream.lock:
                self._scheduler.skip_to(at if outline.size is None else (epoch, 0))
        self._stream.learner = learner = outline.learner
        if learner is not None and learner.max_staleness is not None:
            ahead = min(ahead, max(1, learner.max_staleness))
        self._source.open(outline, ahead, info)

    def exchange(self, orders: Orders) -> Report:
        """Obey, wait up to a pulse for the server to want a batch, and report."""
        if orders.failure is not None:
            self._source.fail(orders.failure)
        if orders.cluster is not None:
            self._stream.cluster = orders.cluster
        with self._stream.lock:
            if orders.start:
                self._scheduler.open_barrier()
            stream, mark = self._stream.description, orders.skip_to
            if mark and stream and "fields" in stream.info:
                self._scheduler.skip_to(mark if stream.spec.endless else (mark[0], 0))
        wants = tuple(self._source.wants(PULSE))
        self._stored = {id: self._store(one) for id, one in self._stream.weights.copy().items()}
        with self._stream.lock:
            return self._report(wants, time.monotonic())

    def close(self, failure: str | None = None) -> None:
        with self._stream.lock:
            self._scheduler.kept_open = False
            if failure is not None and self._scheduler.failure is None:
                self._scheduler.fail(failure)
        self._stream.stop()
        self._source.fail("The stream was stopped.")
        self.engine.close()

    def _in_step(self) -> Group | None:
        """The group that other machines keep in step with: the first of those that wait."""
        bound = (group for group in self._scheduler.groups if group.binds)
        return max(bound, key=lambda group: group.head, default=None)

    def _kind(self) -> Kind:
        with self._stream.lock:
            if (task := self._scheduler.task) is None:
                return "anew"
            return "in step" if task.group is self._in_step() else "aside"

    def _store(self, weights: Weights) -> Weights:
        import ray

        stored = self._stored.get(weights.publisher)
        if stored is not None and stored.version == weights.version:
            return stored
        tensors: Any = ray.put(flatten(weights.tensors))
        return Weights(weights.publisher, weights.version, tensors)

    def _report(self, wants: tuple[Want, ...], now: float) -> Report:
        scheduler, jobs, in_step = self._scheduler, self._scheduler.jobs, self._in_step()
        # One that has only asked counts, because barriers open a pulse apart on different machines.
        active = [job for job in jobs if job.reading or job.asking]
        self._last_read = {j: now if j in active else self._last_read.get(j, now) for j in jobs}
        placed = [job for job in jobs if job in active or job.group]
        present = [job for job in placed if now - self._last_read[job] <= job.options.grace]
        error = self.engine.control.error
        return Report(
            wants=wants,
            trainers=len(jobs),
            asking=sum(job.asking or job.has_started for job in jobs),
            reading=any(job.reading for job in jobs),
            holding=any(job.options.on_lag == "wait" for job in present),
            pacing=any(job.group not in (None, in_step) for job in present),
            served=scheduler.someone_done,
            owed=any(job.reading or scheduler.has_pass(job) for job in jobs),
            frontier=in_step.frontier if in_step else START,
            rate=self._stream.made.rate(now),
            weights=self._stored,
            failure=scheduler.failure or (None if error is None else repr(error)),
        )


class Relay:
    """The actor that holds a server. It exits if the command goes silent, so no one hangs."""

    def __init__(self) -> None:
        self._server: MachineServer | None = None
        self._heard = time.monotonic()

    def start(self, options: Options, timeout: float) -> int | str:
        """Its process id, or why it cannot serve."""
        try:
            self._server = MachineServer(options)
        except GensocketError as error:
            return str(error)
        # If Ray ends this process, the stream was not stopped but lost.
        atexit.unregister(self._server.engine.close)
        self._heard = time.monotonic()
        threading.Thread(target=self._listen, args=(timeout,), daemon=True).start()
        return os.getpid()

    def call(self, method: str, *arguments: Any) -> Any:
        self._heard = time.monotonic()
        return getattr(self._server, method)(*arguments)

    def _listen(self, timeout: float) -> None:
        while (left := self._heard + timeout - time.monotonic()) > 0:
            time.sleep(left)
        os._exit(1)
