"""Running a producer on a thread of its own, ahead of its reader."""

import contextlib
import functools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch

from gensocket import kit
from gensocket.kit import Samples, UsageError, checks, epoch_batches, leaves, wait
from gensocket.producer import Producer
from gensocket.producers._stages.common import is_endless

_Made = tuple[Samples, Any] | None
"""A batch and the CUDA event that follows its writing, or `None` after the last."""
_THREAD = "gensocket-source"


def _take_a_stream() -> None:
    """Torch calls this in whichever thread starts CUDA, before that thread's first kernel."""
    if threading.current_thread().name == _THREAD:
        torch.cuda.set_stream(torch.cuda.Stream())


class Buffered(Producer):
    """A stage that holds up to `capacity` samples of a source that runs in the `Background`."""

    _lends = False
    _background: Any = None

    def __init__(self, source: Any, capacity: int, batch_size: int | None) -> None:
        self.source = kit.as_producer(source, "source")
        self.batch_size = 0 if batch_size is None else checks.whole("batch_size", batch_size)
        self.capacity = checks.whole("capacity", capacity)
        self._check_capacity()

    def setup(self, device: torch.device, seed: int) -> None:
        self._seed, self._background = seed, Background(self.source, self._lends)
        self._background.setup(device, seed)
        self.batch_size = self.batch_size or self.source.batch_size
        self._check_capacity()
        self.endless = is_endless(self.source)

    def _check_capacity(self) -> None:
        if self.capacity < self.batch_size:
            raise UsageError(f"capacity must be at least batch_size, {self.batch_size}.")

    def info(self) -> dict[str, Any]:
        return dict(self._background.info) if self._background else {}

    def close(self) -> None:
        background, self._background = self._background, None
        if background is not None:
            background.close()


class Background:
    """Calls all of a producer's methods from one thread, as the `Producer` contract promises.

    On a GPU that thread has a CUDA stream of its own, so that the reader's kernels do not queue
    behind a batch that is still being made. With `lend`, batches stay in the producer's memory,
    and so must be read with `Arrivals.lend_to`.
    """

    def __init__(self, source: Producer, lend: bool = False) -> None:
        self.info: dict[str, Any] = {}
        """The producer's `info()` after its latest batch."""
        self._source, self._lend = source, lend
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._reading: list[Arrivals] = []
        self._largest = 0
        self._on_gpu = False
        self._stream: Any = None
        # Not an executor, which would hold up the process's exit for as long as a batch takes.
        self._thread = threading.Thread(target=self._work, name=_THREAD, daemon=True)
        self._thread.start()

    def setup(self, device: torch.device, seed: int) -> None:
        self._on_gpu = device.type == "cuda"
        if self._on_gpu and (device.index is not None or torch.cuda.is_initialized()):
            self._stream = torch.cuda.Stream(device)
            # The source may hold tensors that the caller's kernels are still writing.
            self._stream.wait_stream(torch.cuda.current_stream(device))

        def job() -> None:
            if self._stream is not None:
                torch.cuda.set_device(self._stream.device)
                torch.cuda.set_stream(self._stream)
            elif self._on_gpu:
                # A stream makes a context, which a source on the CPU should not pay for. Nor can it
                # wait for the first batch: torch reuses memory in the order of its first stream.
                torch.cuda._lazy_call(_take_a_stream)
            self._source.setup(device, seed)
            self._splitter = kit.splitter_for(self._source)
            self.info = self._source.info()

        self._seed = seed
        wait(self._submit(job))

    def epoch(self, epoch: int, ahead: int = 0) -> "Arrivals":
        """Start an epoch. The producer runs one batch ahead of the reader, or `ahead` samples."""
        return Arrivals(self, epoch_batches(self._source, self._seed, epoch), ahead)

    def close(self) -> None:
        """Close the producer, once the batch in hand is made."""
        for arrivals in list(self._reading):
            arrivals.close()
        closed = self._submit(self._close_source)
        self._jobs.put(None)
        with contextlib.suppress(Exception):
            wait(closed)
        self._thread.join()
        closed.result()

    def _make(self, batches: Iterator[Any], finish: bool) -> _Made:
        """The next batch. With `finish`, its kernels have all run."""
        for batch in batches:
            self.info = self._source.info()
            kit.check_nesting(batch)
            samples = self._splitter.split(batch, kit.stated_batch_size(self._source))
            samples = samples if self._lend else Samples.join([samples])
            self._largest = max(self._largest, samples.count)
            if self._stream is None:
                if not (self._on_gpu and torch.cuda.is_initialized()):
                    return samples, None
                self._stream = torch.cuda.current_stream()
            if finish:
                self._stream.synchronize()
            return samples, self._stream.record_event()
        return None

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
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


class Arrivals:
    """One epoch's samples, in order, in pieces of the reader's choice. Close it when done."""

    def __init__(self, background: Background, batches: Any, ahead: int) -> None:
        self.ended = False
        """Whether `take` has found the end of the epoch."""
        self._background, self._batches, self._ahead = background, batches, ahead
        self._coming: deque[Future[_Made]] = deque()
        self._rest: Samples | None = None
        background._reading.append(self)
        self._order()

    def take(self, most: int, block: bool = True) -> Samples | None:
        """From 1 to `most` samples. `None` at the end, or without `block` if none is ready."""
        while self._rest is None or not self._rest.count:
            if self.ended or not (block or self._coming[0].done()):
                return None
            made = wait(self._coming[0])
            self._coming.popleft()
            if made is None:
                self.ended = True
            else:
                self._order()
                self._rest = self._background._receive(*made)
        rest = self._rest
        if rest.count <= most:
            self._rest = None
            return rest
        self._rest = rest.take(slice(most, None))
        return rest.take(slice(most))

    def lend_to(self, copy: Callable[[Samples], None]) -> None:
        """Call `copy` on the next batch, or set `ended`. Only then does the producer go on."""
        if (made := wait(self._coming.popleft())) is None:
            self.ended = True
            return
        copy(self._background._receive(*made))
        if (stream := self._background._stream) is not None:
            # Its next kernels may overwrite what the queued copies have yet to read.
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        self._order()

    def close(self) -> None:
        """Stop the producer after the batch in hand, without waiting for it."""
        if self in self._background._reading:
            self._background._reading.remove(self)
            self.ended = True
            while self._coming:
                self._coming.pop().cancel()
            self._background._submit(self._batches.close)

    def _order(self) -> None:
        background = self._background
        depth = 1
        if self._ahead:
            depth = max(2, self._ahead // (background._largest or self._ahead))
        # A reader that takes only what is ready must not find its stream waiting for the source's.
        job = functools.partial(background._make, self._batches, finish=bool(self._ahead))
        while len(self._coming) < depth:
            self._coming.append(background._submit(job))
