"""One source's samples in an SQLite file. `docs/formats.md` has the format."""

import contextlib
import errno
import json
import random
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gensocket.kit import UsageError

VERSION = 2
SUFFIX = ".gensocket-cache"
_LOCK_SECONDS = 30
_DAMAGE = (sqlite3.DatabaseError, UnicodeDecodeError)  # The latter, if SQLite quotes damaged text.
_PAGES = "PRAGMA page_size = 16384"  # Fewer reads a sample, which pays for the checksum.
_RESIDUE = 0x2144DF1C
"""The CRC-32 of any bytes that are followed by their own."""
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

    def __init__(self, file: Path, most_bytes: float) -> None:
        self.file, folder = file, str(file.parent)
        self.stopped: str | None = None
        """Why nothing more is added, as a warning."""
        self._most_bytes, self._lock = most_bytes, threading.Lock()
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self._open(self.file)
        except (OSError, sqlite3.OperationalError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise UsageError(
                    f"Cannot keep a cache in {folder!r}: {error.strerror}. Set path to a folder "
                    "that you may write to."
                ) from None
            if _is_lock(error):
                raise self._unreadable(error) from None
            self._open(":memory:")
            self._stop(error)
        except _DAMAGE as error:
            raise self._unreadable(error) from None

    def _open(self, file: Path | str) -> None:
        self._db = db = sqlite3.connect(file, timeout=_LOCK_SECONDS, check_same_thread=False)
        try:
            [[version]] = db.execute("PRAGMA user_version")
            if version > VERSION:
                raise UsageError(
                    f"The cache {str(file)!r} has format {version}, and this gensocket reads up "
                    f"to {VERSION}. Upgrade gensocket, or set another path."
                )
            if not version:
                db.executescript(";".join([_PAGES, "BEGIN IMMEDIATE", *_SCHEMA, "COMMIT"]))
            self._has_sums = version != 1
            # SQLite fills a last page with zeros. Format 1 has pages of 4096 bytes.
            if version == 1 and self.file.stat().st_size % 4096:
                raise sqlite3.DatabaseError("it is cut short")
        except BaseException:
            db.close()
            raise

    def present(self, numbers: list[int]) -> set[int]:
        return {number for [number] in self._read(f"SELECT number {_AMONG}", json.dumps(numbers))}

    def samples(self, numbers: list[int]) -> dict[int, bytes | None]:
        """The data of those that are here and whole. It is `None` for a skipped sample."""
        found = self._read(f"SELECT number, data {_AMONG}", json.dumps(numbers))
        whole = self._whole(found)
        if len(whole) < len(found):
            damaged = [number for number, _ in found if number not in whole]
            self._write(f"DELETE {_AMONG}", [(json.dumps(damaged),)], 0)
        return whole

    def some(self, count: int, size: int | None) -> dict[int, bytes | None]:
        """Up to `count` samples below `size`, evenly spread from a random start."""
        end = min(size or 2**63, 1 + (self._read("SELECT max(number) FROM samples")[0][0] or 0))
        start = random.SystemRandom().randrange(end)
        query = "SELECT number FROM samples WHERE number >= ? AND number < ? ORDER BY 1 LIMIT 1"
        found = (self._read(query, (start + end * at) // count, end) for at in range(count))
        return self.samples([number for rows in found for [number] in rows])

    def has_all(self, size: int) -> bool:
        return self._read("SELECT count(*) FROM samples WHERE number < ?", size)[0][0] == size

    def note(self, name: str, parse: Callable[[bytes], Any] = json.loads) -> Any:
        for [data] in self._read("SELECT CAST(value AS BLOB) FROM notes WHERE name = ?", name):
            try:
                if whole := self._whole([(0, data)]):
                    return parse(bytes(whole[0]))
            except Exception as error:  # With no checksum, damage may show as any error.
                raise self._unreadable(f"its note {name!r} gives {error!r}") from None
            raise self._unreadable(f"its note {name!r} is damaged")
        return None

    def set_note(self, name: str, value: bytes, *, replace: bool = True) -> None:
        if self.note(name, bytes) != value:
            query = f"INSERT OR {'REPLACE' if replace else 'IGNORE'} INTO notes VALUES (?, ?)"
            self._write(query, [(name, self._summed(0, value))], len(value))

    def add(self, samples: Mapping[int, bytes | None]) -> bool:
        """Store all of them or none. Returns whether every one was new, and is now here."""
        size = sum(len(data or b"") for data in samples.values())
        rows = [(number, self._summed(number, data)) for number, data in samples.items()]
        return self._write("INSERT OR IGNORE INTO samples VALUES (?, ?)", rows, size) == len(rows)

    def _summed(self, number: int, data: bytes | None) -> bytes | None:
        if data is None or not self._has_sums:
            return data
        return data + zlib.crc32(data, number).to_bytes(4, "little")

    def _whole(self, rows: list[tuple[int, Any]]) -> dict[int, Any]:
        """Those that match their checksums, without them."""
        if not self._has_sums:
            return dict(rows)
        return {
            number: data and memoryview(data)[:-4]
            for number, data in rows
            if data is None or (type(data) is bytes and zlib.crc32(data, number) == _RESIDUE)
        }

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _read(self, query: str, *values: Any) -> list[Any]:
        try:
            with self._lock:
                return self._db.execute(query, values).fetchall()
        except _DAMAGE as error:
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
            if not _is_lock(error):  # A lock costs only these rows, which are made again later.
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

    def _unreadable(self, error: Exception | str) -> UsageError:
        fix = "Delete that file, and its samples are made again."
        if _is_lock(error):
            fix = f"Resume or end the other server that has held it for {_LOCK_SECONDS} s."
        return UsageError(f"Cannot read the cache {str(self.file)!r}: {error}. {fix}")


def _is_lock(error: Exception | str) -> bool:
    return "is locked" in str(error)


def _files(folder: Path) -> Iterator[tuple[Path, int]]:
    for file in folder.glob(f"*{SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):
            yield file, file.stat().st_size


def other_facts(own: Path, version: int | None = None) -> dict[Path, dict[str, str]]:
    """What the folder's other files were made from, as far as that can be read at once."""
    found = {}
    for file in sorted(set(dict(_files(own.parent))) - {own}):
        with (
            contextlib.suppress(sqlite3.Error, ValueError, TypeError),
            contextlib.closing(
                sqlite3.connect(f"{file.as_uri()}?mode=ro", timeout=0, uri=True)
            ) as db,
        ):
            if version in (None, *db.execute("PRAGMA user_version").fetchone()):
                [[data]] = db.execute("SELECT CAST(value AS BLOB) FROM notes WHERE name = 'facts'")
                facts = json.JSONDecoder().raw_decode(data.decode(errors="replace"))[0]
                found[file] = {path: str(fact) for path, fact in dict(facts).items()}
    return found
