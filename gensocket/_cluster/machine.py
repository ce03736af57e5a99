"""The dispatcher's end of the connection to one machine, which may go silent."""

import asyncio
import math
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gensocket._cluster.relay import MachineServer, Relay, Report
from gensocket._cluster.replica import Info

_Actor = ray.remote(Relay)


@dataclass(eq=False)
class Machine:
    """`server` is set for the command's own machine, and `relay` for any other."""

    node: str
    name: str
    server: MachineServer | None = None
    relay: Any = None
    pid: int | None = None
    state: str = "starting"
    report: Report = field(default_factory=Report)
    serial: int = -1
    """Of the last batch that it asked for."""
    asked_at: float = field(default_factory=time.monotonic)
    heard_at: float = math.inf
    """When its server last reported. Infinite while it has none."""
    held_up: bool = False
    """It is waiting for a slower machine."""
    info: Info | None = None
    """The last that it was sent."""

    def start_relay(self) -> None:
        self.relay = _Actor.options(
            num_cpus=0,
            max_concurrency=4,
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.node, soft=False),
        ).remote()

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call the server. An object reference arrives as its value, fetched to that machine."""
        if self.server is None:
            return await self.relay.call.remote(method, *arguments)
        values = [await a if isinstance(a, ray.ObjectRef) else a for a in arguments]
        function = getattr(self.server, method)
        if method == "exchange":  # The only one that waits.
            return await asyncio.to_thread(function, *values)
        return function(*values)


T = TypeVar("T")
MAX_TRIES = 3


class Lost(Exception):
    """The machine that the answer was to come from is silent. Ray may take a minute to say so."""


async def unless(lost: asyncio.Event, work: Awaitable[T]) -> T:
    """The result of `work`, or `Lost` if that event comes first."""
    tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(x) for x in (work, lost.wait())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not tasks[0].done():
            raise Lost("Its machine does not answer.")
        return tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()
            # asyncio logs an error that no one has looked at.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
