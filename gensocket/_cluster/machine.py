"""The dispatcher's end of the connection to one machine's server."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gensocket._cluster.relay import MachineServer, Relay, Report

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
    info: tuple[int, Any] | None = None
    """The version of the producer's `info` that it has, and that `info`."""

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
