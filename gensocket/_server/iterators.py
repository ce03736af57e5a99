"""The source's open iterators: one for each group that reads in order, and one for all draws."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from gensocket._batch.tree import copy_batch
from gensocket._schedule.position import BatchId
from gensocket._schedule.supply import Task
from gensocket._source.iterators import opened
from gensocket._source.source_copies import SourceCopies
from gensocket.producer import Producer

Request = tuple[list[int], bool]
"""A batch's indices, and whether it ends an epoch."""


class SourceIterator:
    def __init__(self, producer: Producer, next: BatchId, task: Task | None) -> None:
        self.producer = producer
        self.is_drawn = task is not None and task.is_drawn
        self.group = task and task.group
        """The last that it worked for."""
        self.next = next
        self.checksum = 0
        self.start = 0
        """Of its epoch so far: the batches' checksum, and the count of samples."""
        self.asked: deque[Request] = deque()
        """Indexed: the requests that the source has read, and not yet answered."""
        self.has_read_all = False
        self._iterator: Generator[Any, None, None] = _generate((), producer)
        self._ahead: list[Any] = []

    def open(self, batches: Iterable[Any]) -> None:
        self._iterator = _generate(batches, self.producer)

    def noting(self, requests: Iterable[Request]) -> Iterator[list[int]]:
        for request in requests:
            self.asked.append(request)
            yield request[0].copy()
        self.has_read_all = True

    def has_more(self) -> bool:
        if not self._ahead:
            for batch in self._iterator:
                self._ahead.append(batch)
                break
        return bool(self._ahead)

    def take(self) -> Any:
        return self._ahead.pop()

    def set_aside(self) -> None:
        """Before another iterator runs, since the source may then reuse a batch's memory."""
        self._ahead = [copy_batch(batch) for batch in self._ahead]

    def close(self) -> None:
        self._ahead.clear()
        self._iterator.close()


def _generate(batches: Iterable[Any], producer: Producer) -> Generator[Any, None, None]:
    with opened(batches, producer) as iterator:
        yield from iterator


class Iterators:
    def __init__(self, copies: SourceCopies) -> None:
        self._copies = copies
        self.open: list[SourceIterator] = []
        self._latest: SourceIterator | None = None

    def find(self, task: Task, seeks: bool) -> SourceIterator | None:
        """An iterator that is at the task's batch, or unless the source `seeks`, before it."""
        own = next((one for one in self.open if _is_at(one, task)), None)
        if own is not None and len(self.open) == 1:
            own.group = task.group
            return own
        first = task.id if seeks else (task.id[0], 0)
        ours = [one for one in self.open if one.group is task.group and not one.is_drawn]
        if own is None and not task.is_drawn:
            own = next((one for one in ours if first <= one.next <= task.id), None)
        for other in list(self.open):
            if other is not own and not _is_of_use(other, task):
                self.close(other)
        if own is not None:
            own.group = task.group
        self._turn_to(own)
        return own

    def new(self, task: Task | None, first: BatchId) -> SourceIterator:
        """Raises `NoCopy`. Without a task, the caller closes it before the next."""
        self.open.append(iterator := SourceIterator(self._copies.borrow(), first, task))
        self._turn_to(iterator)
        return iterator

    def close(self, iterator: SourceIterator) -> None:
        self.open.remove(iterator)
        self._copies.give_back(iterator.producer)
        iterator.close()

    def _turn_to(self, iterator: SourceIterator | None) -> None:
        if self._latest is not None and self._latest is not iterator:
            self._latest.set_aside()
        self._latest = iterator


def _is_at(iterator: SourceIterator, task: Task) -> bool:
    is_same = not task.id[1] or task.checksum in (None, iterator.checksum)
    return iterator.next == task.id and iterator.is_drawn == task.is_drawn and is_same


def _is_of_use(iterator: SourceIterator, task: Task) -> bool:
    """To another group than the task's."""
    if iterator.is_drawn:
        return task.has_draws and not task.is_drawn
    heads = {group: head for group, head in task.heads.items() if group is not task.group}
    head = heads.get(iterator.group) if iterator.group else None
    return iterator.next in heads.values() or bool(head and iterator.next[0] == head[0])
