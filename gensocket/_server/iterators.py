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
    def __init__(self, producer: Producer, next: BatchId) -> None:
        self.producer = producer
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
        self._open: dict[object, SourceIterator] = {}
        """By group, and under `None` that of the draws."""
        self._latest: SourceIterator | None = None

    def find(self, task: Task, seeks: bool) -> SourceIterator | None:
        """An iterator that is at the task's batch, or unless the source `seeks`, before it."""
        key = None if task.is_drawn else task.group
        own = self._open.get(key)
        if own is not None and _is_at(own, task) and len(self._open) == 1:
            return own
        if key is not None and not (own and _is_at(own, task)):
            # Another group's, whose batches this one has been taking, or which has gone.
            for other in [k for k, one in self._open.items() if k and _is_at(one, task)][:1]:
                self._open[key], spare = self._open.pop(other), own
                self._open |= {other: spare} if spare else {}
                own = self._open[key]
        for other, iterator in list(self._open.items()):
            if other is not key and not self._is_of_use(other, iterator, task):
                self.close(iterator)
        is_before = own and not seeks and (task.id[0], 0) <= own.next < task.id
        if own is not None and not (_is_at(own, task, loosely=True) or is_before):
            self.close(own)
            own = None
        self._turn_to(own)
        return own

    def new(self, task: Task | None, first: BatchId) -> SourceIterator:
        """Raises `NoCopy`. Without a task, the caller closes it before the next."""
        iterator = SourceIterator(self._copies.borrow(), first)
        self._open[iterator if task is None else None if task.is_drawn else task.group] = iterator
        self._turn_to(iterator)
        return iterator

    def close(self, iterator: SourceIterator) -> None:
        self._open = {key: one for key, one in self._open.items() if one is not iterator}
        self._copies.give_back(iterator.producer)
        iterator.close()

    def all(self) -> list[SourceIterator]:
        return list(self._open.values())

    def _is_of_use(self, key: Any, iterator: SourceIterator, task: Task) -> bool:
        if key is None:
            return task.has_draws
        head = task.heads.get(key)
        return iterator.next in task.heads.values() or bool(head and iterator.next[0] == head[0])

    def _turn_to(self, iterator: SourceIterator | None) -> None:
        if self._latest is not None and self._latest is not iterator:
            self._latest.set_aside()
        self._latest = iterator


def _is_at(iterator: SourceIterator, task: Task, loosely: bool = False) -> bool:
    is_same = loosely or not task.id[1] or task.checksum in (None, iterator.checksum)
    return iterator.next == task.id and is_same
