"""The files that a read opens through Python, so that another run can tell whether they changed."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

Files = dict[Any, tuple[int, int, int] | None]
"""By path, as it was opened: its inode, size and time, or `None` if it was not there."""
_watched: list[Files] = []


def stamp(path: Any) -> tuple[int, int, int] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


@contextlib.contextmanager
def watching(files: Files) -> Iterator[None]:
    _listen()
    _watched.append(files)
    try:
        yield
    finally:
        _watched.pop()


@functools.cache
def _listen() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if _watched and event == "open":
        path, _, flags = arguments
        is_read = not (isinstance(path, int) or flags & os.O_WRONLY)
        # Whether a read imports a module depends on what its script has imported.
        if is_read and not (path := os.fsdecode(path)).endswith((".py", ".pyc")):
            _watched[-1].setdefault(path, stamp(path))
