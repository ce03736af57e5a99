"""Keeping the replicas running, and handing each batch to one of them."""

import asyncio
import itertools
import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import ray

from gensocket._base.waits import Wait
from gensocket._cluster.machine import MAX_TRIES, Lost, unless
from gensocket._cluster.ray_setup import Shares
from gensocket._cluster.replica import Info, Outline, Receipt, Recipe, Replica
from gensocket._cluster.totals import summed
from gensocket._source.learner import Weights, in_turn

log = logging.getLogger(__name__)
_START_SILENCE = 30.0
_OVERDUE = 10.0
_REST = 0.25


@dataclass(frozen=True)
class Made:
    """A flat batch in Ray's object store, or why there is none."""

    flat: Any
    failure: str | None
    lost: asyncio.Event
    """Set if the machine that holds it is lost."""


@dataclass(order=True)
class _Job:
    serial: int
    indices: list[int] = field(compare=False)
    epoch: int = field(compare=False)
    answer: asyncio.Future[Made] = field(compare=False)
    deaths: set[tuple[int, int]] = field(default_factory=set, compare=False)
    """The seat and restart of each process that died with it. It may meet a dead one twice."""


@dataclass
class Seat:
    """One of the replicas, through all the processes that it has been."""

    number: int
    actor: Any = None
    state: str = "pending"
    node: str | None = None
    pid: int | None = None
    batches: int = 0
    restarts: int = 0
    info: dict[str, Any] = field(default_factory=dict)
    time: dict[str, Any] | None = None
    cut_off: asyncio.Event = field(default_factory=asyncio.Event)


class ReplicaPool:
    """Lives in the dispatcher's event loop. `failure` is set once the replicas cannot go on."""

    def __init__(self, recipe: Recipe, shares: Shares, prefetch: int) -> None:
        self.seats = [Seat(number) for number in range(shares.count)]
        self.outline: Outline | None = None
        self.info: Info = 0, {}
        self.failure: str | None = None
        self.silent: set[str] = set()
        """The machines whose replicas get no work for now."""
        self.weights: dict[int, Weights] = {}
        self._turns = in_turn(self.weights)
        self._recipe = ray.put(recipe)
        self._shares = shares
        self._prefetch = prefetch
        self._jobs: asyncio.PriorityQueue[_Job] = asyncio.PriorityQueue()
        self._slowest = 0.0
        self._dead: dict[str, Any] = {}
        """The `info` of the replicas that were lost, summed."""
        self._serials = itertools.count()
        self._stores: dict[str | None, asyncio.Event] = defaultdict(asyncio.Event)

    async def run(self) -> None:
        await asyncio.gather(*map(self._keep, self.seats))

    def make(self, indices: list[int], epoch: int, urgent: bool = False) -> asyncio.Future[Made]:
        answer = asyncio.get_running_loop().create_future()
        self._jobs.put_nowait(_Job(-1 if urgent else next(self._serials), indices, epoch, answer))
        return answer

    def lose(self, node: str, *, replicas: bool) -> None:
        """Give up on the batches that a machine holds or is making, and perhaps on its replicas."""
        self._stores.pop(node, asyncio.Event()).set()
        for seat in self.seats:
            if replicas and seat.node == node:
                seat.cut_off.set()

    async def _keep(self, seat: Seat) -> None:
        false_starts = 0
        while self.failure is None:
            seat.state, seat.node, seat.pid, seat.cut_off = "pending", None, None, asyncio.Event()
            seat.actor = _Actor.options(
                num_cpus=self._shares.cpus,
                num_gpus=self._shares.gpus,
                max_concurrency=self._prefetch + 2,
            ).remote()
            try:
                if not await self._set_up(seat):
                    return
                false_starts = 0
                lanes = [asyncio.ensure_future(self._work(seat)) for _ in range(self._prefetch)]
                try:
                    await unless(seat.cut_off, asyncio.gather(self._watch(seat), *lanes))
                finally:
                    for lane in lanes:
                        lane.cancel()
            except (ray.exceptions.RayError, Lost) as error:
                ray.kill(seat.actor)
                false_starts += seat.state != "running"
                if false_starts == MAX_TRIES:
                    self.failure = f"A replica died {MAX_TRIES} times as it was set up. {error}"
                    return
                seat.restarts += 1
                self._dead = summed(seat.info, [self._dead]) or self._dead
                seat.info, seat.time = {}, None
                log.warning("Replica %d was lost. Starting another.", seat.number)

    async def _set_up(self, seat: Seat) -> bool:
        placed, wait = asyncio.ensure_future(seat.actor.whereabouts.remote()), Wait(_START_SILENCE)
        while not (await asyncio.wait([placed], timeout=_REST))[0]:
            if seat.number == 0 and wait.is_due() and all(s.state == "pending" for s in self.seats):
                log.warning(
                    "No replica has started after %.0f s. Each needs %g CPUs and %g GPUs that "
                    "Ray has free (cluster.cpus, cluster.gpus).",
                    *(wait.seconds, self._shares.cpus, self._shares.gpus),
                )
        (seat.node, seat.pid), seat.state = placed.result(), "starting"
        setup = seat.actor.setup.remote(self._recipe, self._shares.gpus > 0)
        receipt: Receipt = await unless(seat.cut_off, setup)
        failure = receipt.failure
        if failure is None and self.outline not in (None, receipt.outline):
            failure = (
                f"Replicas disagree about the producer: {self.outline} and {receipt.outline}. "
                "Give every machine the same code and data."
            )
        if failure is not None:
            seat.state, self.failure = "failed", self.failure or failure
            return False
        self._note(seat, receipt)
        seat.state, self.outline = "running", receipt.outline
        return True

    async def _watch(self, seat: Seat) -> None:
        """Ask where its time goes, and so notice the death of a replica that has no work."""
        actor = seat.actor
        while actor is seat.actor:
            await asyncio.sleep(1)
            seat.time = await actor.time.remote()

    async def _work(self, seat: Seat) -> None:
        process, loop = (seat.number, seat.restarts), asyncio.get_running_loop()
        while True:
            job = await self._jobs.get()
            if seat.node in self.silent:
                self._jobs.put_nowait(job)
                await asyncio.sleep(_REST)
                continue
            store = self._stores[seat.node]
            began, patience = time.monotonic(), max(_OVERDUE, 5 * self._slowest)
            overdue = loop.call_later(patience, self._say_overdue, seat, patience)
            try:
                make = seat.actor.make.options(num_returns=2)
                weights = next(self._turns)
                flat, receipt = make.remote(
                    job.indices, job.epoch, weights.publisher, weights.version, weights.tensors
                )
                receipt = await unless(store, receipt)
            except Lost:
                self._jobs.put_nowait(job)
                continue
            except BaseException:
                job.deaths.add(process)
                self._retry(job, store)
                raise
            finally:
                overdue.cancel()
            self._slowest = max(self._slowest, time.monotonic() - began)
            seat.batches += 1
            self._note(seat, receipt)
            job.answer.set_result(Made(flat, receipt.failure, store))

    def _say_overdue(self, seat: Seat, seconds: float) -> None:
        if self._slowest:  # Until some batch has been made, there is nothing to compare with.
            log.warning(
                "Replica %d (pid %s) has owed a batch for %.0f s, far longer than any other took. "
                "If it is stuck, kill it: another will make its batches.",
                *(seat.number, seat.pid, seconds),
            )

    def _retry(self, job: _Job, store: asyncio.Event) -> None:
        if len(job.deaths) < MAX_TRIES:
            self._jobs.put_nowait(job)
            return
        failure = (
            f"{MAX_TRIES} replicas in a row died while making the batch of epoch {job.epoch} that "
            f"starts with sample {job.indices[0]}. Look above for a crash, or a lack of memory."
        )
        job.answer.set_result(Made(None, failure, store))

    def _note(self, seat: Seat, receipt: Receipt) -> None:
        if receipt.info is None:
            return
        seat.info = receipt.info
        others = [other.info for other in self.seats if other is not seat]
        self.info = self.info[0] + 1, summed(seat.info, [self._dead, *others])


_Actor = ray.remote(Replica)
