"""What the runs on a name have agreed on, for as long as one of them lives.

It is a file in the streams' folder on which each run holds a shared lock. So it outlasts any one
server, and a run that arrives while the others replace theirs cannot change the terms.
"""

import contextlib
import fcntl
import json
import os
import tempfile
from multiprocessing.util import Finalize
from pathlib import Path
from typing import IO, Any

from gensocket._base.errors import UsageError
from gensocket._base.forks import close_in_children
from gensocket._wire.address import stream_dir

_VERSION = 1


class Claim:
    """`terms` are those of the first run, which are `proposal` if this is it."""

    def __init__(self, name: str, proposal: dict[str, Any]) -> None:
        path = stream_dir() / name
        while (file := _join(path) or _found(path, proposal)) is None:
            pass
        self.close = Finalize(self, _leave, (file, path), exitpriority=-1)
        file.seek(0)
        self.terms: dict[str, Any] = json.load(file)
        if self.terms.get("version") != _VERSION:
            self.close()
            raise UsageError(
                f"{name} is held by runs of another gensocket release. Choose another name."
            )


def is_held(name: str) -> bool:
    _drop_if_free(path := stream_dir() / name)
    return path.exists()


def _join(path: Path) -> IO[bytes] | None:
    _drop_if_free(path)
    try:
        file = close_in_children(path.open("rb"))
    except FileNotFoundError:
        return None
    fcntl.flock(file, fcntl.LOCK_SH)
    if _is_at(file, path):
        return file
    file.close()
    return None


def _found(path: Path, terms: dict[str, Any]) -> IO[bytes] | None:
    """The file gets its name only once it is whole and locked."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    file = close_in_children(open(descriptor, "w+b"))  # noqa: SIM115
    try:
        file.write(json.dumps({"version": _VERSION, **terms}).encode())
        file.flush()
        fcntl.flock(file, fcntl.LOCK_SH)
        os.link(draft, path)
    except FileExistsError:
        file.close()
        return None
    finally:
        os.unlink(draft)
    return file


def _leave(file: IO[bytes], path: Path) -> None:
    fcntl.flock(file, fcntl.LOCK_UN)  # A child that is just being forked may have it open too.
    file.close()
    _drop_if_free(path)


def _drop_if_free(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError, BlockingIOError), path.open("rb") as file:
        fcntl.flock(close_in_children(file), fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _is_at(file, path):
            path.unlink()


def _is_at(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
