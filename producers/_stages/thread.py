"""Running a producer on a thread of its own, one batch ahead of its reader."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch

from gensocket.kit import Samples, epoch_batches, leaves, splitter_for, stated_batch_size, wait
from gensocket.producer import Producer


class Background:
    """Calls all of a producer's methods from one thread, as the `Producer` contract promises.

    On a GPU that thread has a CUDA stream of its own, so that the reader's kernels do not queue
    behind a batch that is still being made.
    """

    def __init__(self, source: Producer) -> None:
        self.info: dict[str, Any] = {}
        """The producer's `info()` after its latest batch."""
        self._source = source
        self._splitter = splitter_for(source)
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._reading: list[Any] = []
        self._stream: Any = None
        # Not an executor, which would hold up the process's exit for as long as a batch takes.
        self._thread = threading.Thread(target=self._work, name="gensocket-source", daemon=True)
        self._thread.start()

    def setup(self, device: torch.device, seed: int) -> None:
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            # The source may hold tensors that the caller's kernels are still writing.
            self._stream.wait_stream(torch.cuda.current_stream(device))

        def job() -> None:
            if self._stream is not None:
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            self._source.setup(device, seed)
            self.info = self._source.info()

        self._seed = seed
        wait(self._submit(job))

    def epoch(self, epoch: int) -> Iterator[Samples]:
        """One epoch's batches, each in memory of its own."""
        batches: Any = epoch_batches(self._source, self._seed, epoch)
        self._reading.append(batches)

        def job() -> tuple[Samples, Any] | None:
            for batch in batches:
                self.info = self._source.info()
                samples = Samples.join(
                    [self._splitter.split(batch, stated_batch_size(self._source))]
                )
                return samples, None if self._stream is None else self._stream.record_event()
            return None

        try:
            coming = self._submit(job)
            while (made := wait(coming)) is not None:
                coming = self._submit(job)
                yield self._receive(*made)
        finally:
            self._submit(batches.close)
            self._reading.remove(batches)

    def close(self) -> None:
        """Close the producer, once the batch in hand is made."""
        for batches in self._reading:
            self._submit(batches.close)
        closed = self._submit(self._close_source)
        self._jobs.put(None)
        with contextlib.suppress(Exception):
            wait(closed)
        self._thread.join()
        closed.result()

    def _receive(self, samples: Samples, written: Any) -> Samples:
        """Make `samples` safe to use on the calling thread's stream."""
        if written is not None:
            reader = torch.cuda.current_stream(self._stream.device)
            reader.wait_event(written)
            for _, value in leaves([samples.columns, samples.constants]):
                if isinstance(value, torch.Tensor) and value.device == self._stream.device:
                    # Or the source could reuse its memory while the reader's kernels are queued.
                    value.record_stream(reader)
        return samples

    def _close_source(self) -> None:
        try:
            if self._stream is not None:  # Its kernels may read memory that closing frees.
                self._stream.synchronize()
        finally:
            self._source.close()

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
