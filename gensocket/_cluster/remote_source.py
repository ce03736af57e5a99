"""The producer of a machine's server: it makes nothing, and asks the dispatcher."""

import contextlib
import itertools
import queue
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from typing import Any, Literal

import torch

from gensocket._base.errors import UsageError
from gensocket._cluster.replica import Info, Outline
from gensocket._memory.flat import Flat, unflatten
from gensocket._source.iterators import opened, read_ahead
from gensocket.producer import Producer

Kind = Literal["in step", "aside", "anew"]
"""Other machines keep step with a batch, or do not, or it must be no batch that was made before."""
Want = tuple[int, int, list[int], Kind]
"""A ticket, an epoch, and the samples of one batch."""


class RemoteSource(Producer):
    """The server's thread calls the `Producer` methods. Any thread may call the others."""

    def __init__(self) -> None:
        self.kind: Callable[[], Kind] = lambda: "in step"
        self.latest_info: Info = 0, {}
        self._outline: Future[Outline] = Future()
        self._failure: Future[str] = Future()
        self._tickets = itertools.count()
        self._unsent: queue.SimpleQueue[Want] = queue.SimpleQueue()
        self._awaited: dict[int, Future[Flat | str]] = {}

    def open(self, outline: Outline, ahead: int, info: Info) -> None:
        """Let `setup` return. Up to `ahead` batches are then on their way at a time."""
        self._ahead, self.latest_info = ahead, info
        self._outline.set_result(outline)

    def wants(self, timeout: float) -> list[Want]:
        """What has been asked for since the last call. Waits a while if nothing has."""
        wants: list[Want] = []
        with contextlib.suppress(queue.Empty):
            while True:
                wants.append(self._unsent.get(not wants, timeout))
        return [want for want in wants if want[0] in self._awaited]

    def give(self, ticket: int, answer: Flat | str, info: Info | None) -> None:
        """A batch, or why it could not be made."""
        if info is not None and info[0] > self.latest_info[0]:
            self.latest_info = info
        if (awaited := self._awaited.pop(ticket, None)) is not None:
            awaited.set_result(answer)

    def fail(self, text: str) -> None:
        """Nothing more will come."""
        with contextlib.suppress(InvalidStateError):
            self._failure.set_result(text)

    def setup(self, device: torch.device, seed: int) -> None:
        vars(self).update(vars(self._result(self._outline)))

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        def ask(indices: list[int]) -> tuple[int, Future[Flat | str]]:
            answer = self._awaited.setdefault(ticket := next(self._tickets), Future())
            self._unsent.put((ticket, epoch, indices, self.kind()))
            return ticket, answer

        asked = read_ahead(ask, requests, self._ahead, lambda one: self._awaited.pop(one[0], None))
        with opened(asked):
            yield from (unflatten(self._result(answer)) for _, answer in asked)

    def info(self) -> dict[str, Any]:
        return self.latest_info[1]

    def _result(self, future: Future[Any]) -> Any:
        wait([future, self._failure], return_when=FIRST_COMPLETED)
        if isinstance(result := (future if future.done() else self._failure).result(), str):
            raise UsageError(result)  # Passed on as it is: it has the replica's traceback.
        return result
