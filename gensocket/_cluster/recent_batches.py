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
    """Items are numbered in the order that they were first asked for, and leave in that order."""

    def __init__(self, pool: ReplicaPool, size: int) -> None:
        self.size = size
        self.newest = -1
        self.made_again = 0
        """Batches that a machine asked for after they had left."""
        self._pool = pool
        self._items: OrderedDict[bytes, Item] = OrderedDict()
        self._gone: OrderedDict[bytes, None] = OrderedDict()

    def find(self, indices: list[int], epoch: int) -> Item | None:
        return self._items.get(_key(indices, epoch))

    def add(self, indices: list[int], epoch: int) -> Item:
        key = _key(indices, epoch)
        self.newest += 1
        self.made_again += key in self._gone
        self._items[key] = item = Item(self.newest, indices, epoch, self._pool.make(indices, epoch))
        if len(self._items) > self.size:
            self._gone[self._items.popitem(last=False)[0]] = None
        if len(self._gone) > _REMEMBERED:
            self._gone.popitem(last=False)
        return item

    def replace(self, item: Item, lost: asyncio.Future[Made]) -> None:
        """Make an item again, unless another machine has already found it lost."""
        if item.made is lost:
            item.made = self._pool.make(item.indices, item.epoch, urgent=True)

    def room_after(self, serial: int) -> int:
        """How many more items fit before one leaves that follows `serial`. Negative if one has."""
        return serial + self.size - self.newest


def _key(indices: list[int], epoch: int) -> bytes:
    return hashlib.blake2b(array("q", [epoch, *indices]), digest_size=16).digest()
