"""One machine's server, steered by the hub."""

import atexit
import os
import threading
import time
from dataclasses import dataclass
from typing import Any

from gensocket._base.errors import GensocketError
from gensocket._cluster.remote_source import Tap, Want
from gensocket._cluster.replica import Outline
from gensocket._memory.flat import Parcel
from gensocket._schedule.members import Member, Terms
from gensocket._schedule.window import START, Mark
from gensocket._server.engine import Engine
from gensocket._server.stream import Options

PULSE = 0.25
"""Seconds after which a station reports, even with nothing to ask for."""
_ELSEWHERE = -1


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
    served: bool = False
    """A trainer here has had all of its epochs."""
    owed: bool = False
    """A trainer here has passes left."""
    frontier: Mark = START
    rate: float = 0.0
    failure: str | None = None


class Station:
    """Safe to call from any thread."""

    def __init__(self, options: Options, producer_name: str) -> None:
        self._tap = Tap.standing_for(producer_name)
        self.engine = Engine(self._tap, options, background=True)
        self._stream = self.engine.stream
        self._scheduler = self._stream.scheduler
        self._last_read: dict[Member, float] = {}
        self._info_version = -1
        with self._stream.lock:
            # The other machines' trainers, as one that never reads: it keeps the server from
            # exiting when those here have had their epochs.
            self._scheduler.attach(_ELSEWHERE, "the other machines", Terms(skip=True))

    def open(self, outline: Outline, ahead: int, info: dict[str, Any], at: Mark | None) -> None:
        """Start asking for batches: from `at`, if the stream has left its start behind."""
        if at is not None:
            # A server reads no further ahead than its last epoch, and `info` needs a batch.
            epoch = min(at[0], (self._stream.options.epochs or at[0] + 1) - 1)
            with self._stream.lock:
                self._scheduler.window.seek(at if outline.size is None else (epoch, 0))
        self._tap.update(info)
        self._tap.open(outline, ahead)

    def give(self, ticket: int, answer: Parcel | str, info: tuple[int, Any] | None) -> None:
        if info is not None and info[0] > self._info_version:
            self._info_version = info[0]
            self._tap.update(info[1])
        self._tap.give(ticket, answer)

    def exchange(self, orders: Orders) -> Report:
        """Obey, wait up to a pulse for the server to want a batch, and report."""
        if orders.failure is not None:
            self._tap.fail(orders.failure)
        if orders.cluster is not None:
            self._stream.cluster = orders.cluster
        with self._stream.lock:
            self._obey(orders)
        wants = tuple(self._tap.wants(PULSE))
        with self._stream.lock:
            return self._report(wants, time.monotonic())

    def close(self, failure: str | None = None) -> None:
        with self._stream.lock:
            if _ELSEWHERE in self._scheduler.readers:
                self._scheduler.detach(_ELSEWHERE)
            if failure is not None and self._scheduler.failure is None:
                self._scheduler.fail(failure)
        self._stream.stop()
        self._tap.fail("The stream was stopped.")
        self.engine.close()

    def _members(self) -> list[Member]:
        readers = self._scheduler.readers.values()
        return list(dict.fromkeys(reader.member for reader in readers if reader.id != _ELSEWHERE))

    def _obey(self, orders: Orders) -> None:
        scheduler, members = self._scheduler, self._members()
        for member in members if orders.start else ():
            if not member.terms.cohort and (gate := scheduler.gate_of(member)):
                gate.is_open = True
        window = scheduler.window
        described = self._stream.description and "fields" in self._stream.description.info
        if orders.skip_to and described and not members:
            # As on one machine, whoever comes next starts where the stream is now. Until then
            # nothing is fetched.
            mark = orders.skip_to if window.traits.endless else (orders.skip_to[0], 0)
            if mark > window.oldest:
                window.seek(mark)
                scheduler.paused = True

    def _report(self, wants: tuple[Want, ...], now: float) -> Report:
        scheduler, members = self._scheduler, self._members()
        # One that has only asked counts, because gates open a pulse apart on different machines.
        active = [m for m in members if m.reading or m.asking]
        self._last_read = {m: now if m in active else self._last_read.get(m, now) for m in members}
        waited_for = [m for m in members if not m.terms.skip and (m in active or m.place)]
        error, epochs = self.engine.control.error, self._stream.options.epochs
        return Report(
            wants=wants,
            trainers=len(members),
            asking=sum(bool(m.asking or m.started) for m in members),
            reading=any(m.reading for m in members),
            holding=any(now - self._last_read[m] <= m.terms.grace for m in waited_for),
            served=scheduler.someone_done,
            owed=any(m.reading or epochs is None or m.passes < epochs for m in members),
            frontier=scheduler.window.frontier,
            rate=self._stream.made.rate(now),
            failure=scheduler.failure or (None if error is None else repr(error)),
        )


class Relay:
    """The actor that holds a station. It exits if the hub goes silent, so trainers never hang."""

    def __init__(self) -> None:
        self._station: Station | None = None
        self._heard = time.monotonic()

    def start(self, options: Options, producer_name: str, timeout: float) -> int | str:
        """Its process id, or why it cannot serve."""
        try:
            self._station = Station(options, producer_name)
        except GensocketError as error:
            return str(error)
        # If Ray ends this process, the stream was not stopped but lost.
        atexit.unregister(self._station.engine.close)
        self._heard = time.monotonic()
        threading.Thread(target=self._listen, args=(timeout,), daemon=True).start()
        return os.getpid()

    def call(self, method: str, *arguments: Any) -> Any:
        self._heard = time.monotonic()
        return getattr(self._station, method)(*arguments)

    def _listen(self, timeout: float) -> None:
        while (left := self._heard + timeout - time.monotonic()) > 0:
            time.sleep(left)
        os._exit(1)
