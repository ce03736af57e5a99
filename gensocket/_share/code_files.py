"""The code that a shared producer's process has loaded, so that no run gets an outdated one."""

import contextlib
import itertools
import json
import os
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from gensocket._wire.address import is_live, stream_dir


def list_of(name: str) -> Path:
    return stream_dir() / f"{name}.code"


class ImportLog:
    """Lists each module's file as this process, or a worker forked from it, imports it."""

    def __init__(self, name: str) -> None:
        self._path = list_of(name)
        self._note(vars(module).get("__file__") for module in list(sys.modules.values()) if module)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if (spec := PathFinder.find_spec(name, path)) is not None:
            self._note([spec.origin])

    def _note(self, files: Iterable[Any]) -> None:
        lines = [json.dumps([file, _changed_at(file)]) for file in files if isinstance(file, str)]
        with contextlib.suppress(OSError), self._path.open("ab", buffering=0) as log:
            log.write("".join(f"{line}\n" for line in lines).encode())


def current_name(stem: str) -> str:
    """That of a running server of `stem` whose code is unchanged, or else a free one."""
    running = [door.stem for door in stream_dir().glob(f"{stem}*.door") if is_live(door.stem)]
    current = (name for name in sorted(running) if not _is_outdated(name))
    names = (f"{stem}.{edits}" if edits else stem for edits in itertools.count())
    return next(current, None) or next(name for name in names if name not in running)


def _is_outdated(name: str) -> bool:
    """Whether a file has changed since the server of `name` imported it."""
    try:
        *lines, _ = list_of(name).read_bytes().split(b"\n")
    except FileNotFoundError:
        return False
    # A module that is gone, as a temporary one is, has no newer code to offer.
    return any(_changed_at(file) not in (then, None) for file, then in map(json.loads, lines))


def _changed_at(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None
