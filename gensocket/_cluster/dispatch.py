"""Answering every machine's requests, and keeping the machines in step."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any

import ray

from gensocket._base.waits import Wait
from gensocket._cluster.machine import MAX_TRIES, Lost, Machine, unless
from gensocket._cluster.recent_batches import Item, RecentBatches
from gensocket._cluster.relay import PULSE, Orders
from gensocket._cluster.remote_source import Want
from gensocket._cluster.replica_pool import ReplicaPool
from gensocket._cluster.settings import Settings
from gensocket._server.stream import Options

log = logging.getLogger(__name__)


class Dispatcher:
    """Lives in one event loop."""

    def __init__(self, pool: ReplicaPool, settings: Settings, options: Options) -> None:
        self.machines: dict[str, Machine] = {}
        self.status: dict[str, Any] | None = None
        self.failures: set[str] = set()
        """The producer's errors that have been passed on."""
        # One more than the replicas hold, so that none idles while a batch is on its way.
        self._ahead = len(pool.seats) * (settings.prefetch + 1)
        alone = settings.address is None
        self.recent = RecentBatches(
            pool, 0 if alone else settings.max_lead + self._ahead + options.slots
        )
        self._pool = pool
        self._options = options
        self._timeout = settings.timeout
        self._started = False
        self._moved = asyncio.Event()

    async def serve(self, machine: Machine) -> None:
        """Answer a machine's server for as long as it answers."""
        in_step: asyncio.Queue[Want] = asyncio.Queue()
        tasks: set[asyncio.Task[None]] = set()
        broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def finished(task: asyncio.Task[None]) -> None:
            tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not broken.done():
                broken.set_exception(error)

        def start(work: Coroutine[Any, Any, None]) -> None:
            tasks.add(task := asyncio.create_task(work))
            task.add_done_callback(finished)

        def take(want: Want) -> None:
            ticket, epoch, indices, kind = want
            if kind == "in step":
                in_step.put_nowait(want)
            else:
                find = self.recent.aside if kind == "aside" else self.recent.make
                start(self._deliver(machine, ticket, find(indices, epoch)))

        async def answer() -> None:
            while True:
                ticket, epoch, indices, _ = await in_step.get()
                start(self._deliver(machine, ticket, await self._find(machine, indices, epoch)))

        start(self._converse(machine, take))
        start(answer())
        try:
            await broken
        finally:
            for task in list(tasks):
                task.cancel()

    async def _converse(self, machine: Machine, take: Callable[[Want], None]) -> None:
        pool, told = self._pool, None
        patience = None if machine.server else self._timeout
        while True:
            if machine.state == "starting" and pool.outline is not None:
                at = self._skip_to(machine)
                opening = machine.call("open", pool.outline, self._ahead, pool.info, at)
                await asyncio.wait_for(opening, patience)
                machine.state = "serving"
            news, told = None if told is self.status else self.status, self.status
            orders = Orders(self._may_start(), self._skip_to(machine), pool.failure, news)
            machine.report = await asyncio.wait_for(machine.call("exchange", orders), patience)
            machine.heard_at = time.monotonic()
            pool.silent.discard(machine.node)
            pool.weights.clear()
            for other in self.machines.values():
                pool.weights |= other.report.weights
            for want in machine.report.wants:
                take(want)

    def _may_start(self) -> bool:
        if not self._started:
            asking = sum(machine.report.asking for machine in self.machines.values())
            self._started = asking >= self._options.min_consumers
        return self._started

    def _skip_to(self, machine: Machine) -> tuple[int, int] | None:
        """Where the stream is, if what `machine` would ask for next is no longer kept."""
        if len(self.machines) == 1 or self.recent.room_after(machine.serial) >= 0:
            return None
        return max(other.report.frontier for other in self.machines.values())

    async def _find(self, machine: Machine, indices: list[int], epoch: int) -> Item:
        """The batch's item, once making it would take nothing from a slower machine."""
        wait = Wait()
        try:
            while (item := self.recent.find(indices, epoch)) is None:
                if not (slow := self.slowest(machine)):
                    item = self.recent.add(indices, epoch)
                    break
                if machine.report.pacing:
                    # Its server has one thread, which would stand still for its other groups too.
                    return self.recent.aside(indices, epoch, is_early=True)
                if machine.report.reading and wait.is_due():
                    names = ", ".join(other.name for other in slow)
                    log.warning("%s has waited %.0f s for %s.", machine.name, wait.seconds, names)
                machine.held_up = True
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._moved.wait(), PULSE)
        finally:
            machine.held_up = False
        machine.serial, machine.asked_at = item.serial, time.monotonic()
        self._moved.set()
        self._moved = asyncio.Event()
        return item

    def slowest(self, but: Machine | None = None) -> list[Machine]:
        """The machines that still need the oldest batch kept, and are worth waiting for."""
        max_stall = self._options.max_stall
        since = time.monotonic() - (math.inf if max_stall is None else max_stall)
        return [
            machine
            for machine in self.machines.values()
            if machine is not but
            and self.recent.room_after(machine.serial) == 0
            and machine.report.holding
            and machine.node not in self._pool.silent
            and not machine.held_up  # Two machines must never wait for each other.
            and machine.asked_at > since
        ]

    async def _deliver(self, machine: Machine, ticket: int, item: Item) -> None:
        failure, tries = None, 0
        while failure is None:
            making = item.made
            made = await asyncio.shield(making)
            if (failure := made.failure) is not None:
                break
            try:
                news = None if machine.info is self._pool.info else self._pool.info
                machine.info = self._pool.info
                await unless(made.lost, machine.call("give", ticket, made.flat, news))
                return
            except ray.exceptions.RayActorError:
                raise
            except (ray.exceptions.RayError, Lost) as error:
                machine.info = None
                self.recent.replace(item, making)
                tries += not isinstance(error, Lost)
                if tries == MAX_TRIES:
                    failure = f"A batch was lost {tries} times on its way from a replica: {error}"
        self.failures.add(failure)
        await machine.call("give", ticket, failure, None)
