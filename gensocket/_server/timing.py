"""Where a producer's time goes, from clocks that are read around each stage's `next`."""

import math
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from gensocket._source.adapters import Adapter
from gensocket._source.iterators import timers
from gensocket.producer import Producer

KINDS = ("working", "waiting", "background")
_MEMORY = 5.0
"""Seconds after which a moment weighs 1/e."""
_SERVER = -1
"""In place of a stage's number, while a thread is in none."""


class Timing:
    """`follow` and `close` it from the producer's thread. Any thread may ask for `shares`."""

    def __init__(self) -> None:
        self._stages: list[tuple[str, int]] = []
        """The name and depth of each, every stage before its sources. Numbers index this."""
        self._followed: list[Producer] = []
        self._lock = threading.Lock()
        self._inside: dict[int, tuple[int, float, float]] = {}
        """By thread: its stage, and the wall and CPU clocks when that was last charged."""
        self._seconds: dict[tuple[int, bool], tuple[float, float, float]] = {}
        """By stage and whether on the producer's thread: wall time, CPU time, and as of when."""

    @property
    def in_background(self) -> bool:
        """Whether another thread is in a stage's `next`."""
        return len(self._inside) > 1

    def follow(self, producer: Producer) -> None:
        """Time a producer that is set up. Any after the first are copies of it."""
        parts = list(_walk(producer, "", 0))
        if not self._stages:
            self._stages = [(name, depth) for _, name, depth in parts]
            self._thread = threading.get_ident()
            self._cpu = time.pthread_getcpuclockid(self._thread)
            self._inside[self._thread] = _SERVER, time.monotonic(), time.thread_time()
        for number, (part, _, _) in enumerate(parts[: len(self._stages)]):
            self._followed.append(part)
            timers[id(part)] = partial(self._next, number)

    def close(self) -> None:
        with self._lock:
            self._inside.clear()
        while self._followed:
            timers.pop(id(self._followed.pop()), None)

    def shares(self) -> dict[str, Any] | None:
        """What `status` has under `time`, or `None` while no producer is set up."""
        with self._lock:
            if not self._followed or self._thread not in self._inside:
                return None
            for thread, (number, _, _) in list(self._inside.items()):
                self._move(thread, number)
            now, seconds = time.monotonic(), {}
            for key, (wall, cpu, then) in self._seconds.items():
                kept = math.exp((then - now) / _MEMORY)
                seconds[key] = wall * kept, min(wall, cpu) * kept
        total = sum(wall for (_, is_ours), (wall, _) in seconds.items() if is_ours) or 1

        def of(number: int) -> dict[str, float]:
            wall, cpu = seconds.get((number, True), (0, 0))
            parts = cpu, wall - cpu, seconds.get((number, False), (0, 0))[0]
            return {kind: round(part / total, 3) for kind, part in zip(KINDS, parts, strict=True)}

        stages = [
            {"name": name, "depth": depth} | of(number)
            for number, (name, depth) in enumerate(self._stages)
        ]
        return {"stages": stages, "server": of(_SERVER)["working"], "idle": of(_SERVER)["waiting"]}

    def _next(self, number: int, batches: Iterator[Any]) -> Any:
        thread = threading.get_ident()
        with self._lock:
            caller = self._move(thread, number)
        try:
            return next(batches)
        finally:
            with self._lock:
                self._move(thread, caller)

    def _move(self, thread: int, number: int) -> int:
        """Charge the stage that a thread has been in, and return it. The thread is now in this."""
        is_ours = thread == self._thread
        now, cpu = time.monotonic(), time.clock_gettime(self._cpu) if is_ours else 0.0
        before, since, cpu_since = self._inside.get(thread, (_SERVER, now, cpu))
        wall, used, then = self._seconds.get((before, is_ours), (0.0, 0.0, now))
        kept, weight = math.exp((then - now) / _MEMORY), 1 / (1 + (now - since) / _MEMORY)
        wall, used = wall * kept + (now - since) * weight, used * kept + (cpu - cpu_since) * weight
        self._seconds[before, is_ours] = wall, used, now
        self._inside[thread] = number, now, cpu
        if number == _SERVER and not is_ours:
            del self._inside[thread]
        return before


def _walk(producer: Producer, key: str, depth: int) -> Iterator[tuple[Producer, str, int]]:
    """Like `chain`, with each part's name and depth."""
    name = type(producer.given if isinstance(producer, Adapter) else producer).__name__
    yield producer, key + name, depth
    named = vars(producer).get("sources")
    keys = {id(one): f"{key}: " for key, one in named.items()} if isinstance(named, dict) else {}
    for source in type(producer).wrapped(producer):
        yield from _walk(source, keys.get(id(source), ""), depth + 1)
