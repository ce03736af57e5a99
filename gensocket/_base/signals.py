"""Ctrl-C and SIGTERM, for a server that runs in the main thread."""

import contextlib
import functools
import logging  # noqa: F401  (Its fork hooks must be registered before ours.)
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NoReturn

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
_fork = threading.local()
# Written in C, so that no handler can run inside them. They enclose the hooks of `logging`.
os.register_at_fork(
    before=functools.partial(setattr, _fork, "under_way", True),
    after_in_parent=functools.partial(setattr, _fork, "under_way", False),
    after_in_child=functools.partial(setattr, _fork, "under_way", False),
)
_put_off: list[int] = []


class Terminated(SystemExit):
    """SIGTERM, as an exception in the main thread."""


@contextlib.contextmanager
def signals_raise(also: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Let either signal unwind the stack, unless the program handles it already.

    Python discards an exception that lands in a finalizer. So the handler calls `also`, which
    must end the block without taking a lock, and the exception is raised again after it.
    One that lands in a fork's hooks would also leave their locks taken, so there it is put off.
    So is one that lands as a `with` takes or frees a lock.
    """
    pid, caught = os.getpid(), []

    def handle(number: int, frame: FrameType | None) -> None:
        if os.getpid() == pid:
            caught.append(number)
            also()
            if getattr(_fork, "under_way", False):
                _put_off.append(number)
                return
            if len(caught) == 1 and _turns_a_lock(frame):  # A second also ends a wait for the lock.
                sys.setprofile(functools.partial(_raise_at_next_call, number))
                return
        elif number == signal.SIGTERM:  # A forked worker has inherited this handler.
            os._exit(128 + number)
        _raise(number)

    is_main = threading.current_thread() is threading.main_thread()
    ours = [n for n, default in _DEFAULTS.items() if is_main and signal.getsignal(n) == default]
    with handlers_restored(ours):
        for number in ours:
            signal.signal(number, handle)
        try:
            yield
        finally:
            if ours:
                _put_off.clear()
    if caught:
        _raise(caught[0])


def _turns_a_lock(frame: FrameType | None) -> bool:
    """These wrap a lock in Python, so an exception in them leaves it taken.

    A DataLoader's clean-up would then wait for ever for its own queue.
    """
    return (
        frame is not None
        and frame.f_code.co_name in ("__enter__", "__exit__")
        and frame.f_globals.get("__name__") in ("threading", "multiprocessing.synchronize")
    )


def _raise_at_next_call(number: int, frame: FrameType, event: str, _: object) -> None:
    """A profile function, which Python removes once it has raised."""
    if event in ("call", "c_call") and not _turns_a_lock(frame):
        _raise(number)


def raise_put_off() -> None:
    """After a fork: raise for a signal that came during it."""
    if _put_off and threading.current_thread() is threading.main_thread():
        _raise(_put_off.pop())


@contextlib.contextmanager
def first_signal_deferred(note: Callable[[], None]) -> Iterator[None]:
    """Call `note` for the first signal, and handle it after the block. A second is not put off."""
    ours, caught = [n for n in _DEFAULTS if callable(signal.getsignal(n))], []

    def catch(number: int, frame: object) -> None:
        note()
        caught.append(number)
        handlers.close()

    with handlers_restored(ours) as handlers:
        for number in ours:
            signal.signal(number, catch)
        yield
    if caught:
        signal.raise_signal(caught[0])


def handlers_restored(numbers: Iterable[int]) -> contextlib.ExitStack:
    """Closing it puts back the handlers that those signals have now."""
    stack = contextlib.ExitStack()
    for number in numbers:
        stack.callback(signal.signal, number, signal.getsignal(number))
    return stack


def _raise(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)
