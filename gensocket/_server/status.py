"""Who waits for whom: the status of a stream and its trainers, and the log of long waits."""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from gensocket._base.waits import Wait
from gensocket._schedule.jobs import Job, Notice, Phase, Rank
from gensocket._server.publishers import Publisher
from gensocket._server.stream import Meter, Stream
from gensocket._wire.listener import Client

log = logging.getLogger("gensocket")
_MEMORY = 3.0
"""Seconds over which the bottleneck is judged."""
_APART = (
    ". Not every rank is attached: all must name the same stream and job, and give share the same "
    "config and seed"
)


@dataclass(eq=False)
class Trainer:
    label: str
    client: Client
    pid: int
    meter: Meter
    publisher: Publisher
    number: int = 0
    """Its latest pass, as it counts them."""
    transport: str | None = None
    held_up: float = 0.0
    """The recent share of time that the producer stood still for it."""
    wait: Wait | None = None

    def note_transport(self, on_gpu: bool, host_copy: bool) -> None:
        """It has asked for a block."""
        transport = "host-copy" if host_copy else "cuda-ipc"
        if on_gpu and transport != self.transport:
            if host_copy:
                log.warning("%s does not map this GPU, so it reads a host copy.", self.label)
            else:
                log.info("%s reads by CUDA IPC.", self.label)
        self.transport = transport if on_gpu else self.transport or "shm"


class Reporter:
    """Call it with the stream's lock held."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._scheduler = stream.scheduler
        self._stood_still = 0.0
        self._started = time.monotonic()

    def tick(self, elapsed: float) -> list[Notice]:
        """Sample who holds the producer up, and name the cause of each long wait."""
        scheduler = self._scheduler
        blockers = {group: scheduler.blockers(group) for group in scheduler.groups}
        weight = min(1.0, elapsed / _MEMORY)
        self._stood_still += weight * ((scheduler.task is None) - self._stood_still)
        notices = []
        for trainer, rank in scheduler.ranks.items():
            group = rank.job.group
            slowest = blockers[group] if group else []
            trainer.held_up += weight * ((rank.job in slowest) - trainer.held_up)
            if rank.waiting_since is None:
                continue
            if trainer.wait is None or trainer.wait.began != rank.waiting_since:
                trainer.wait = Wait(began=rank.waiting_since)
            if trainer.wait.is_due():
                waited = f"{trainer.label} has waited {trainer.wait.seconds:.0f} s"
                notices.append(Notice([trainer], f"{waited} for {self._cause(rank, slowest)}."))
        return notices

    def _cause(self, rank: Rank, blockers: list[Job]) -> str:
        job, group = rank.job, rank.job.group
        if rank.phase is Phase.ASKING or group is None:
            absent = [
                str(number)
                for number in range(job.options.world_size)
                if number not in job.ranks or job.ranks[number].phase is not Phase.ASKING
            ]
            if absent:
                cause = f"rank {', '.join(absent)} of its job to start a pass on this machine"
                return cause if len(job.ranks) == job.options.world_size else cause + _APART
            barrier = self._scheduler.barriers.before(job)
            return f"{barrier.size if barrier else 1} trainers to ask for a batch (min_consumers)"
        if group.waits_for is not None:
            behind = ", ".join(other.label for other in group.waits_for.jobs)
            return f"{behind} to catch up, so that they share their batches (grace)"
        names = ", ".join(sorted(f"{j.label}, {_doing(j)}" for j in blockers)) or "the producer"
        if rank.cursor > group.head:
            return f"the stream to reach its start (join='now' does not wait), and so for {names}"
        return names

    def status(self, now: float) -> dict[str, Any]:
        stream, groups = self._stream, self._scheduler.groups
        info = stream.description.info if stream.description else {}
        attached = self._scheduler.ranks
        reading = any(job.reading for job in self._scheduler.jobs)
        making = self._scheduler.task or stream.timing.in_background
        state = "serving" if reading or making else "idle"
        if not reading and "fields" not in info:
            state = "starting"
        bottleneck = None
        if reading and attached:
            # If no one holds the producer up, the fastest trainer sets its pace.
            slowest = max(attached, key=lambda t: (round(t.held_up, 2), t.meter.rate(now)))
            bottleneck = slowest.label if self._stood_still > 0.5 else "producer"
        cluster = dict(stream.cluster or {})
        return {
            "name": stream.options.name,
            "pid": os.getpid(),
            "state": "failed" if self._scheduler.failure else state,
            "uptime": now - self._started,
            "device": info.get("device"),
            "transport": info.get("transport"),
            "size": info.get("size"),
            "batch_size": info.get("batch_size"),
            "epoch": max((group.frontier[0] for group in groups), default=0),
            "samples_made": stream.made.total,
            "samples_per_second": stream.made.rate(now),
            "samples_skipped": info.get("skipped", 0),
            "slots": stream.options.slots,
            "memory_bytes": stream.pool.usage(),
            "bottleneck": bottleneck,
            "trainers": [self._trainer(*pair, now) for pair in attached.items()],
            "time": cluster.pop("time") if cluster else stream.timing.shares(),
            "caches": _counters(info, hits="cache_hits", misses="cache_misses"),
            "replays": _counters(info, reuse="reuse_reached"),
            "selections": _counters(info, share_kept="share_kept"),
            "publishers": publishers(attached),
            "cluster": cluster or None,
        }

    def _trainer(self, trainer: Trainer, rank: Rank, now: float) -> dict[str, Any]:
        job = rank.job
        unread = job.group.between(rank.cursor, None) if job.group else []
        waiting = rank.phase is Phase.ASKING or rank.waiting_since is not None
        return {
            "name": trainer.label,
            "pid": trainer.pid,
            "job": job.options.job,
            "rank": rank.number,
            "state": "waiting" if waiting else "reading" if job.reading else "idle",
            "on_lag": job.options.on_lag,
            "transport": trainer.transport,
            "passes": job.passes,
            "samples_per_second": trainer.meter.rate(now),
            "lag": sum(entry.batch.slot is not None for entry in unread),
        }


def publishers(trainers: Iterable[Trainer]) -> list[dict[str, Any]]:
    return [
        {
            "name": one.label,
            "id": last.publisher,
            "version": last.version,
            "staleness": last.staleness,
        }
        for one in trainers
        if (last := one.publisher.last)
    ]


def _sources(info: Any, name: str | None) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """A producer's `info`, and that of each source of a mix at any depth, by its dotted name."""
    if isinstance(info, dict):
        yield name, info
        sources = info.get("source_info")
        for key, source in sources.items() if isinstance(sources, dict) else ():
            yield from _sources(source, str(key) if name is None else f"{name}.{key}")


def _counters(info: dict[str, Any], **keys: str) -> list[dict[str, Any]]:
    """Of each source that has numbers under all those keys."""
    return [
        {"source": source} | {name: one[key] for name, key in keys.items()}
        for source, one in _sources(info, None)
        if all(isinstance(one.get(key), int | float) for key in keys.values())
    ]


def _doing(job: Job) -> str:
    return "which is inside a pass" if job.reading else "which is between passes"
