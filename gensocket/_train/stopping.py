"""Ctrl-C and SIGTERM let each job finish its step and save. A file tells all of a sweep's jobs."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

FILE = ".stop"


@contextlib.contextmanager
def put_off(flag: Path) -> Iterator[None]:
    """Inside it, the first of those signals only creates `flag`. The second acts as it did."""

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def ask(*_: object) -> None:
        flag.touch()
        restore()

    before = {number: signal.signal(number, ask) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        restore()
