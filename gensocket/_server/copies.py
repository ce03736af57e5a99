"""Copies of batches, made beside the control thread so that no trainer waits for another's."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from gensocket._server.stream import Stream

_Then = Callable[[Future[Any]], None]


class CopyThread:
    """Runs jobs in turn, from the first on. Only the control thread calls it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], _Then] | None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[tuple[Future[Any], _Then]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="gensocket-copies", daemon=True)

    def submit(self, job: Callable[[], Any], then: _Then) -> None:
        """`finish` will call `then` with the outcome."""
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put((job, then))

    def finish(self) -> None:
        while not self._done.empty():
            outcome, then = self._done.get()
            then(outcome)

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread.ident is not None:
            self._thread.join()

    def _run(self) -> None:
        while (item := self._jobs.get()) is not None and not self._stream.stopping:
            self._do(*item)
            del item  # It would keep a batch's memory.

    def _do(self, job: Callable[[], Any], then: _Then) -> None:
        outcome: Future[Any] = Future()
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)
        self._done.put((outcome, then))
        with self._stream.lock:
            self._stream.ring()
