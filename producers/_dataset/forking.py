"""Forking a worker from any thread of any process, a trainer's included."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

import torch

from gensocket._base.careful_fork import CarefulProcess

POLL = 0.25
"""Seconds between looks at whether the other process still lives."""


def fork(work: Callable[[], None]) -> BaseProcess:
    """Run `work` in a child that ignores Ctrl-C and ends when this process does."""
    process = CarefulProcess(target=_child, args=(work, os.getpid()), daemon=True)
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
    while os.getppid() == parent:
        time.sleep(POLL)
    os._exit(1)
