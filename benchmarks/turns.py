"""Comparing close contenders on a machine whose speed drifts by more than they differ.

All contenders are started, and then take turns of a quarter of a second, while the others'
processes are suspended. Each is timed by a clock that runs only during its own turns.
"""

import bisect
import contextlib
import itertools
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from benchmarks.processes import CONTEXT, DEADLINE, EXITED, Outcome, cpu_seconds, for_ever, running

_Key = TypeVar("_Key")
_TURN = 0.25
_MOST_BATCHES = 2**20


@dataclass
class Contender:
    """Trainers that each read their own `loader()`, and the server that feeds them, if any."""

    loader: Callable[[], Iterable[Any]]
    trainers: int = 1
    server: Callable[[], object] | None = None
    step: Callable[[Any], object] | None = None


def take_turns(
    contenders: Mapping[_Key, Contender], seconds: float, warm_up: int
) -> dict[_Key, Outcome]:
    """Give each contender `seconds` in all, once its trainers have had `warm_up` batches."""
    with contextlib.ExitStack() as stack:
        teams = {key: _Team(contender, warm_up, stack) for key, contender in contenders.items()}
        for _ in range(round(seconds / _TURN)):
            for team in teams.values():
                team.take_turn()
        return {key: team.outcome() for key, team in teams.items()}


class _Team:
    """A contender's processes, warmed up, and suspended except in `take_turn`."""

    def __init__(self, contender: Contender, warm_up: int, stack: contextlib.ExitStack) -> None:
        self._logs = [CONTEXT.RawArray("d", _MOST_BATCHES) for _ in range(contender.trainers)]
        self._servers = [stack.enter_context(running(contender.server))] if contender.server else []
        self._trainers = [
            stack.enter_context(running(_train, contender, log)) for log in self._logs
        ]
        self._groups = {process.pid for process in self._trainers + self._servers}
        stack.callback(self._signal, signal.SIGCONT)
        deadline = time.monotonic() + DEADLINE
        while not all(log[warm_up] for log in self._logs):
            self._check()
            if time.monotonic() > deadline:
                raise TimeoutError(f"A contender gave no {warm_up} batches in {DEADLINE} s.")
            time.sleep(0.01)
        self._signal(signal.SIGSTOP)
        self._cpu_before = self._cpu()
        self._starts: list[float] = []
        self._lengths: list[float] = []

    def take_turn(self) -> None:
        self._check()
        # The clock covers the signalling, so that no contender works off the clock.
        self._starts.append(time.monotonic())
        self._signal(signal.SIGCONT)
        time.sleep(_TURN)
        self._signal(signal.SIGSTOP)
        self._lengths.append(time.monotonic() - self._starts[-1])

    def outcome(self) -> Outcome:
        rate = min(_rate(log, self._starts, self._lengths) for log in self._logs)
        batches = rate * sum(self._lengths)
        spent = zip(self._cpu(), self._cpu_before, strict=True)
        return Outcome(rate, *((after - before) / batches for after, before in spent))

    def _cpu(self) -> list[float]:
        return [sum(map(cpu_seconds, side)) for side in (self._trainers, self._servers)]

    def _signal(self, number: int) -> None:
        for group in self._groups:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)

    def _check(self) -> None:
        if not all(process.is_running() for process in self._trainers + self._servers):
            raise RuntimeError(EXITED)


def _train(contender: Contender, log: Any) -> None:
    for count, batch in enumerate(for_ever(contender.loader())):
        if contender.step is not None:
            contender.step(batch)
        log[count] = time.monotonic()


def _rate(log: Iterable[float], starts: list[float], lengths: list[float]) -> float:
    """Batches a second. A fitted line, unlike a count, is not thrown by batches in bursts."""
    before = [0.0, *itertools.accumulate(lengths)]
    clock = []
    for moment in itertools.takewhile(bool, log):
        if (turn := bisect.bisect(starts, moment) - 1) >= 0:
            clock.append(before[turn] + min(moment - starts[turn], lengths[turn]))
    return 1 / statistics.linear_regression(range(len(clock)), clock).slope
