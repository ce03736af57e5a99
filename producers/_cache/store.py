"""One source's samples in an SQLite file. `docs/cache.md` has the format."""

import contextlib
import errno
import json
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gensocket.kit import UsageError

VERSION = 1
SUFFIX = ".gensocket-cache"
_LOCK_SECONDS = 30
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value BLOB NOT NULL)",
    "CREATE TABLE IF NOT EXISTS samples (number INTEGER PRIMARY KEY, data BLOB)",
    f"PRAGMA user_version = {VERSION}",
)
# A query may have only so many parameters, so the numbers go as one.
_AMONG = "FROM samples WHERE number IN (SELECT value FROM json_each(?))"


class Store:
    """Rows are only ever added, and the first writer's stays. Any thread or process may call.

    It keeps SQLite's rollback journal: a write-ahead log needs memory that all users share, which
    two machines do not have, and room on the disk even to read.
    """

    def __init__(self, folder: str, key: str, most_bytes: float) -> None:
        self.file = Path(folder, key + SUFFIX)
        self.stopped: str | None = None
        """Why nothing more is added, as a warning."""
        self._most_bytes, self._lock = most_bytes, threading.Lock()
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            if not (self.file.exists() or os.access(folder, os.W_OK)):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            self._open(self.file)
        except (OSError, sqlite3.OperationalError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise UsageError(
                    f"Cannot keep a cache in {folder!r}: {error.strerror}. Set path to a folder "
                    "that you may write to."
                ) from None
            self._open(":memory:")
            self._stop(error)
        except sqlite3.DatabaseError as error:
            raise self._unreadable(error) from None

    def _open(self, file: Path | str) -> None:
        self._db = db = sqlite3.connect(file, _LOCK_SECONDS, check_same_thread=False)
        try:
            [[version]] = db.execute("PRAGMA user_version")
            if version > VERSION:
                raise UsageError(
                    f"The cache {str(file)!r} has format {version}, and this gensocket reads up "
                    f"to {VERSION}. Upgrade gensocket, or set another path."
                )
            if not version:
                db.executescript(";".join(["BEGIN IMMEDIATE", *_SCHEMA, "COMMIT"]))
        except BaseException:
            db.close()
            raise

    def present(self, numbers: list[int]) -> set[int]:
        return {number for [number] in self._read(f"SELECT number {_AMONG}", json.dumps(numbers))}

    def samples(self, numbers: list[int]) -> dict[int, bytes | None]:
        """The data of those that are here. It is `None` for one that the source skipped."""
        return dict(self._read(f"SELECT number, data {_AMONG}", json.dumps(numbers)))

    def has_all(self, size: int) -> bool:
        return self._read("SELECT count(*) FROM samples WHERE number < ?", size)[0][0] == size

    def note(self, name: str) -> Any:
        found = self._read("SELECT value FROM notes WHERE name = ?", name)
        return found[0][0] if found else None

    def set_note(self, name: str, value: bytes | str, *, replace: bool = True) -> None:
        verb = "REPLACE" if replace else "IGNORE"
        self._write(f"INSERT OR {verb} INTO notes VALUES (?, ?)", [(name, value)], len(value))

    def add(self, samples: Mapping[int, bytes | None]) -> bool:
        """Store all of them or none. Returns whether every one was new, and is now here."""
        size = sum(len(data or b"") for data in samples.values())
        query = "INSERT OR IGNORE INTO samples VALUES (?, ?)"
        return self._write(query, list(samples.items()), size) == len(samples)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _read(self, query: str, *values: Any) -> list[Any]:
        try:
            with self._lock:
                return self._db.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise self._unreadable(error) from None

    def _write(self, query: str, rows: list[Any], size: int) -> int:
        if self.stopped:
            return 0
        try:
            with self._lock, self._db:
                self._db.execute("BEGIN IMMEDIATE")  # So that two servers cannot both just fit.
                if self._has_room(size):
                    return self._db.executemany(query, rows).rowcount
        except (sqlite3.OperationalError, sqlite3.DataError, OverflowError) as error:
            self._stop(error)
        except sqlite3.DatabaseError as error:
            raise self._unreadable(error) from None
        return 0

    def _has_room(self, size: int) -> bool:
        sizes = dict(_files(self.file.parent))
        if sum(sizes.values()) + size <= self._most_bytes:
            return True
        others = sum(sizes.values()) - sizes.get(self.file, 0)
        self.stopped = (
            f"The cache in {str(self.file.parent)!r} is full at max_gb={self._most_bytes / 1e9:g}, "
            "so samples that it lacks are made each time. Raise max_gb"
        ) + (
            f", or delete the {others / 1e9:.2g} GB of files there other than {self.file.name}."
            if others
            else "."
        )
        return False

    def _stop(self, error: Exception) -> None:
        self.stopped = (
            f"The cache in {str(self.file.parent)!r} takes no more samples ({error}), so those "
            "that it lacks are made each time. Check the free space and permissions, and restart."
        )

    def _unreadable(self, error: Exception) -> UsageError:
        fix = "Delete that file, and its samples are made again."
        if "locked" in str(error):
            fix = f"Resume or end the other server that has held it for {_LOCK_SECONDS} s."
        return UsageError(f"Cannot read the cache {str(self.file)!r}: {error}. {fix}")


def _files(folder: Path) -> Iterator[tuple[Path, int]]:
    for file in folder.glob(f"*{SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):
            yield file, file.stat().st_size


def other_facts(own: Path) -> Iterator[dict[str, str]]:
    """What the folder's other files were made from, as far as that can be read at once."""
    for file, _ in _files(own.parent):
        if file != own:
            uri = f"{file.as_uri()}?mode=ro"
            with (
                contextlib.suppress(sqlite3.Error),
                contextlib.closing(sqlite3.connect(uri, 0, uri=True)) as db,
            ):
                if db.execute("PRAGMA user_version").fetchone()[0] == VERSION:
                    query = "SELECT value FROM notes WHERE name = 'facts'"
                    yield from (json.loads(text) for [text] in db.execute(query).fetchall())
