"""One open iterator of the source."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from gensocket._batch.digest import digest
from gensocket._batch.tree import copy_batch
from gensocket._source.iterators import opened
from gensocket.producer import Producer


class Run:
    def __init__(self, producer: Producer, key: object, *, digests: bool) -> None:
        self.producer = producer
        self.key = key
        self.asked: deque[list[int]] = deque()
        """Indexed: the requests that the source has read, and not yet answered."""
        self.digest: int | None = 0 if digests else None
        """Of the batches taken so far."""
        self._iterator: Generator[Any, None, None] = _generate((), producer)
        self._ahead: list[Any] = []

    def start(self, batches: Iterable[Any]) -> None:
        self._iterator = _generate(batches, self.producer)

    def noting(self, requests: Iterable[list[int]]) -> Iterator[list[int]]:
        for request in requests:
            self.asked.append(request.copy())
            yield request

    def has_more(self) -> bool:
        if not self._ahead:
            for batch in self._iterator:
                self._ahead.append(batch)
                break
        return bool(self._ahead)

    def take(self) -> Any:
        batch = self._ahead.pop()
        if self.digest is not None:
            self.digest = digest(batch, self.digest)
        return batch

    def set_aside(self) -> None:
        """Before another iterator runs, since the source may then reuse a batch's memory."""
        self._ahead = [copy_batch(batch) for batch in self._ahead]

    def close(self) -> None:
        self._ahead.clear()
        self._iterator.close()


def _generate(batches: Iterable[Any], producer: Producer) -> Generator[Any, None, None]:
    with opened(batches, producer) as iterator:
        yield from iterator
