"""Ctrl-C and SIGTERM, for a server that runs in the main thread."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Terminated(SystemExit):
    """SIGTERM, as an exception in the main thread."""


@contextlib.contextmanager
def signals_raise(also: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Let either signal unwind the stack, unless the program handles it already.

    Python discards an exception that lands in a finalizer. So the handler calls `also`, which
    must end the block without taking a lock, and the exception is raised again after it.
    """
    pid, caught = os.getpid(), []

    def handle(number: int, frame: object) -> None:
        if os.getpid() == pid:
            caught.append(number)
            also()
        elif number == signal.SIGTERM:  # A forked worker has inherited this handler.
            os._exit(128 + number)
        _raise(number)

    is_main = threading.current_thread() is threading.main_thread()
    ours = [n for n, default in _DEFAULTS.items() if is_main and signal.getsignal(n) == default]
    try:
        for number in ours:
            signal.signal(number, handle)
        yield
    finally:
        for number in ours:
            signal.signal(number, _DEFAULTS[number])
    if caught:
        _raise(caught[0])


def _raise(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)
