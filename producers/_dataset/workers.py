"""Calling an object's methods in forked workers, or in this process, behind one interface.

A DataLoader would not do: it seeds per worker, draws from its caller's generator, takes its
requests from a sampler fixed at construction, and puts each batch in fresh /dev/shm pages.
"""

import contextlib
import fcntl
import itertools
import multiprocessing
import os
import pickle
import signal
import stat
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

from gensocket import GensocketError
from gensocket.kit import Recycler, fork_worker, read_ahead
from gensocket.producers._dataset.results import Mailbox, dumps
from gensocket.producers._dataset.seeding import globals_restored

_AHEAD = 2  # Calls in flight per worker.
_POLL = 0.25  # Seconds between looks at whether a worker still lives.


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class InProcess:
    """Runs each call at once, and leaves the global generators as they were.

    Off the main thread those may be in use by a trainer, so `target` then moves to a worker.
    """

    def __init__(self, target: object) -> None:
        self._target = target
        self._moved: Workers | None = None

    def map(self, method: str, calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        calls = iter(calls)
        for arguments in calls:
            if self._moved is None and not on_main_thread():
                self._moved = Workers(self._target, 1)
            if self._moved is not None:
                yield from self._moved.map(method, itertools.chain([arguments], calls))
                return
            with globals_restored():
                result = getattr(self._target, method)(*arguments)
            yield result

    def close(self) -> None:
        if self._moved is not None:
            self._moved.close()


class Workers:
    """Processes that each hold a forked copy of `target`, until `close` or this process's end."""

    def __init__(self, target: object, count: int) -> None:
        self._workers: list[_Worker] = []
        buffers = Recycler(keep=_AHEAD * count + 4)
        try:
            for _ in range(count):
                self._workers.append(_Worker(target, buffers))
        except BaseException:
            self.close()
            raise

    def map(self, method: str, calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """Results and errors in the order of `calls`, which is read only a little ahead."""
        turns, depth = itertools.cycle(self._workers), _AHEAD * len(self._workers)
        for result in read_ahead(lambda call: next(turns).submit(method, call), calls, depth):
            yield result()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()


class _Worker:
    def __init__(self, target: object, buffers: Recycler) -> None:
        self._buffers = buffers
        self._boxes = deque(Mailbox() for _ in range(_AHEAD))
        self._waiting: deque[list[Any]] = deque()
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = fork_worker(partial(_work, target, theirs, self._boxes))
        # Also runs if the worker is forgotten: at exit, multiprocessing would wait for it.
        self.close = Finalize(self, _stop, (self._process, self._pipe, self._boxes), exitpriority=0)

    def submit(self, method: str, arguments: tuple[Any, ...]) -> Callable[[], Any]:
        """Start a call. The function returned waits for its result, and may be thrown away."""
        if len(self._waiting) == _AHEAD:
            self._collect()
        try:
            self._pipe.send_bytes(dumps((method, arguments)))
        except ConnectionError:
            raise self._died() from None
        outcome: list[Any] = []
        self._waiting.append(outcome)

        def result() -> Any:
            while not outcome:
                self._collect()
            value, trace = outcome
            if trace is not None:
                raise value from _WorkerTraceback(trace)
            return value

        return result

    def _collect(self) -> None:
        sizes = self._receive()
        box, outcome = self._boxes[0], self._waiting.popleft()
        self._boxes.rotate(-1)
        try:
            outcome.extend(box.get(sizes, self._buffers))
        except Exception as error:  # It belongs to that call, which may not be the one awaited.
            outcome.extend((error, traceback.format_exc()))

    def _receive(self) -> Any:
        # Another fork of this process may hold the worker's end of the pipe open.
        while not self._pipe.poll(_POLL):
            if not self._process.is_alive():
                raise self._died()
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise self._died() from None

    def _died(self) -> GensocketError:
        self._process.join(1)
        code = self._process.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return GensocketError(
            f"A dataset worker (pid {self._process.pid}) died: {cause}. If memory ran out, lower "
            "num_workers or batch_size. Otherwise look for a crash in the dataset's own code."
        )


def _stop(process: Any, pipe: Connection, boxes: Iterable[Mailbox]) -> None:
    process.kill()
    process.join()
    process.close()
    pipe.close()
    for box in boxes:
        box.close()


class _WorkerTraceback(Exception):
    """Where in the worker an error was raised."""


def _work(target: object, pipe: Connection, boxes: deque[Mailbox]) -> None:
    reopen_files()
    while True:
        method, arguments = pickle.loads(pipe.recv_bytes())
        try:
            sizes = boxes[0].put((getattr(target, method)(*arguments), None))
        except Exception as error:
            sizes = boxes[0].put((_portable(error), f"\n{traceback.format_exc()}"))
        boxes.rotate(-1)
        with contextlib.suppress(Exception):  # A worker ends by SIGKILL, with no flush.
            sys.stdout.flush()
        pipe.send(sizes)


def reopen_files() -> None:
    """A fork shares its place in each open file, so one reader would move another's."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if stat.S_ISREG(os.fstat(fd).st_mode) and flags & os.O_ACCMODE == os.O_RDONLY:
                with open(f"/proc/self/fd/{fd}", "rb", buffering=0) as own:
                    own.seek(os.lseek(fd, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), fd, os.get_inheritable(fd))


def _portable(error: Exception) -> Exception:
    """`error`, or a stand-in if it would not survive the trip."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
