"""Running a producer on a thread of its own, one batch ahead of its reader."""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch

from gensocket._core import waits
from gensocket._core.local import epoch_batches
from gensocket._core.samples import Samples, Splitter
from gensocket.producer import Producer


class Background:
    """Calls all of a producer's methods from one thread, as the `Producer` contract promises."""

    def __init__(self, source: Producer) -> None:
        self.info: dict[str, Any] = {}
        """The producer's `info()` after its latest batch."""
        self._source = source
        self._splitter = Splitter()
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._reading: list[Any] = []
        # Not an executor, which would hold up the process's exit for as long as a batch takes.
        self._thread = threading.Thread(target=self._work, name="gensocket-source", daemon=True)
        self._thread.start()

    def setup(self, device: torch.device, seed: int) -> None:
        def job() -> None:
            if device.type == "cuda" and device.index is not None:
                torch.cuda.set_device(device)
            self._source.setup(device, seed)
            self.info = self._source.info()

        self._seed = seed
        waits.result(self._submit(job))

    def epoch(self, epoch: int) -> Iterator[Samples]:
        """One epoch's batches, each in memory of its own."""
        batches: Any = epoch_batches(self._source, self._seed, epoch)
        self._reading.append(batches)

        def job() -> Samples | None:
            for batch in batches:
                self.info = self._source.info()
                return Samples.join([self._splitter.split(batch)])
            return None

        try:
            coming = self._submit(job)
            while (samples := waits.result(coming)) is not None:
                coming = self._submit(job)
                yield samples
        finally:
            self._submit(batches.close)
            self._reading.remove(batches)

    def close(self) -> None:
        """Close the producer, once the batch in hand is made."""
        for batches in self._reading:
            self._submit(batches.close)
        closed = self._submit(self._source.close)
        self._jobs.put(None)
        waits.join(self._thread)
        closed.result()

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, job))
        return future

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
