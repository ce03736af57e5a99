"""Forking a worker from any thread of any process, a trainer's included."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

import numpy as np
import torch

POLL = 0.25
"""Seconds between looks at whether the other process still lives."""

_forking = threading.local()


def fork(work: Callable[[], None]) -> BaseProcess:
    """Run `work` in a child that ignores Ctrl-C and ends when this process does.

    A fork copies each lock as it is, so the child could never use a generator that another
    thread was drawing from. That is ruled out for NumPy's, and made unlikely for torch's.
    """
    lock = np.random.get_bit_generator().lock  # type: ignore[attr-defined]
    process = multiprocessing.get_context("fork").Process(
        target=_child, args=(work, lock.release, os.getpid()), daemon=True
    )
    # A daemon may have no children lest it orphan them, but this one ends with its parent.
    parent = multiprocessing.current_process()
    with lock:
        was_daemon, parent.daemon = parent.daemon, False
        _forking.now = True
        try:
            process.start()
        finally:
            _forking.now = False
            parent.daemon = was_daemon
    return process


def _wait_out_a_draw() -> None:
    # Torch's lock cannot be held from Python. This waits for it, and as the last thing before
    # the fork it leaves the other thread no turn at the GIL to start its next draw.
    if getattr(_forking, "now", False):
        torch.get_rng_state()


os.register_at_fork(before=_wait_out_a_draw)


def _child(work: Callable[[], None], release: Callable[[], None], parent: int) -> None:
    try:
        release()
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
    while os.getppid() == parent:
        time.sleep(POLL)
    os._exit(1)
