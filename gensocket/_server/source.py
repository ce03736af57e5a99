"""Anything that can be served, behind one face."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._schedule.queues import Errand, Lane
from gensocket._schedule.window import Mark, Task, Traits
from gensocket._server.runs import Run
from gensocket._server.stream import Stream
from gensocket._source import stage, twins
from gensocket._source.adapters import Adapter, OrderedLoader, as_producer
from gensocket._source.chain import configure, declare_rows
from gensocket._source.loader_workers import tie_inner_loaders
from gensocket._source.order import Order, epoch_size
from gensocket.producer import Producer

_KEPT_INDICES = 2**21
_TOO_MANY = "The producer's make_many gave more batches than it had requests."


@dataclass(slots=True)
class Made:
    batch: Any
    number: int
    samples: list[int]
    """Its indices, if the source is indexed."""
    digests: tuple[int | None, int | None]
    is_end: bool = False
    """There is no batch: the iterator turned out to be over."""
    order: int = 0
    """If the source seeks: a digest of the epoch's indices so far."""


class Source:
    """Makes the batch that a task asks for. After `setup`, the attributes describe it."""

    def __init__(self, source: Any, stream: Stream) -> None:
        tie_inner_loaders()
        self.producer = as_producer(source)
        declare_rows(self.producer, stream.options.rows_are_samples)
        self.traits = Traits()
        self.size: int | None = None
        self.batches: int | None = None
        self.batch_size: int | None = None
        self.identity = ""
        self.whole: bool | None = None
        """From the first batch: whether ranks take whole batches, as rows cannot be dealt out."""
        self._stream = stream
        self._name = stream.options.saved_name
        self._seed = stream.options.seed
        self._late_join = stream.options.late_join
        self._inner = stage.innermost(self.producer)
        self._twins = twins.Twins(self.producer, self._set_up)
        self._runs: dict[int, Run] = {}
        """By lane. The window's is number 0."""
        self._latest = 0
        self._sampled = 0
        """The epochs for which a DataLoader's own sampler has been run."""
        self._passed: list[int] = []
        """Epochs that were passed over, and that a trainer of an earlier server may be in."""
        self._generation: int | None = None

    def setup(self, device: torch.device) -> None:
        producer, self._device = self.producer, device
        self._set_up(producer)
        self._splitter = stage.splitter_for(producer)
        name = producer.saved_name if isinstance(producer, Adapter) else type(producer).__qualname__
        checks.whole(f"{name}.batch_size", producer.batch_size)
        if producer.size is not None:
            checks.whole(f"{name}.size", producer.size, least=0)
        order = b""
        if producer.indexed:
            self._order = Order(producer, self._seed)
            self.size, self.batch_size = epoch_size(producer), producer.batch_size
            if self.size is not None:
                self.batches = -(-self.size // producer.batch_size)
                order = np.array(next(self._order.requests(0), []), np.int64).tobytes()
            cuts = self.size is not None and producer.shuffle and self._late_join
            self.traits = Traits(indexed=True, cuts=cuts, endless=self.size is None)
        else:
            self._describe_sequential()
        if self.size == 0:
            raise UsageError(
                f"The source has {producer.size} samples, too few for one batch. "
                "Check its data, or its batch_size and drop_last."
            )
        repeats = twins.repeats(producer)
        self.traits = replace(
            self.traits,
            late_join=self._late_join,
            samples=producer.size or 0,
            size=self.size or 0,
            batches=self.batches or 0,
            batch_size=self.batch_size or 1,
            repeats=repeats,
            seeks=repeats and isinstance(producer, OrderedLoader),
            no_own_pace=twins.why_not(producer),
        )
        facts = repr((self._name or name, self._seed, self.size)).encode() + order
        self.identity = hashlib.blake2b(facts, digest_size=8).hexdigest()

    def _set_up(self, producer: Producer) -> None:
        configure(producer, self._stream.options.config)
        producer.setup(self._device, self._seed)
        self._stream.timing.follow(producer)

    def _describe_sequential(self) -> None:
        producer, one_shot = self.producer, stage.is_one_shot(self.producer)
        self.traits = Traits(endless=producer.endless, one_shot=one_shot and not producer.endless)
        self.size = None if producer.endless else producer.size
        if stage.sets_batch_size(producer):
            self.batch_size = producer.batch_size
        self.batches = stage.batch_count(producer)
        if self.batches is None and self.size and self.batch_size:
            self.batches = -(-self.size // self.batch_size)

    def make(self, task: Task | Errand) -> Made:
        run, (epoch, number) = self._run_for(task), _mark(task)
        if run.has_more():
            if self.traits.indexed and not run.asked:
                raise UsageError(_TOO_MANY)
            before, batch = run.digest, run.take()
            samples = run.asked.popleft() if self.traits.indexed else []
            made = Made(batch, number, samples, (before, run.digest))
            if self.traits.seeks and isinstance(run.producer, OrderedLoader):
                made.order = run.producer.order_digest(epoch, number)
            return made
        end = Made(None, number, [], (run.digest, run.digest), is_end=True)
        if self.traits.indexed and isinstance(task, Errand) and task.lane.is_over and not run.asked:
            return end
        if self.traits.indexed or self.traits.endless:
            what = "it was asked for more" if self.traits.indexed else "it calls itself endless"
            when = "early" if isinstance(task, Errand) else f"after {number} batches"
            raise UsageError(f"The producer stopped {when}, though {what}.")
        if number == 0:
            again = " Does its __iter__ start afresh each time?" if epoch else ""
            raise UsageError(f"The source gave no batches for epoch {epoch}.{again}")
        return end

    def examine(self, made: Made) -> tuple[int, str]:
        """The batch's count, and why it cannot be cut if it cannot."""
        inner, hint = self._inner, len(made.samples) or stage.stated_batch_size(self.producer)
        loader = inner.given if isinstance(inner, OrderedLoader) else None
        is_sampled = loader is not None and not isinstance(loader.dataset, IterableDataset)
        if is_sampled and hint and self.size is not None and self.size > made.number * hint:
            hint = min(hint, self.size - made.number * hint)
        at_most = self.traits.indexed or loader is not None
        count, uncuttable = self._splitter.examine(made.batch, hint, at_most=at_most)
        if self.whole is None:
            is_packed = count < len(made.samples) and "skipped" not in self.producer.info()
            self.whole = bool(uncuttable) or is_packed
            if self.size is None and not hint and not self.traits.endless:
                self.size = stage.size_if_full(loader, count)
        return count, uncuttable

    def is_last(self, task: Task | Errand, count: int) -> bool:
        """Whether the batch just made ends its epoch. Call it once that batch has been copied."""
        if isinstance(task, Errand) and self.traits.indexed:
            return False  # The scheduler chose the batch, and knows.
        is_short = self.batches is None and count < (self.batch_size or 0)
        if _mark(task)[1] + 1 != self.batches and (self.traits.endless or not is_short):
            return False
        # A length can be wrong, so look. That also lets a generator run to its end.
        more = self._runs[_lane(task)].has_more()
        if more and self.traits.indexed:
            raise UsageError(_TOO_MANY)
        return not more

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self.producer.close)
            stack.callback(self._twins.close)
            for run in self._runs.values():
                stack.callback(run.close)
            self._runs.clear()

    def _run_for(self, task: Task | Errand) -> Run:
        lane, run = _lane(task), self._runs.get(_lane(task))
        key = (task.generation, task.mark[0]) if isinstance(task, Task) else None
        if run is not None and run.key == key and len(self._runs) == 1:
            return run
        lanes, epochs, has_queues = self._stream.in_use()
        for id, other in list(self._runs.items()):
            if other.key != key if id == lane else id not in lanes:
                self._runs.pop(id).close()
                self._twins.give_back(other.producer)
            elif id == self._latest != lane:
                other.set_aside()
        self._latest = lane
        if lane not in self._runs:
            if self.traits.repeats and isinstance(inner := self._inner, OrderedLoader):
                self._sample_up_to(inner, _mark(task)[0], epochs)
            digests = has_queues and not self.traits.repeats
            self._runs[lane] = Run(self._twins.borrow(), key, digests=digests)
            self._start(self._runs[lane], task)
        return self._runs[lane]

    def _sample_up_to(self, loader: OrderedLoader, epoch: int, in_use: set[int]) -> None:
        """Run the sampler for the epochs passed over, since each may advance its generator.

        An epoch then has the same order on a server that begins with it.
        """
        given = loader.given
        samplers = (given.sampler, given.batch_sampler, getattr(given.batch_sampler, "sampler", 0))
        is_seeded = any(hasattr(sampler, "set_epoch") for sampler in samplers)
        most = max(2, _KEPT_INDICES // (self.size or _KEPT_INDICES))
        for passed in range(epoch if is_seeded else self._sampled, epoch):
            if self._stream.stopping:
                break
            self._passed = sorted({*self._passed, passed - 1, passed})[-most:]
            loader.keep_epochs(in_use | set(self._passed))
            list(loader.batches(passed, first=2 * len(given)))  # It loads nothing.
        loader.keep_epochs(in_use | {epoch, self._sampled - 1, *self._passed})
        self._sampled = max(self._sampled, epoch + 1)

    def _start(self, run: Run, task: Task | Errand) -> None:
        (epoch, number), producer = _mark(task), run.producer
        if self.traits.seeks and isinstance(producer, OrderedLoader):
            run.start(producer.batches(epoch, number))
        elif not self.traits.indexed:
            run.start(producer.batches(epoch))
        elif isinstance(task, Errand):
            requests = self._drawn(task.lane, self._order.uncut(epoch))
            run.start(producer.make_many(run.noting(requests), epoch))
        else:
            if task.generation != self._generation:
                self._order.forget()
            self._generation = task.generation
            requests = self._order.requests(epoch, number, task.lineage)
            run.start(producer.make_many(run.noting(requests), epoch))

    def _drawn(self, lane: Lane, order: np.ndarray | None) -> Iterator[list[int]]:
        while (entry := self._stream.draw(lane, order)) is not None:
            is_chosen = self.traits.cuts
            yield entry.samples.tolist() if is_chosen else self._order.batch(entry.mark[1], order)


def _lane(task: Task | Errand) -> int:
    return task.lane.id if isinstance(task, Errand) else 0


def _mark(task: Task | Errand) -> Mark:
    return (task.lane.epoch, task.lane.number) if isinstance(task, Errand) else task.mark
