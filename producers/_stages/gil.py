"""Keeping a busy thread from starving the rest of its process."""

import contextlib
import sys
import threading
from collections.abc import Iterator

_INTERVAL = 2e-5
_lock = threading.Lock()
_before: list[float] = []
"""The interval that each open block found."""


@contextlib.contextmanager
def quick_switches() -> Iterator[None]:
    """While any such block is open, a thread that wants the GIL gets it almost at once.

    Serving a batch lets go of the GIL at each torch or socket call. Beside a source that runs
    Python code, getting it back takes the whole switch interval each time: 5 ms by default.
    The interval costs nothing while no thread waits.
    """
    with _lock:
        _before.append(sys.getswitchinterval())
        sys.setswitchinterval(min(_INTERVAL, _before[0]))
    try:
        yield
    finally:
        with _lock:
            sys.setswitchinterval(_before.pop())
