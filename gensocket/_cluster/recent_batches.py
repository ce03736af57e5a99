"""The newest batches, kept so that each is made once however many machines ask for it."""

import asyncio
import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass

from gensocket._cluster.replica_pool import Made, ReplicaPool

_REMEMBERED = 2**16


@dataclass
class Item:
    serial: int
    indices: list[int]
    epoch: int
    made: asyncio.Future[Made]


class RecentBatches:
    """Items are numbered in the order that they were first asked for, and leave in that order.

    As many again are kept aside, with no number. They push no other out, and no one waits for them.
    """

    def __init__(self, pool: ReplicaPool, size: int) -> None:
        self.size = size
        self.newest = -1
        self.made_again = 0
        """Batches that a machine asked for after they had left."""
        self._pool = pool
        self._items: OrderedDict[bytes, Item] = OrderedDict()
        self._aside: OrderedDict[bytes, Item] = OrderedDict()
        self._gone: OrderedDict[bytes, None] = OrderedDict()

    def find(self, indices: list[int], epoch: int) -> Item | None:
        return self._items.get(_key(indices, epoch))

    def add(self, indices: list[int], epoch: int) -> Item:
        key = _key(indices, epoch)
        self.newest += 1
        self.made_again += key in self._gone and key not in self._aside
        self._items[key] = item = self._aside.pop(key, None) or self.make(indices, epoch)
        item.serial = self.newest
        if len(self._items) > self.size:
            self._note_gone(self._items.popitem(last=False)[0])
        return item

    def aside(self, indices: list[int], epoch: int, is_early: bool = False) -> Item:
        """Find or make a batch out of turn. It `is_early` if a slower machine will ask for it."""
        key = _key(indices, epoch)
        if (item := self._items.get(key) or self._aside.get(key)) is None:
            self._aside[key] = item = self.make(indices, epoch)
            if len(self._aside) > self.size:
                self._aside.popitem(last=False)
        if is_early:
            self._note_gone(key)
        return item

    def replace(self, item: Item, lost: asyncio.Future[Made]) -> None:
        """Make an item again, unless another machine has already found it lost."""
        if item.made is lost:
            item.made = self._pool.make(item.indices, item.epoch, urgent=True)

    def room_after(self, serial: int) -> int:
        """How many more items fit before one leaves that follows `serial`. Negative if one has."""
        return serial + self.size - self.newest

    def make(self, indices: list[int], epoch: int) -> Item:
        return Item(-1, indices, epoch, self._pool.make(indices, epoch))

    def _note_gone(self, key: bytes) -> None:
        self._gone[key] = None
        if len(self._gone) > _REMEMBERED:
            self._gone.popitem(last=False)


def _key(indices: list[int], epoch: int) -> bytes:
    return hashlib.blake2b(array("q", [epoch, *indices]), digest_size=16).digest()
