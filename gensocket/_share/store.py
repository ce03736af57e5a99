"""The memory in which one user's runs leave samples for each other.

It is one sparse memfd, which every run holds and which vanishes with the last. Runs find it through
links in the streams' folder. Tables come first, and then the slots, 4 GiB apart.

No lock covers more than one slot or seat, and the kernel frees each, so a run that is killed or
stopped holds no one up.

| A slot is | Its lock | `made` | `header` |
|---|---|---|---|
| being written | exclusive | the time of the claim | 0 |
| written | shared by its readers | the same | where its header starts and ends |
| free | none, and no one is owed it | anything | anything |
"""

import contextlib
import fcntl
import io
import mmap
import os
import struct
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from gensocket._base.forks import close_in_children
from gensocket._base.linux import memory_file

SEATS, SLOTS, TRAIL, SLOT_BYTES = 256, 4096, 2**17, 2**32
_LINK = "share2"  # The number changes with the tables, so that releases do not meet.
_OFD_GETLK, _OFD_SETLK, _FLOCK = 36, 37, struct.Struct("hhqqi4x")
_SEAT = [("pid", "i8"), ("kind", "u8"), ("met", "?"), ("label", "S120"), ("reason", "S240")]
_SEAT += [(name, "i8") for name in ("needed", "took", "gave", "reached", "in_line")]
_SLOT = [("made", "i8"), ("room", "i8"), ("header", "2i8"), ("seat", "i8"), ("pid", "i8")]
_STEP = [("name", "u8"), ("visits", "i4"), ("slot", "i4"), ("made", "i8")]
_TABLES = np.dtype(
    [
        ("seats", np.dtype(_SEAT, align=True), SEATS),
        ("slots", _SLOT, SLOTS),
        ("owed", "i4", (SEATS, SLOTS)),  # The parts of a slot that a seat has yet to take.
        ("follows", "i4", (SEATS, SEATS)),  # Above 0 while one seat walks in another's trail.
        ("apart", "f8", (SEATS, SEATS)),  # Until when two seats ignore each other.
        ("trails", _STEP, (SEATS, TRAIL)),
    ]
)


class Store:
    """A process's view of the store that `path` leads to."""

    def __init__(self, path: str | Path) -> None:
        self._file = io.FileIO(path, "r+")
        weakref.finalize(self, self._file.close).atexit = False
        self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self.inode = os.fstat(self._file.fileno()).st_ino
        tables = np.frombuffer(mmap.mmap(self._file.fileno(), _TABLES.itemsize), _TABLES)
        self.seats, self.slots, self.owed, self.follows, self.apart, self.trails = (
            tables[name][0] for name in _TABLES.names or ()
        )

    def lock(self, number: int, *, shared: bool = False) -> io.FileIO | None:
        """Hold a slot, or past those a seat or a name, until the result is closed."""
        file = close_in_children(io.FileIO(f"/proc/self/fd/{self._file.fileno()}", "r+"))
        try:
            set_lock(file, number, shared=shared)
        except BlockingIOError:
            file.close()
            return None
        return file

    def live_seats(self) -> list[int]:
        def is_held(seat: int) -> bool:
            asked = _FLOCK.pack(fcntl.F_WRLCK, 0, SLOTS + seat, 1, 0)
            return _FLOCK.unpack(fcntl.fcntl(self._file, _OFD_GETLK, asked))[0] != fcntl.F_UNLCK

        return list(filter(is_held, np.flatnonzero(self.seats["pid"] != 0).tolist()))

    def write(self, slot: int, offset: int, data: Any) -> None:
        """A call that finds no memory fails, where a write to a mapping would end the process."""
        if os.pwrite(self._file.fileno(), data, _start(slot) + offset) != len(data):
            raise MemoryError

    def read(self, slot: int, offset: int, into: Any) -> Any:
        if os.preadv(self._file.fileno(), [into], _start(slot) + offset) != len(into):
            raise MemoryError
        return into

    def release(self, slot: int) -> None:
        """Give a slot's memory back to the system. The caller holds its lock."""
        room, self.slots[slot] = int(self.slots["room"][slot]), 0
        with mmap.mmap(self._file.fileno(), room or 1, offset=_start(slot)) as memory:
            memory.madvise(mmap.MADV_REMOVE)


def set_lock(file: io.FileIO, number: int, *, shared: bool) -> None:
    kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
    fcntl.fcntl(file, _OFD_SETLK, _FLOCK.pack(kind, 0, number, 1, 0))


def _start(slot: int) -> int:
    return (1 + slot) * SLOT_BYTES


def find(folder: Path) -> Store | None:
    """The store of the runs that use `folder`. The links of those that were killed are removed."""
    found = None
    for link in sorted(folder.glob(f"*.{_LINK}")):
        with contextlib.suppress(OSError):
            target = os.readlink(link)
            if "/memfd:" in os.readlink(target) and link.name.startswith(f"{link.stat().st_ino}-"):
                found = found or Store(link)
                continue
        link.unlink(missing_ok=True)
    return found


def join(folder: Path) -> tuple[Store, Path]:
    """The store, made if need be, and a link by which others find it through this process."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, door := os.open(folder, os.O_RDONLY))
        for _ in range(100):  # Its holder may be stopped. At worst there are then two stores.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(door, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.002)
        if (store := find(folder)) is None:
            stack.callback(os.close, fd := memory_file("gensocket-share"))
            os.fchmod(fd, 0o600)
            os.ftruncate(fd, _start(SLOTS))
            store = Store(f"/proc/self/fd/{fd}")
        link = folder / f"{store.inode}-{os.urandom(6).hex()}.{_LINK}"
        link.symlink_to(store.path)
    return store, link
