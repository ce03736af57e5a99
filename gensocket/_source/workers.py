"""Calling an object's methods in worker processes, for a served DataLoader and for producers.

Torch's own workers would not do. They are seeded once, draw from their caller's generator, take
their requests from a sampler that is fixed at construction, and need room in /dev/shm.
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
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils.data._utils import collate as stock

from gensocket._base.careful_fork import fork_worker
from gensocket._base.errors import GensocketError, UsageError
from gensocket._base.forks import close_in_children
from gensocket._memory.recycle import LARGE
from gensocket._source import draws
from gensocket._source.iterators import read_ahead
from gensocket._source.mailbox import Inbox, Outbox, dumps, is_plain
from gensocket._source.tied_loaders import PROCESSES

_POLL = 0.25  # Seconds between looks at whether a worker still lives.
_LENT = 2  # Of a worker's results, those that may lie in its mailboxes. Further ones are copied.
_outbox: Outbox | None = None
"""In a worker, where the result of the current call goes."""


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Workers:
    """Processes that each hold a copy of `target`, until `close` or this process's end.

    With a `count` of 0, calls run here and leave the global generators as they were. Off the main
    thread a trainer may be using those, so one worker is then started after all. Each worker is
    given `ahead` calls at a time, and `timeout` seconds for each if that is not 0.
    """

    def __init__(
        self, target: object, count: int, ahead: int = 2, timeout: float = 0, method: str = "fork"
    ) -> None:
        self._target, self._ahead = target, ahead
        self._start = partial(_Worker, target, ahead, timeout, method)
        self._workers: list[_Worker] = []
        try:
            self._workers.extend(self._start() for _ in range(count))
        except BaseException:
            self.close()
            raise

    def map(self, method: str, calls: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
        """Results and errors in the order of `calls`, which the workers take in turn."""
        calls = iter(calls)
        while not self._workers and on_main_thread():
            if (arguments := next(calls, None)) is None:
                return
            with draws.restored(draws.GLOBAL):
                result = getattr(self._target, method)(*arguments)
            yield result
        self._workers = self._workers or [self._start()]
        turns, depth = itertools.cycle(self._workers), self._ahead * len(self._workers) + 1
        for result in read_ahead(lambda call: next(turns).submit(method, call), calls, depth):
            yield result()

    def call(self, method: str, *arguments: Any) -> Any:
        return next(self.map(method, [arguments]))

    def close(self, patience: float = 0) -> None:
        """A worker that is in a call has `patience` seconds to finish it."""
        # In a fork their pipes are closed already, and they are not its own to end.
        workers = [worker for worker in self._workers if not worker.pipe.closed]
        self._workers, end = [], time.monotonic() + patience
        with contextlib.ExitStack() as stack:
            for worker in workers:
                stack.callback(worker.kill)
                worker.pipe.close()
            for worker in workers:
                worker.process.join(max(0, end - time.monotonic()))


class _Worker:
    def __init__(self, target: object, ahead: int, timeout: float, method: str) -> None:
        self._ahead, self._timeout = ahead, timeout
        self._waiting: deque[tuple[int, list[Any]]] = deque()
        """For each call under way, its mailbox and the list that will get its outcome."""
        self._boxes: dict[int, Inbox] = defaultdict(Inbox)
        self.pipe, theirs = multiprocessing.Pipe()
        close_in_children(self.pipe)
        with theirs:
            work = partial(_work, target, theirs)
            if method == "fork":
                self.process = fork_worker(work)
            else:
                self.process = PROCESSES[method](target=work, daemon=True)
                self.process.start()

    def submit(self, method: str, arguments: tuple[Any, ...]) -> Callable[[], Any]:
        """Start a call. The function returned waits for its result, and may be thrown away."""
        if len(self._waiting) == self._ahead:
            self._collect()
        taken = {number for number, _ in self._waiting}
        taken |= {number for number, box in self._boxes.items() if box.is_lent}
        number = next(number for number in itertools.count() if number not in taken)
        try:
            self.pipe.send_bytes(dumps((number, method, arguments)))
        except ConnectionError:
            raise self._died() from None
        outcome: list[Any] = []
        self._waiting.append((number, outcome))

        def result() -> Any:
            while not outcome:
                self._collect()
            if (trace := outcome.pop()) is not None:
                raise outcome.pop() from _WorkerTraceback(trace)
            return outcome.pop()

        return result

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self.process.close()
        self._boxes.clear()

    def _collect(self) -> None:
        self._receive(box := self._boxes[self._waiting[0][0]])
        outcome = self._waiting.popleft()[1]
        try:
            outcome.extend(box.get(lend=sum(one.is_lent for one in self._boxes.values()) < _LENT))
        except Exception as error:  # It belongs to that call, which may not be the one awaited.
            outcome.extend((error, traceback.format_exc()))

    def _receive(self, box: Inbox) -> None:
        began = time.monotonic()
        # Another fork of this process may hold the worker's end of the pipe open.
        while not self.pipe.poll(_POLL):
            if not self.process.is_alive():
                raise self._died()
            if 0 < self._timeout < time.monotonic() - began:
                raise GensocketError(f"A dataset worker timed out after {self._timeout} seconds.")
        try:
            box.receive(self.pipe)
        except (EOFError, ConnectionError):
            raise self._died() from None

    def _died(self) -> GensocketError:
        self.process.join(1)
        code = self.process.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return GensocketError(
            f"A dataset worker (pid {self.process.pid}) died: {cause}. If memory ran out, lower "
            "num_workers or batch_size. Otherwise look for a crash in the dataset's own code."
        )


class _WorkerTraceback(Exception):
    """Where in the worker an error was raised."""


def _work(target: object, pipe: Connection) -> None:
    global _outbox
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _reopen_files()
    if stock.default_collate_fn_map[torch.Tensor] is stock.collate_tensor_fn:
        stock.default_collate_fn_map[torch.Tensor] = _stack
    boxes: dict[int, Outbox] = defaultdict(Outbox)
    with contextlib.suppress(EOFError, ConnectionError):  # The parent has closed the pipe.
        while True:
            number, method, arguments = pickle.loads(pipe.recv_bytes())
            _outbox = boxes[number]
            try:
                _send(_outbox, getattr(target, method)(*arguments))
            except Exception as error:
                _outbox.put((_portable(error), f"\n{traceback.format_exc()}"))
            with contextlib.suppress(Exception):  # A worker may end by SIGKILL, with no flush.
                sys.stdout.flush()
            _outbox.announce(pipe)


def _send(box: Outbox, result: Any) -> None:
    try:
        box.put((result, None))
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise UsageError(
            f"A worker cannot send its batch ({error}). Have the dataset and collate_fn return "
            "tensors and plain data."
        ) from None


def _portable(error: Exception) -> Exception:
    """`error`, or a stand-in if it would not survive the trip."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _reopen_files() -> None:
    """A fork shares its place in each open file, so one reader would move another's."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if stat.S_ISREG(os.fstat(fd).st_mode) and flags & os.O_ACCMODE == os.O_RDONLY:
                with open(f"/proc/self/fd/{fd}", "rb", buffering=0) as own:
                    own.seek(os.lseek(fd, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), fd, os.get_inheritable(fd))


def collate(samples: list[Any]) -> Any:
    """`default_collate`. A worker stacks where its parent will read, so it must keep none of it."""
    functions = stock.default_collate_fn_map
    if functions[torch.Tensor] is _stack:
        functions = functions | {torch.Tensor: partial(_stack, box=_outbox)}
    return stock.collate(samples, collate_fn_map=functions)


def _stack(rows: list[Any], box: Outbox | None = None, **options: Any) -> Any:
    """As a DataLoader's worker stacks tensors, but not in /dev/shm."""
    first = rows[0]
    is_alike = all(getattr(row, "dtype", None) == first.dtype for row in rows)
    if not (is_plain(first) and is_alike) or first.requires_grad:
        return stock.collate_tensor_fn(rows, **options)
    size = first.nbytes * len(rows)
    if box is not None and size >= LARGE:
        out = torch.from_numpy(box.reserve(size)).view(first.dtype).view(len(rows), *first.shape)
    else:
        out = torch.empty((len(rows), *first.shape), dtype=first.dtype, device="cpu")
    return torch.stack(rows, out=out)
