"""Forking workers from a process in which another thread, a trainer's, uses its generators.

A fork copies each lock as it is, so a child could never seed a generator that was in use.
"""

import gc
import multiprocessing.context
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import GensocketError
from gensocket._base.lifeline import TiedProcess

_ATTEMPTS = 12
_forking = threading.local()


class CarefulProcess(TiedProcess, multiprocessing.context.ForkProcess):
    """NumPy's lock is held across the fork. Torch's cannot be, so a child that hangs is redone."""

    _lock: Any
    _ready: Connection

    @staticmethod
    def _Popen(process: Any) -> Any:
        for attempt in range(_ATTEMPTS):
            ready, process._ready = multiprocessing.Pipe(duplex=False)
            process._lock = np.random.get_bit_generator().lock  # type: ignore[attr-defined]
            with ready:
                with process._ready, process._lock:
                    _forking.now = True
                    try:
                        child = multiprocessing.context.ForkProcess._Popen(process)
                    finally:
                        _forking.now = False
                is_ready = False
                try:
                    if is_ready := ready.poll(1 + attempt // 2):
                        return child
                finally:
                    if not is_ready:  # A signal may land anywhere, so wait only after the kill.
                        child.kill()
                        child.wait()
        raise GensocketError(
            "Workers hang as they start, on a lock that another thread of this process holds. "
            "Serve the data from a process of its own."
        )

    def prepare(self) -> None:
        self._lock.release()
        # Hang now, if at all. Seeding takes the lock of the generator, and of each kind of device.
        torch.manual_seed(torch.initial_seed())
        with self._ready:
            self._ready.send_bytes(b"")


class _Worker(CarefulProcess):
    def terminate(self) -> None:
        """A worker ignores SIGTERM."""
        self.kill()


def fork_worker(work: Callable[[], None]) -> BaseProcess:
    """Run `work` in a child, forked safely from any thread, that ends when this process does.

    It ignores Ctrl-C and SIGTERM, so stop it with `kill()`. Its exit status is never 0.
    """
    process = _Worker(target=_child, args=(work, os.getpid()), daemon=True)
    # A daemon may have no children lest it orphan them, but this one ends with its parent.
    parent = multiprocessing.current_process()
    was_daemon, parent.daemon = parent.daemon, False
    try:
        process.start()
    finally:
        parent.daemon = was_daemon
    return process


def _child(work: Callable[[], None], parent: int) -> None:
    try:
        signal.set_wakeup_fd(-1)
        # Both may be sent to the whole process group. The parent decides what they mean.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        gc.freeze()  # Collecting the parent's objects would copy their pages, and finalize them.
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
        torch.set_num_threads(1)
        work()
    finally:
        os._exit(1)


def _end_with(parent: int) -> None:
    """A fork from C runs no hooks, so one that outlives the parent keeps the lifeline open."""
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)


def _wait_out_a_draw() -> None:
    # As the last thing before the fork, this leaves the other thread no turn at the GIL to start
    # its next draw, which makes a second attempt rare.
    if getattr(_forking, "now", False):
        torch.get_rng_state()


os.register_at_fork(before=_wait_out_a_draw)
