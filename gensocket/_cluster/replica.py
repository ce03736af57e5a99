"""The actor that holds one copy of the producer."""

import contextlib
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gensocket._base.errors import UsageError
from gensocket._batch import fields
from gensocket._memory.flat import Flat, flatten, unflatten
from gensocket._server.produce import explain
from gensocket._server.timing import Timing
from gensocket._source.chain import configure, may_cut
from gensocket._source.iterators import opened
from gensocket._source.learner import OUT_OF_TURN, LearnerSpec, Weights, follow
from gensocket.producer import Producer


@dataclass(frozen=True)
class Recipe:
    """All that another process needs to have the command's producer."""

    pickled: bytes
    folder: str
    path: list[str]
    seed: int
    config: dict[str, Any] | None


@dataclass(frozen=True)
class Outline:
    """What a server reads from an indexed producer. Replicas must agree on it."""

    batch_size: int
    size: int | None
    shuffle: bool
    drop_last: bool
    rows_are_samples: bool
    learner: LearnerSpec | None


@dataclass(frozen=True)
class Receipt:
    """The small part of an answer."""

    failure: str | None = None
    info: dict[str, Any] | None = None
    """The producer's `info`, if that has changed."""
    outline: Outline | None = None


@dataclass
class _Job:
    indices: list[int]
    epoch: int
    weights: Weights
    answer: Future[tuple[Flat | None, Receipt]] = field(default_factory=Future)


def check_indexed(producer: Any) -> None:
    if not (isinstance(producer, Producer) and producer.indexed):
        raise UsageError(
            f"{type(producer).__name__} cannot be split over replicas: it yields batches in its "
            "own order, so no one else can make them, or make them again. Serve it without "
            "cluster=ray, or give it make(indices, epoch)."
        )


class Replica:
    """Ray calls it from several threads, and it calls the producer from one."""

    def __init__(self) -> None:
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._closing = False
        self._info: dict[str, Any] | None = None
        self._thread: threading.Thread | None = None
        self._timing = Timing()
        self._weights: dict[int, Weights] = {}
        """Only those of the latest job, since the pool takes the turns."""

    def whereabouts(self) -> tuple[str, int]:
        """Its node and process."""
        import ray

        return ray.get_runtime_context().get_node_id(), os.getpid()

    def setup(self, recipe: Recipe, on_gpu: bool) -> Receipt:
        ready: Future[Receipt] = Future()
        device = torch.device("cuda" if on_gpu else "cpu")
        self._thread = threading.Thread(target=self._run, args=(recipe, device, ready), daemon=True)
        self._thread.start()
        return ready.result()

    def make(
        self, indices: list[int], epoch: int, publisher: int, version: int, tensors: Flat | None
    ) -> tuple[Flat | None, Receipt]:
        job = _Job(
            indices, epoch, Weights(publisher, version, unflatten(tensors) if tensors else {})
        )
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
        return job.answer.result()

    def time(self) -> dict[str, Any] | None:
        return self._timing.shares()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        if self._thread is not None:
            self._thread.join()

    def _run(self, recipe: Recipe, device: torch.device, ready: Future[Receipt]) -> None:
        with contextlib.ExitStack() as stack:
            try:
                producer = stack.enter_context(contextlib.closing(_load(recipe)))
                configure(producer, recipe.config)
                producer.setup(device, recipe.seed)
                check_indexed(producer)
                stack.callback(self._timing.close)
                self._timing.follow(producer)
                outline = Outline(
                    producer.batch_size,
                    producer.size,
                    producer.shuffle,
                    producer.drop_last,
                    may_cut(producer),
                    _from_afar(follow(producer, self._weights)),
                )
                ready.set_result(Receipt(info=self._new_info(producer), outline=outline))
            except BaseException as error:
                ready.set_result(Receipt(explain(error)))
                return
            while self._wait():
                self._make_queued(producer)

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closing)
        return not self._closing

    def _make_queued(self, producer: Producer) -> None:
        """One `make_many` for as long as jobs keep coming, so that the producer can read ahead.

        Its requests end when the queue is empty: a producer that reads ahead would otherwise
        wait for the next job while it holds finished batches.
        """
        epoch = self._jobs[0].epoch
        taken: deque[_Job] = deque()

        def requests() -> Iterator[list[int]]:
            while self._jobs and self._jobs[0].epoch == epoch and not self._closing:
                taken.append(job := self._jobs.popleft())
                self._weights[OUT_OF_TURN] = job.weights
                yield job.indices

        try:
            answered = 0
            with opened(producer.make_many(requests(), epoch), producer) as batches:
                for batch in batches:
                    if not taken:
                        raise UsageError(
                            "The producer's make_many gave more batches than requests."
                        )
                    answer = flatten(batch), Receipt(info=self._new_info(producer))
                    taken.popleft().answer.set_result(answer)
                    answered += 1
            if taken or not (answered or self._closing):
                raise UsageError("The producer's make_many gave fewer batches than requests.")
        except BaseException as error:
            # The error belongs to the batch that was due. Later ones get another try.
            self._jobs.extendleft(reversed(taken))
            if self._wait():
                self._jobs.popleft().answer.set_result((None, Receipt(explain(error))))

    def _new_info(self, producer: Producer) -> dict[str, Any] | None:
        info = fields.plain(producer.info())
        changed, self._info = info != self._info, info
        return info if changed else None


def _from_afar(learner: LearnerSpec | None) -> LearnerSpec | None:
    """Weights come by the host, and it is the replicas that work ahead, not the server."""
    return learner and replace(learner, gpu=None, lead=learner.lead and 1)


def _load(recipe: Recipe) -> Any:
    # Relative paths and the user's modules mean what they did to the command, where they exist.
    with contextlib.suppress(OSError):
        os.chdir(recipe.folder)
    sys.path += [folder for folder in recipe.path if folder not in sys.path]
    try:
        return pickle.loads(recipe.pickled)
    except ImportError as error:
        raise UsageError(
            f"A replica on {os.uname().nodename} cannot import the producer ({error}). "
            "Install its module on every machine, or keep it at the same path on each."
        ) from None
