"""Who waits for whom: the status of a stream and its trainers, and the log of long waits."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gensocket._base.waits import Wait
from gensocket._memory.pool import Stored
from gensocket._schedule.joining import why_far
from gensocket._schedule.members import Member, Notice, Phase, Reader
from gensocket._schedule.window import between
from gensocket._server.stream import Meter, Stream
from gensocket._wire.listener import Client

_MEMORY = 3.0
"""Seconds over which the bottleneck is judged."""
_APART = (
    ". Not every rank is attached: all must name the same stream and job, and give share the same "
    "config and seed"
)


@dataclass(eq=False)
class Trainer:
    id: int
    label: str
    client: Client
    pid: int
    meter: Meter
    own_pace: bool
    number: int = 0
    """Its current pass, as it counts them."""
    epoch: int | None = None
    """The latest epoch that it has been told of in this pass."""
    lent: list[Stored] = field(default_factory=list)
    """Its latest batch, if it skips. That keeps the memory even if the slot gets new memory."""
    saved: bytearray = field(default_factory=bytearray)
    """What it has sent of the samples that its next pass has had."""
    transport: str | None = None
    held_up: float = 0.0
    """The recent share of time that the producer stood still for it."""
    wait: Wait | None = None


class Reporter:
    """Call it with the stream's lock held."""

    def __init__(self, stream: Stream, trainers: dict[int, Trainer]) -> None:
        self._stream = stream
        self._scheduler = stream.scheduler
        self._trainers = trainers
        self._stood_still = 0.0
        self._started = time.monotonic()

    def tick(self, elapsed: float) -> list[Notice]:
        """Sample who holds the producer up, and name the cause of each long wait."""
        blockers = set(self._scheduler.blockers())
        weight = min(1.0, elapsed / _MEMORY)
        self._stood_still += weight * ((not self._scheduler.making) - self._stood_still)
        notices = []
        for id, reader in self._scheduler.readers.items():
            trainer = self._trainers[id]
            trainer.held_up += weight * ((reader.member in blockers) - trainer.held_up)
            if reader.waiting_since is None:
                continue
            if trainer.wait is None or trainer.wait.began != reader.waiting_since:
                trainer.wait = Wait(began=reader.waiting_since)
            if trainer.wait.is_due():
                waited = f"{trainer.label} has waited {trainer.wait.seconds:.0f} s"
                notices.append(Notice([id], f"{waited} for {self._cause(reader, blockers)}."))
        return notices

    def _cause(self, reader: Reader, blockers: set[Member]) -> str:
        member = reader.member
        if reader.phase is Phase.ASKING:
            absent = [
                str(rank)
                for rank in range(member.terms.world_size)
                if rank not in member.readers or member.readers[rank].phase is not Phase.ASKING
            ]
            if absent:
                cause = f"rank {', '.join(absent)} of its job to start a pass on this machine"
                return cause if len(member.readers) == member.terms.world_size else cause + _APART
            gate = self._scheduler.gate_of(member)
            return f"{gate.size if gate else 1} trainers to ask for a batch (min_consumers)"
        if member.queue is not None:
            return "the producer"
        if far := why_far(self._scheduler.window, member, self._scheduler.in_step):
            return far
        names = ", ".join(sorted(f"{m.label}, {_doing(m)}" for m in blockers)) or "the producer"
        if reader.cursor > self._scheduler.window.head:
            return f"the stream to reach its start (join='now' does not wait), and so for {names}"
        return names

    def status(self, now: float) -> dict[str, Any]:
        stream, window = self._stream, self._scheduler.window
        info = stream.description.info if stream.description else {}
        attached = self._trainers.copy()  # The control thread changes it without the lock.
        trainers = [
            self._trainer(attached[id], reader, now)
            for id, reader in self._scheduler.readers.items()
            if id in attached
        ]
        reading = any(member.reading for member in self._scheduler.members)
        making = self._scheduler.making or stream.timing.in_background
        state = "serving" if reading or making else "idle"
        if not reading and "fields" not in info:
            state = "starting"
        bottleneck, lanes = None, self._scheduler.pacer.lanes
        if reading and attached:
            # If no one holds the producer up, the fastest trainer sets its pace.
            slowest = max(attached.values(), key=lambda t: (round(t.held_up, 2), t.meter.rate(now)))
            bottleneck = slowest.label if self._stood_still > 0.5 else "producer"
        cluster, sources = dict(stream.cluster or {}), list(_sources(info, None))
        return {
            "name": stream.options.name,
            "pid": os.getpid(),
            "state": "failed" if self._scheduler.failure else state,
            "uptime": now - self._started,
            "device": info.get("device"),
            "transport": info.get("transport"),
            "size": info.get("size"),
            "batch_size": info.get("batch_size"),
            "epoch": max([window.frontier[0], *(lane.epoch for lane in lanes)]),
            "samples_made": stream.made.total,
            "samples_per_second": stream.made.rate(now),
            "samples_skipped": info.get("skipped", 0),
            "slots": window.slots,
            "memory_bytes": stream.pool.usage(),
            "bottleneck": bottleneck,
            "trainers": trainers,
            "time": cluster.pop("time") if cluster else stream.timing.shares(),
            "caches": [
                {"source": name, "hits": one["cache_hits"], "misses": one["cache_misses"]}
                for name, one in sources
                if _has_numbers(one, "cache_hits", "cache_misses")
            ],
            "replays": [
                {"source": name, "reuse": one["reuse_reached"]}
                for name, one in sources
                if _has_numbers(one, "reuse_reached")
            ],
            "selections": [
                {"source": name, "share_kept": one["share_kept"]}
                for name, one in sources
                if _has_numbers(one, "share_kept")
            ],
            "cluster": cluster or None,
        }

    def _trainer(self, trainer: Trainer, reader: Reader, now: float) -> dict[str, Any]:
        member = reader.member
        mark = reader.cursor if reader.phase is Phase.READING else member.mark
        unread = (
            between((member.queue or self._scheduler.window).entries, mark, None) if mark else []
        )
        waiting = reader.phase is Phase.ASKING or reader.waiting_since is not None
        return {
            "name": trainer.label,
            "pid": trainer.pid,
            "job": member.terms.job,
            "rank": reader.rank,
            "state": "waiting" if waiting else "reading" if member.reading else "idle",
            "on_lag": member.terms.on_lag,
            "transport": trainer.transport,
            "passes": member.passes,
            "samples_per_second": trainer.meter.rate(now),
            "lag": sum(entry.slot is not None for entry in unread),
        }


def _sources(info: Any, name: str | None) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """A producer's `info`, and that of each source of a mix at any depth, by its dotted name."""
    if isinstance(info, dict):
        yield name, info
        sources = info.get("source_info")
        for key, source in sources.items() if isinstance(sources, dict) else ():
            yield from _sources(source, str(key) if name is None else f"{name}.{key}")


def _has_numbers(info: dict[str, Any], *keys: str) -> bool:
    return all(isinstance(info.get(key), int | float) for key in keys)


def _doing(member: Member) -> str:
    return "which is inside a pass" if member.reading else "which is between passes"
