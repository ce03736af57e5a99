"""Running a producer on a thread of its own, ahead of its reader."""

import contextlib
import functools
import queue
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch

from gensocket import kit
from gensocket.kit import Samples, UsageError, checks, leaves, wait
from gensocket.producer import Producer
from gensocket.producers._stages.common import epoch_samples, is_endless

_THREAD = "gensocket-source"


def _take_a_stream() -> None:
    """Torch calls this in whichever thread starts CUDA, before that thread's first kernel."""
    if threading.current_thread().name == _THREAD:
        torch.cuda.set_stream(torch.cuda.Stream())


class Buffered(Producer):
    """A stage that holds `capacity` samples of a source whose methods all run on one other thread.

    On a GPU that thread has a CUDA stream of its own, so that the reader's kernels do not queue
    behind a batch that is still being made.
    """

    _thread: threading.Thread | None = None

    def __init__(self, source: Any, capacity: int, batch_size: int | None) -> None:
        self.source = kit.as_producer(source, "source")
        self.batch_size = 0 if batch_size is None else checks.whole("batch_size", batch_size)
        self.capacity = checks.whole("capacity", capacity)
        self._info: dict[str, Any] = {}
        self._check_capacity()

    def setup(self, device: torch.device, seed: int) -> None:
        self._seed, self._on_gpu = seed, device.type == "cuda"
        self._stream: Any = None
        if self._on_gpu and (device.index is not None or torch.cuda.is_initialized()):
            self._stream = torch.cuda.Stream(device)
            # The source may hold tensors that the caller's kernels are still writing.
            self._stream.wait_stream(torch.cuda.current_stream(device))
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reading: set[Arrivals] = set()
        self._largest = 0
        # Not an executor, which would hold up the process's exit for as long as a batch takes.
        self._thread = threading.Thread(target=self._work, name=_THREAD, daemon=True)
        self._thread.start()
        wait(self._submit(functools.partial(self._set_up_source, device)))
        if any(learner.max_staleness is not None for learner in kit.learners(self.source)):
            raise UsageError(
                f"{type(self).__name__} keeps samples for later, so most would be dropped as too "
                "stale. Leave out this stage, or its source's max_staleness."
            )
        self.batch_size = self.batch_size or self.source.batch_size
        self._check_capacity()
        self.endless = is_endless(self.source)

    def info(self) -> dict[str, Any]:
        return dict(self._info)

    def close(self) -> None:
        """Close the source, once the batch in hand is made."""
        thread, self._thread = self._thread, None
        if thread is None:
            return
        for arrivals in list(self._reading):
            arrivals.close()
        closed = self._submit(self._close_source)
        self._jobs.put(None)
        with contextlib.suppress(Exception):
            wait(closed)
        thread.join()
        del self._jobs, self._stream  # They cannot be copied.
        closed.result()

    def _check_capacity(self) -> None:
        if self.capacity < self.batch_size:
            raise UsageError(f"capacity must be at least batch_size, {self.batch_size}.")

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, job))
        return future

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)

    def _set_up_source(self, device: torch.device) -> None:
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
        elif self._on_gpu:
            # A stream makes a context, which a source on the CPU should not pay for. Nor can it
            # wait for the first batch: torch reuses memory in the order of its first stream.
            torch.cuda._lazy_call(_take_a_stream)
        self.source.setup(device, self._seed)
        self._info = self.source.info()

    def _make(self, batches: Iterator[Samples], finish: bool) -> tuple[Samples | None, Any]:
        """The next batch, and the CUDA event after it. With `finish` it is a copy, and complete."""
        if (samples := next(batches, None)) is None:
            return None, None
        self._info, self._largest = self.source.info(), max(self._largest, samples.count)
        samples = Samples.join([samples]) if finish else samples
        if self._stream is None and self._on_gpu and torch.cuda.is_initialized():
            self._stream = torch.cuda.current_stream()
        if self._stream is not None and finish:
            self._stream.synchronize()
        return samples, None if self._stream is None else self._stream.record_event()

    def _close_source(self) -> None:
        with contextlib.closing(self.source):
            if self._stream is not None:  # Its kernels may read memory that closing frees.
                self._stream.synchronize()


class Arrivals:
    """One epoch of a stage's source, as the rows that `keep` copies it to. Close it when done.

    The source makes its next batch once the last is copied, or else works `ahead` by so many
    samples. A reader that takes only what is ready then waits for nothing, on the host or the GPU.
    """

    def __init__(
        self, stage: Buffered, epoch: int, keep: Callable[[Samples], "array[int]"], ahead: int = 0
    ) -> None:
        self.ended = False
        """Whether `take` has found the end of the epoch."""
        self.rows = array("q")
        """Those that are copied, and not yet taken."""
        self._stage, self._keep, self._ahead = stage, keep, ahead
        self._batches = epoch_samples(stage.source, stage._seed, epoch)
        self._coming: deque[Future[Any]] = deque()
        stage._reading.add(self)
        self._order()

    def take(self, most: int | None = None, block: bool = True) -> "array[int]":
        """Up to `most` of one batch's rows. None at the end, or without `block` if none is made."""
        while not (self.rows or self.ended) and (block or self._coming[0].done()):
            samples, written = wait(self._coming.popleft())
            self.ended = samples is None
            if not self.ended:
                self.rows = self._keep(samples) if written is None else self._read(samples, written)
                self._order()
        taken = self.rows[:most]
        del self.rows[:most]
        return taken

    def close(self) -> None:
        """Stop the source after the batch in hand, without waiting for it."""
        if self in self._stage._reading:
            self._stage._reading.remove(self)
            self.ended = True
            while self._coming:
                self._coming.pop().cancel()
            self._stage._submit(self._batches.close)

    def _read(self, samples: Samples, written: Any) -> "array[int]":
        """`keep`, on the calling thread's CUDA stream."""
        source = self._stage._stream
        (reader := torch.cuda.current_stream(source.device)).wait_event(written)
        for _, value in leaves([samples.columns, samples.constants]):
            if isinstance(value, torch.Tensor) and value.device == source.device:
                value.record_stream(reader)  # Or its memory could be reused before the copy.
        rows = self._keep(samples)
        if not self._ahead:  # The source's next kernels may overwrite the batch.
            source.wait_stream(reader)
        return rows

    def _order(self) -> None:
        stage, ahead = self._stage, self._ahead
        job = functools.partial(stage._make, self._batches, finish=bool(ahead))
        while len(self._coming) < (max(2, ahead // (stage._largest or ahead)) if ahead else 1):
            self._coming.append(stage._submit(job))
