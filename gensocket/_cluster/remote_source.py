"""The producer of a machine's server: it makes nothing, and asks the dispatcher."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch

from gensocket._base.errors import UsageError
from gensocket._cluster.replica import Outline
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
        self._changed = threading.Condition()
        self._outline: Outline | None = None
        self._ahead = 0
        self.latest_info: dict[str, Any] = {}
        self._tickets = itertools.count()
        self._unsent: list[Want] = []
        self._answers: dict[int, Flat | str | None] = {}
        self._failure: str | None = None

    def open(self, outline: Outline, ahead: int) -> None:
        """Let `setup` return. Up to `ahead` batches are then on their way at a time."""
        with self._changed:
            self._outline, self._ahead = outline, ahead
            self._changed.notify_all()

    def wants(self, timeout: float) -> list[Want]:
        """What has been asked for since the last call. Waits a while if nothing has."""
        with self._changed:
            self._changed.wait_for(lambda: self._unsent, timeout)
            wants, self._unsent = self._unsent, []
        return wants

    def give(self, ticket: int, answer: Flat | str) -> None:
        """A batch, or why it could not be made."""
        with self._changed:
            if ticket in self._answers:
                self._answers[ticket] = answer
                self._changed.notify_all()

    def fail(self, text: str) -> None:
        """Nothing more will come."""
        with self._changed:
            self._failure = text
            self._changed.notify_all()

    def setup(self, device: torch.device, seed: int) -> None:
        vars(self).update(vars(self._wait_for(lambda: self._outline)))

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        def forget(ticket: int) -> None:
            with self._changed:
                del self._answers[ticket]
                self._unsent = [want for want in self._unsent if want[0] != ticket]

        def ask(indices: list[int]) -> int:
            with self._changed:
                self._answers[ticket := next(self._tickets)] = None
                self._unsent.append((ticket, epoch, indices, self.kind()))
                self._changed.notify_all()
            return ticket

        with opened(read_ahead(ask, requests, self._ahead, forget)) as tickets:
            yield from map(self._take, tickets)

    def info(self) -> dict[str, Any]:
        return self.latest_info

    def _take(self, ticket: int) -> Any:
        self._wait_for(lambda: self._answers[ticket])
        with self._changed:
            answer = self._answers.pop(ticket)
        if not isinstance(answer, tuple):
            raise UsageError(answer)  # Passed on as it is: it has the replica's traceback.
        return unflatten(answer)

    def _wait_for(self, look: Callable[[], Any]) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: look() or self._failure)
            if not (found := look()):
                raise UsageError(self._failure)
        return found
