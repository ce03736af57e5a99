"""Choosing samples that several members all lack.

Samples are kept in cells, one for each set of members that lack them. A batch comes from the cells
that all its takers lack, and first from those that the fewest others do: a sample that someone
else lacks is worth saving for a batch that they take too. Every sample is treated alike, so each
member's order is still a uniform shuffle.
"""

from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class _Cell:
    id: int
    members: int
    """One bit for each member that lacks its samples."""
    size: int = 0
    chunks: deque[np.ndarray] = field(default_factory=deque)
    """They may still list samples that have moved on."""


class Overlaps:
    def __init__(self, order: np.ndarray, lacking: Mapping[Hashable, np.ndarray]) -> None:
        """`lacking` has a flag for each sample. Within a cell, samples come in `order`."""
        self._bits = {member: 1 << place for place, member in enumerate(lacking)}
        self._cells: list[_Cell] = []
        self._live: dict[int, _Cell] = {}
        self._cell_of = np.zeros(len(order), np.int32)
        parts = {0: order}
        for member, flags in lacking.items():
            for members, samples in list(parts.items()):
                lacks = flags[samples]
                parts[members], parts[members | self._bits[member]] = (
                    samples[~lacks],
                    samples[lacks],
                )
            parts = {members: samples for members, samples in parts.items() if len(samples)}
        for members, samples in parts.items():
            self._put(members, samples)

    def choose(
        self, count: int, lead: Hashable, others: Sequence[Hashable]
    ) -> tuple[np.ndarray, list[Hashable]] | None:
        """`count` samples that `lead` lacks, and who takes them: `others` join while they can."""
        cells, takers, bits = list(self._live.values()), [], 0
        for member in (lead, *others):
            common = [cell for cell in cells if cell.members & self._bits[member]]
            if sum(cell.size for cell in common) >= count:
                cells, bits = common, bits | self._bits[member]
                takers.append(member)
            elif member is lead:
                return None
        cells.sort(key=lambda cell: (cell.members.bit_count(), -cell.size))
        chosen: list[np.ndarray] = []
        for cell in cells:
            while count and cell.chunks:
                chunk = cell.chunks.popleft()
                if len(chunk) > count:
                    cell.chunks.appendleft(chunk[count:])
                chunk = chunk[:count]
                chosen.append(chunk[self._cell_of[chunk] == cell.id])
                count -= len(chosen[-1])
        return np.concatenate(chosen), takers

    def remove(self, samples: np.ndarray, members: Sequence[Hashable]) -> None:
        """These members no longer lack these samples."""
        bits, ids = sum(self._bits[member] for member in members), self._cell_of[samples]
        for id in set(ids.tolist()):
            cell, moved = self._cells[id], samples[ids == id]
            if cell.members & bits:
                cell.size -= len(moved)
                if not cell.size:
                    cell.chunks.clear()
                    del self._live[cell.members]
                self._put(cell.members & ~bits, moved)

    def _put(self, members: int, samples: np.ndarray) -> None:
        if members not in self._live:
            self._live[members] = _Cell(len(self._cells), members)
            self._cells.append(self._live[members])
        cell = self._live[members]
        cell.size += len(samples)
        self._cell_of[samples] = cell.id
        if members:
            cell.chunks.append(samples)
