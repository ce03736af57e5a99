"""The life of a stream on a cluster: machines coming and going, its status, and its end."""

import asyncio
import contextlib
import logging
import math
import os
import threading
import time
from typing import Any

import ray

from gensocket._cluster.dispatch import Dispatcher
from gensocket._cluster.machine import Machine
from gensocket._cluster.relay import PULSE, MachineServer, Report
from gensocket._cluster.replica_pool import ReplicaPool
from gensocket._cluster.settings import Settings
from gensocket._cluster.totals import mean_time
from gensocket._server.stream import Options

log = logging.getLogger(__name__)
_LOOK_EVERY = 1.0
_RETRY_AFTER = 5.0
_LINGER = 2.0
_PATIENCE = 5.0


class Supervisor:
    def __init__(
        self, pool: ReplicaPool, settings: Settings, options: Options, server: MachineServer
    ) -> None:
        self.failure: str | None = None
        self._interrupted = False
        self._pool = pool
        self._dispatcher = Dispatcher(pool, settings, options)
        self._machines, self._recent = self._dispatcher.machines, self._dispatcher.recent
        self._relay_arguments = options, settings.timeout
        self._nodes = _nodes()
        self._done = threading.Event()
        self._served = False
        self._hush = settings.timeout / 4
        here = ray.get_runtime_context().get_node_id()
        self._here = Machine(here, self._nodes[here], server, pid=os.getpid())
        self._machines[here] = self._here
        if settings.address is not None:
            # In a thread, because the question blocks for as long as the head is away.
            threading.Thread(target=self._look_for_nodes, daemon=True).start()

    async def run(self) -> None:
        """Serve until the epochs are served, or until trainers have heard of a failure."""
        tasks = {
            asyncio.ensure_future(x) for x in (self._pool.run(), self._dispatcher.serve(self._here))
        }
        failed_at, warned = None, False
        while not self._interrupted:
            for node, name in self._nodes.items():
                if node not in self._machines:
                    self._machines[node] = Machine(node, name)
                    tasks.add(asyncio.create_task(self._keep_relay(self._machines[node])))
            if (status := self._status()) != self._dispatcher.status:
                self._dispatcher.status = status
            if self._recent.made_again and self._recent.size and not warned:
                warned = True
                log.warning(
                    "A machine is over cluster.max_lead batches behind another, so batches are "
                    "being made again for it. To share them, start trainers together "
                    "(min_consumers)."
                )
            await asyncio.sleep(PULSE)
            for task in [task for task in tasks if task.done()]:
                tasks.remove(task)
                task.result()
            self._go_on_without_the_silent()
            reports = [machine.report for machine in self._machines.values()]
            self._served |= any(report.served for report in reports)
            if self.failure is None and self._served and not any(r.owed for r in reports):
                return
            if self._has_failed():
                failed_at = failed_at or time.monotonic()
                if time.monotonic() - failed_at >= _LINGER and not any(r.reading for r in reports):
                    return

    def interrupt(self) -> None:
        self._interrupted = True

    def close(self) -> None:
        """Tell the trainers, give the producers a moment to close, and end every actor."""
        self._done.set()
        relays = [m.relay for m in self._machines.values() if m.relay is not None]
        replicas = [seat.actor for seat in self._pool.seats if seat.actor is not None]
        try:
            serving = [m for m in self._machines.values() if m.relay is not None and m.pid]
            closing = [machine.relay.call.remote("close", self.failure) for machine in serving]
            closing += [seat.actor.close.remote() for seat in self._pool.seats if seat.pid]
            if closing:
                ray.wait(closing, num_returns=len(closing), timeout=_PATIENCE)
        finally:
            for actor in relays + replicas:
                ray.kill(actor)

    def _go_on_without_the_silent(self) -> None:
        """Long before a machine counts as lost, the others stop waiting for it."""
        for machine in self._machines.values():
            # Against this machine's own server, so that a pause of the command blames no one.
            is_silent = machine.heard_at + self._hush < self._here.heard_at < math.inf
            if is_silent and machine.node not in self._pool.silent:
                self._pool.silent.add(machine.node)
                self._pool.lose(machine.node, replicas=False)

    def _has_failed(self) -> bool:
        """Whether the stream has. One other machine's own trouble is not the stream's."""
        self.failure = self.failure or self._pool.failure or self._here.report.failure
        for machine in self._machines.values():
            failure = machine.report.failure
            if failure in self._dispatcher.failures:
                self.failure = self.failure or failure
            elif failure and machine.state != "failed" and self.failure is None:
                machine.state = "failed"
                log.warning("The relay on %s failed: %s", machine.name, failure)
        return self.failure is not None

    async def _keep_relay(self, machine: Machine) -> None:
        while machine.node in self._nodes:
            machine.start_relay()
            try:
                await self._start_server(machine)
                log.info("Relaying to %s.", machine.name)
                await self._dispatcher.serve(machine)
            except (ray.exceptions.RayError, asyncio.TimeoutError) as error:
                silent = isinstance(error, asyncio.TimeoutError)
                if machine.state != "lost":
                    cause = "it does not answer" if silent else f"Ray gave {type(error).__name__}"
                    log.warning("Lost the relay on %s: %s.", machine.name, cause)
                self._pool.lose(machine.node, replicas=silent)
            ray.kill(machine.relay)
            machine.state, machine.report, machine.heard_at = "lost", Report(), math.inf
            machine.relay = machine.pid = machine.info = None
            await asyncio.sleep(_RETRY_AFTER)

    async def _start_server(self, machine: Machine) -> None:
        while isinstance(answer := await machine.relay.start.remote(*self._relay_arguments), str):
            if machine.state != "failed":
                log.warning("Cannot serve on %s, and will keep trying: %s", machine.name, answer)
            machine.state = "failed"
            self._pool.silent.discard(machine.node)
            await asyncio.sleep(_RETRY_AFTER)
        machine.state, machine.pid, machine.serial = "starting", answer, -1

    def _look_for_nodes(self) -> None:
        while not self._done.wait(_LOOK_EVERY):
            with contextlib.suppress(ray.exceptions.RayError):
                self._nodes = _nodes()

    def _status(self) -> dict[str, Any]:
        slowest = (
            self._dispatcher.slowest() if any(m.held_up for m in self._machines.values()) else []
        )
        return {
            "batches_made_again": self._recent.made_again if self._recent.size else 0,
            "time": mean_time([seat.time for seat in self._pool.seats if seat.time]),
            "replicas": [
                {
                    "number": seat.number,
                    "machine": self._nodes.get(seat.node or ""),
                    "pid": seat.pid,
                    "state": seat.state,
                    "batches": seat.batches,
                    "restarts": seat.restarts,
                }
                for seat in self._pool.seats
            ],
            "machines": [
                {
                    "name": machine.name,
                    "pid": machine.pid,
                    "state": machine.state,
                    "trainers": machine.report.trainers,
                    "samples_per_second": round(machine.report.rate, 1),
                    "holds_others_up": machine in slowest,
                }
                for machine in self._machines.values()
            ],
        }


def _nodes() -> dict[str, str]:
    """The names of the live machines, by Ray's id."""
    return {node["NodeID"]: node["NodeName"] for node in ray.nodes() if node["Alive"]}
