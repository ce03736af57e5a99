"""Servers and trainers as real processes, and a timed race between the trainers."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    import psutil

DEADLINE = 120
EXITED = "A contender's process has exited. Its error is above."
CONTEXT = multiprocessing.get_context("forkserver")
# Nothing here may touch CUDA, as importing diffusers does: the children could not use it.
CONTEXT.set_forkserver_preload(["torch", "gensocket", "psutil"])


def _enter(function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    os.setpgrp()
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    function(*arguments)


@contextlib.contextmanager
def started(function: Callable[..., Any], *arguments: Any) -> Iterator[int]:
    """Call `function` in a new process, which is ended with its children on the way out."""
    process = CONTEXT.Process(target=_enter, args=(function, arguments))
    process.start()
    # Its pipe also closes if we are killed, when a suspended process could not end itself.
    kill = ["sh", "-c", 'read _; kill -s KILL -- "-$0" 2>/dev/null', str(process.pid)]
    guard = subprocess.Popen(kill, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield process.pid
    finally:
        process.terminate()
        process.join(2)
        guard.communicate()
        process.join()


@contextlib.contextmanager
def running(function: Callable[..., Any], *arguments: Any) -> Iterator[psutil.Process]:
    """`started`, for a process to be watched. The GPU check does without psutil."""
    import psutil

    with started(function, *arguments) as pid:
        try:
            process = psutil.Process(pid)
        except psutil.NoSuchProcess:
            raise RuntimeError(EXITED) from None
        yield process


def cpu_seconds(process: psutil.Process) -> float:
    """Of a process, and of its children living or dead."""
    times = [member.cpu_times() for member in (process, *process.children(recursive=True))]
    return sum(t.user + t.system + t.children_user + t.children_system for t in times)


@dataclass
class Outcome:
    rate: float
    """Batches a second, for the slowest trainer."""
    trainers_cpu: float
    server_cpu: float
    """Both in CPU-seconds for each batch."""


def race(
    loader: Callable[[], Iterable[Any]],
    trainers: int,
    seconds: float,
    *,
    warm_up: int = 20,
    step: Callable[[Any], object] | None = None,
    server: psutil.Process | None = None,
    deadline: float = DEADLINE,
) -> Outcome:
    """Let each trainer read its own `loader()`, all at once, for `seconds` after warming up."""
    barrier, results = CONTEXT.Barrier(trainers + 1), CONTEXT.Queue()
    with contextlib.ExitStack() as stack:
        for _ in range(trainers):
            stack.enter_context(started(_train, loader, seconds, warm_up, step, barrier, results))
        barrier.wait(deadline)
        before = cpu_seconds(server) if server else 0.0
        reports = [results.get(timeout=seconds + deadline) for _ in range(trainers)]
        spent = cpu_seconds(server) - before if server else 0.0
    batches = max(count for count, _, _ in reports)
    rate = min(count / elapsed for count, elapsed, _ in reports)
    return Outcome(rate, sum(cpu / count for count, _, cpu in reports), spent / batches)


def _train(
    loader: Callable[[], Iterable[Any]],
    seconds: float,
    warm_up: int,
    step: Callable[[Any], object] | None,
    barrier: Any,
    results: Any,
) -> None:
    source = loader()
    for count, batch in enumerate(for_ever(source), -warm_up):
        if step is not None:
            step(batch)
        if count == 0:
            barrier.wait(DEADLINE)
            start, cpu = time.perf_counter(), time.process_time()
        elif count > 0 and (elapsed := time.perf_counter() - start) >= seconds:
            results.put((count, elapsed, time.process_time() - cpu))
            break
    if hasattr(source, "close"):
        source.close()
    signal.pause()


def for_ever(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader
