"""Waits that Ctrl-C and SIGTERM always end, and when to log a long one.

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
_FIRST_REPORT = 10.0
_LONGEST_SILENCE = 600.0


class Wait:
    """Says when a wait is due to be logged: after `first` seconds, and then ever more rarely."""

    def __init__(self, first: float | None = None, began: float | None = None) -> None:
        self.began = time.monotonic() if began is None else began
        self.report_at = first or _FIRST_REPORT

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def is_due(self) -> bool:
        if due := (waited := self.seconds) >= self.report_at:
            self.report_at = waited + min(2 * waited, _LONGEST_SILENCE)
        return due


def get(items: queue.SimpleQueue[_T]) -> _T:
    while True:
        with contextlib.suppress(queue.Empty):
            return items.get(timeout=_NAP)


def result(future: concurrent.futures.Future[_T]) -> _T:
    """`future.result()`, but Ctrl-C and SIGTERM always end the wait."""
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
