"""One machine's server, steered by the dispatcher."""

import atexit
import os
import threading
import time
from dataclasses import dataclass
from typing import Any

from gensocket._base.errors import GensocketError
from gensocket._cluster.remote_source import RemoteSource, Want
from gensocket._cluster.replica import Outline
from gensocket._memory.flat import Flat
from gensocket._schedule.members import Member
from gensocket._schedule.window import START, Mark
from gensocket._server.engine import Engine
from gensocket._server.stream import Options

PULSE = 0.25
"""Seconds after which a server reports, even with nothing to ask for."""


@dataclass(frozen=True)
class Orders:
    start: bool = False
    """Enough trainers have asked for a batch, over all the machines."""
    skip_to: Mark | None = None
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
    """A trainer here goes at its own pace, so the server must not be kept waiting."""
    served: bool = False
    """A trainer here has had all of its epochs."""
    owed: bool = False
    """A trainer here has passes left."""
    frontier: Mark = START
    rate: float = 0.0
    failure: str | None = None


class MachineServer:
    """Safe to call from any thread."""

    def __init__(self, options: Options) -> None:
        self._source = RemoteSource()
        self.engine = Engine(self._source, options, background=True)
        self._stream = self.engine.stream
        self._source.on_errand = lambda: self._stream.on_errand
        self._scheduler = self._stream.scheduler
        self._last_read: dict[Member, float] = {}
        self._info_version = -1
        with self._stream.lock:
            self._scheduler.keep_open(True)

    def open(self, outline: Outline, ahead: int, info: dict[str, Any], at: Mark | None) -> None:
        """Start asking for batches: from `at`, if the stream has left its start behind."""
        if at is not None:
            # A server reads no further ahead than its last epoch, and `info` needs a batch.
            epoch = min(at[0], (self._stream.options.epochs or at[0] + 1) - 1)
            with self._stream.lock:
                self._scheduler.skip_to(at if outline.size is None else (epoch, 0))
        self._source.latest_info = info
        self._source.open(outline, ahead)

    def give(self, ticket: int, answer: Flat | str, info: tuple[int, Any] | None) -> None:
        if info is not None and info[0] > self._info_version:
            self._info_version, self._source.latest_info = info
        self._source.give(ticket, answer)

    def exchange(self, orders: Orders) -> Report:
        """Obey, wait up to a pulse for the server to want a batch, and report."""
        if orders.failure is not None:
            self._source.fail(orders.failure)
        if orders.cluster is not None:
            self._stream.cluster = orders.cluster
        with self._stream.lock:
            if orders.start:
                self._scheduler.open_gate()
            stream, mark = self._stream.description, orders.skip_to
            if mark and stream and "fields" in stream.info:
                self._scheduler.skip_to(mark if stream.traits.endless else (mark[0], 0))
        wants = tuple(self._source.wants(PULSE))
        with self._stream.lock:
            return self._report(wants, time.monotonic())

    def close(self, failure: str | None = None) -> None:
        with self._stream.lock:
            self._scheduler.keep_open(False)
            if failure is not None and self._scheduler.failure is None:
                self._scheduler.fail(failure)
        self._stream.stop()
        self._source.fail("The stream was stopped.")
        self.engine.close()

    def _report(self, wants: tuple[Want, ...], now: float) -> Report:
        scheduler, members = self._scheduler, self._scheduler.members
        # One that has only asked counts, because gates open a pulse apart on different machines.
        active = [m for m in members if m.reading or m.asking]
        self._last_read = {m: now if m in active else self._last_read.get(m, now) for m in members}
        placed = [m for m in members if m in active or m.place]
        present = [m for m in placed if now - self._last_read[m] <= m.terms.grace]
        error, epochs = self.engine.control.error, self._stream.options.epochs
        return Report(
            wants=wants,
            trainers=len(members),
            asking=sum(bool(m.asking or m.started) for m in members),
            reading=any(m.reading for m in members),
            holding=any(m.terms.on_lag == "wait" for m in present),
            pacing=any(m.terms.own_pace for m in present),
            served=scheduler.someone_done,
            owed=any(m.reading or epochs is None or m.passes < epochs for m in members),
            frontier=scheduler.window.frontier,
            rate=self._stream.made.rate(now),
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
