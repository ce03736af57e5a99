"""The actor that holds one copy of the producer."""

import contextlib
import os
import pickle
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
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

Info = tuple[int, dict[str, Any]]
"""The `info` of all the replicas together, after a count of its changes."""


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
        self._thread = ThreadPoolExecutor(1)
        self._to_close = contextlib.ExitStack()
        self._closing = False
        self._failure: str | None = None
        self._info: dict[str, Any] | None = None
        self._timing = Timing()
        self._weights: dict[int, Weights] = {}
        """Only those of the latest job, since the pool takes the turns."""

    def whereabouts(self) -> tuple[str, int]:
        """Its node and process."""
        import ray

        return ray.get_runtime_context().get_node_id(), os.getpid()

    def setup(self, recipe: Recipe, on_gpu: bool) -> Receipt:
        device = torch.device("cuda" if on_gpu else "cpu")
        ready = self._thread.submit(self._set_up, recipe, device)
        return Receipt(explain(error)) if (error := ready.exception()) else ready.result()

    def make(
        self, indices: list[int], epoch: int, publisher: int, version: int, tensors: Flat | None
    ) -> tuple[Flat | None, Receipt]:
        job = _Job(
            indices, epoch, Weights(publisher, version, unflatten(tensors) if tensors else {})
        )
        self._jobs.append(job)
        self._thread.submit(self._take_turn)
        return job.answer.result()

    def time(self) -> dict[str, Any] | None:
        return self._timing.shares()

    def close(self) -> None:
        self._closing = True
        self._thread.submit(self._to_close.close).result()

    def _set_up(self, recipe: Recipe, device: torch.device) -> Receipt:
        self._producer = producer = self._to_close.enter_context(contextlib.closing(_load(recipe)))
        configure(producer, recipe.config)
        producer.setup(device, recipe.seed)
        check_indexed(producer)
        self._to_close.callback(self._timing.close)
        self._timing.follow(producer)
        order = producer.batch_size, producer.size, producer.shuffle, producer.drop_last
        outline = Outline(*order, may_cut(producer), _from_afar(follow(producer, self._weights)))
        return Receipt(info=self._new_info(producer), outline=outline)

    def _take_turn(self) -> None:
        """Answer at least one job, if any is left. An error belongs to the one that is due."""
        if self._jobs and not (self._failure or self._closing):
            self._make_queued(self._producer)
        if self._jobs and self._failure:
            self._jobs.popleft().answer.set_result((None, Receipt(self._failure)))
            self._failure = None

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
                        raise UsageError("The producer gave more batches than it had requests.")
                    answer = flatten(batch), Receipt(info=self._new_info(producer))
                    taken.popleft().answer.set_result(answer)
                    answered += 1
            if taken or not (answered or self._closing):
                raise UsageError("The producer's make_many gave fewer batches than requests.")
        except BaseException as error:
            self._jobs.extendleft(reversed(taken))  # Those after the first get another try.
            self._failure = explain(error)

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
