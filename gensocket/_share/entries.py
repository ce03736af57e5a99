"""What one read leaves in a slot: its large tensors, and then a header with all the rest."""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gensocket._share import opened
from gensocket._share.exchange import Exchange, Offer
from gensocket._share.packing import Packed, Stored
from gensocket._share.store import Store, set_lock
from gensocket._source import draws


@dataclass
class Entry:
    key: bytes
    parts: list[bytes]
    needs: draws.States
    """The generators that the read drew from, before it."""
    leaves: draws.States
    files: opened.Files
    changes: tuple[bytes, bytes] | None = None
    """What the read put into the dataset, and the fingerprint that it then had."""
    pickles: list[bytes] = field(default_factory=list)
    extents: list[list[tuple[int, int]]] = field(default_factory=list)
    is_plain: bool = True

    def write(self, exchange: Exchange, claim: Offer, lock: io.FileIO, results: list[Any]) -> int:
        """Returns the size, or 0 if there is no room."""
        arrays: dict[int, np.ndarray] = {}
        end = 64
        for packed in map(Packed, results):
            self.is_plain &= packed.is_plain
            self.pickles.append(packed.data)
            self.extents.append([])
            for array in packed.arrays:
                arrays[end] = array
                self.extents[-1].append((end, len(array)))
                end += len(array)
        header = pickle.dumps(self, 5)
        if not exchange.reserve(claim.slot, size := end + len(header)):
            return 0
        for offset, data in (*arrays.items(), (end, header)):
            exchange.store.write(claim.slot, offset, data)
        exchange.store.slots["header"][claim.slot] = end, size
        set_lock(lock, claim.slot, shared=True)
        return size

    @staticmethod
    def read(store: Store, slot: int) -> "Entry":
        start, end = store.slots["header"][slot].tolist()
        return pickle.loads(store.read(slot, start, bytearray(end - start)))

    def places(self, keys: list[bytes]) -> range:
        """Where it has the first of `keys`. A read that left a trace is taken whole, or not."""
        first = last = self.parts.index(keys[0]) if keys[0] in self.parts else len(self.parts)
        for ours, theirs in zip(keys, self.parts[first:], strict=False):
            if ours != theirs:
                break
            last += 1
        is_usable = last - first == len(self.parts) or not (self.leaves or self.changes)
        return range(first, last if is_usable else first)

    def load(self, path: str, offer: Offer, places: range, is_lazy: bool) -> list[Any]:
        return [
            pickle.loads(
                self.pickles[place],
                buffers=[Stored(path, offer, *extent, is_lazy) for extent in self.extents[place]],
            )
            for place in places
        ]

    def holds(self, store: Store, slot: int, places: range, results: list[Any]) -> bool:
        for place, packed in zip(places, map(Packed, results), strict=False):
            stored = [store.read(slot, at, bytearray(size)) for at, size in self.extents[place]]
            if (self.pickles[place], stored) != (packed.data, list(map(bytes, packed.arrays))):
                return False
        return True
