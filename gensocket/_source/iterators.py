"""Reading requests and batches: ahead, twice, and so that they are closed."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from gensocket.producer import Producer

T = TypeVar("T")


timers: dict[int, Callable[[Iterator[Any]], Any]] = {}
"""By the `id` of a producer that is being served: a `next` that counts its time for `status`."""


@contextlib.contextmanager
def opened(batches: Iterable[T], maker: Producer | None = None) -> Iterator[Iterator[T]]:
    """An iterator that is closed on leaving the `with`, so that its read-ahead stops then.

    `status` charges its time to `maker`, the producer whose batches these are, if that is given.
    """
    iterator = iter(batches)

    def step(_: None) -> T:  # It may be opened in `setup`, before there is a timer.
        return timers.get(id(maker), next)(iterator)

    try:
        yield iterator if maker is None else map(step, itertools.repeat(None))
    finally:
        # A producer that is its own iterator is closed by whoever set it up.
        if not isinstance(iterator, Producer):
            getattr(iterator, "close", lambda: None)()


def tee(requests: Iterable[T], ways: int = 2) -> list[Iterator[T]]:
    """Like `itertools.tee`, for sources that may read their requests on a thread of their own."""
    lock = threading.Lock()

    def branch(copy: Iterator[T]) -> Iterator[T]:
        while True:
            with lock:
                found = list(itertools.islice(copy, 1))
            if not found:
                return
            yield found[0]

    return [branch(copy) for copy in itertools.tee(requests, ways)]


def read_ahead(
    submit: Callable[[Any], T],
    requests: Iterable[Any],
    depth: int,
    cancel: Callable[[T], object] | None = None,
) -> Iterator[T]:
    """What `submit` returns for each request, such as a future, in order, with `depth` under way.

    An error in `requests` or `submit` comes after the work before it. If the iterator is closed
    early, `cancel` is given the work that was not yielded.
    """
    begun: deque[T] = deque()
    try:
        try:
            for request in requests:
                begun.append(submit(request))
                if len(begun) >= depth:
                    yield begun.popleft()
        except Exception:
            while begun:
                yield begun.popleft()
            raise
        while begun:
            yield begun.popleft()
    finally:
        while cancel and begun:
            cancel(begun.popleft())
