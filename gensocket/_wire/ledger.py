"""What a server has promised a job's ranks in their current pass, in memory that outlives it.

A server may die having told only some ranks. It writes here before it tells any, so all of them
find the same account afterwards, and can finish the pass alike without waiting for each other.
"""

import os
from dataclasses import dataclass, field

import msgspec

from gensocket._base.forks import close_in_children
from gensocket._base.linux import memory_file
from gensocket._schedule.window import START, Entry, Mark
from gensocket._source.order import Lineage
from gensocket._wire.protocol import Started

BLOCK = -1
"""A `Fetch` of this block gets the ledger."""
_Line = tuple[Started | None, list[tuple[Mark, list[int], Lineage]]]


@dataclass
class Account:
    started: Started | None = None
    batches: list[tuple[Mark, tuple[int, ...]]] = field(default_factory=list)
    """Each batch's mark, and at the job's own pace over a shuffled source its samples."""
    lineages: dict[int, Lineage] = field(default_factory=dict)


class Ledger:
    def __init__(self, fd: int | None = None) -> None:
        fd = memory_file("gensocket-ledger") if fd is None else fd
        self.file = close_in_children(open(fd, "r+b", 0))  # noqa: SIM115
        self._next = START

    def begin(self, started: Started) -> None:
        self.file.seek(0)
        self.file.truncate()
        self._next = START
        self._write((started, []))

    def add(self, entries: list[Entry], *, samples: bool) -> None:
        """Those that it has already are left out."""
        new = [entry for entry in entries if entry.mark >= self._next]
        if new:
            self._next = new[-1].after
            rows = [(e.mark, list(map(int, e.samples)) if samples else [], e.lineage) for e in new]
            self._write((None, rows))

    def read(self) -> Account:
        """Once its server has gone. A line that was cut short was told to no one."""
        fd, account, at = self.file.fileno(), Account(), 0
        while len(head := os.pread(fd, 8, at)) == 8:
            size = int.from_bytes(head, "little")
            if len(line := os.pread(fd, size, at + 8)) < size:
                break
            started, rows = msgspec.msgpack.decode(line, type=_Line)
            account.started = account.started or started
            account.batches += [(mark, tuple(samples)) for mark, samples, _ in rows]
            account.lineages |= {mark[0]: lineage for mark, _, lineage in rows}
            at += 8 + size
        return account

    def _write(self, line: _Line) -> None:
        data = msgspec.msgpack.encode(line)
        self.file.write(len(data).to_bytes(8, "little") + data)
