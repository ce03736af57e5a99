"""Waits that Ctrl-C and SIGTERM always end.

Python runs a signal's handler in the main thread, between bytecodes. A signal that comes just
before that thread sleeps, or that another thread takes, does not wake it. So it never sleeps long.
"""

import concurrent.futures
import contextlib
import math
import queue
import threading
import time
from typing import TypeVar

_T = TypeVar("_T")
_NAP = 0.25


def get(items: queue.SimpleQueue[_T]) -> _T:
    while True:
        with contextlib.suppress(queue.Empty):
            return items.get(timeout=_NAP)


def result(future: concurrent.futures.Future[_T]) -> _T:
    while not future.done():
        concurrent.futures.wait([future], _NAP)
    return future.result()


def join(thread: threading.Thread) -> None:
    while thread.is_alive():
        thread.join(_NAP)


def wait(event: threading.Event, timeout: float | None) -> None:
    end = time.monotonic() + (math.inf if timeout is None else timeout)
    while (left := end - time.monotonic()) > 0 and not event.wait(min(left, _NAP)):
        pass
