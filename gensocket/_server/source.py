"""Anything that can be served, behind one face."""

import hashlib
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._schedule.window import Task, Traits
from gensocket._server import collating
from gensocket._source import stage
from gensocket._source.adapters import Adapter, OrderedLoader, as_producer
from gensocket._source.order import Order, epoch_size


class Source:
    """Makes the batch that a task asks for. After `setup`, the attributes describe it."""

    def __init__(self, source: Any, seed: int, late_join: bool, name: str | None = None) -> None:
        self.producer = as_producer(source)
        self.traits = Traits()
        self.size: int | None = None
        self.batches: int | None = None
        self.batch_size: int | None = None
        self.identity = ""
        self.whole: bool | None = None
        """From the first batch: whether ranks take whole batches, as rows cannot be dealt out."""
        self._name = name
        self._seed = seed
        self._late_join = late_join
        self.splitter = stage.splitter_for(self.producer)
        self._iterator: Generator[Any, None, None] | None = None
        self._ahead: list[Any] = []
        self._generation: int | None = None
        self._epoch = -1

    def setup(self, device: torch.device) -> None:
        producer = self.producer
        producer.setup(device, self._seed)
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
        facts = repr((self._name or name, self._seed, self.size)).encode() + order
        self.identity = hashlib.blake2b(facts, digest_size=8).hexdigest()

    def _describe_sequential(self) -> None:
        producer, one_shot = self.producer, stage.is_one_shot(self.producer)
        self.traits = Traits(endless=producer.endless, one_shot=one_shot and not producer.endless)
        self.size = None if producer.endless else producer.size
        if stage.sets_batch_size(producer):
            self.batch_size = producer.batch_size
        self.batches = stage.batch_count(producer)
        if self.batches is None and self.size and self.batch_size:
            self.batches = -(-self.size // self.batch_size)

    def make(self, task: Task) -> tuple[Any] | None:
        """The batch in a tuple, or `None` if the epoch turns out to be over."""
        epoch, number = task.mark
        if (task.generation, epoch) != (self._generation, self._epoch):
            self._open(task)
        assert self._iterator is not None
        if self._ahead or self._pull():
            return (self._ahead.pop(),)
        if self.traits.indexed or self.traits.endless:
            what = "it was asked for more" if self.traits.indexed else "it calls itself endless"
            raise UsageError(f"The producer stopped after {number} batches, though {what}.")
        if number == 0:
            again = " Does its __iter__ start afresh each time?" if epoch else ""
            raise UsageError(f"The source gave no batches for epoch {epoch}.{again}")
        return None

    def examine(self, batch: Any, task: Task) -> tuple[Any, int, str]:
        """The batch with its lists marked, its count, and why it cannot be cut if it cannot."""
        inner, hint = stage.innermost(self.producer), stage.stated_batch_size(self.producer)
        loader = inner.given if isinstance(inner, OrderedLoader) else None
        is_exact = self.traits.indexed or (
            loader is not None and not isinstance(loader.dataset, IterableDataset)
        )
        if is_exact and hint and self.size is not None and self.size > task.mark[1] * hint:
            hint = min(hint, self.size - task.mark[1] * hint)
        at_most = self.traits.indexed or loader is not None
        batch, count, uncuttable = self.splitter.examine(batch, hint, at_most=at_most)
        if self.whole is None:
            uncuttable = uncuttable or collating.settle_rows(
                inner, self.splitter, batch, count, hint
            )
            is_one_row = count == 1 and collating.own_collate(inner) is not None
            is_packed = (is_exact or is_one_row) and count < (hint or 0)
            is_packed = is_packed and "skipped" not in self.producer.info()
            is_bucketed = (
                loader is not None
                and loader.batch_sampler is not None
                and loader.collate_fn is not default_collate
                and not hint
            )
            self.whole = bool(uncuttable) or is_packed or is_bucketed
            if self.size is None and not hint and not self.traits.endless:
                self.size = collating.size_if_full(loader, count)
        return batch, count, uncuttable

    def is_last(self, task: Task, count: int) -> bool:
        """Whether the batch just made ends its epoch. Call it once that batch has been copied."""
        is_short = self.batches is None and count < (self.batch_size or 0)
        if task.mark[1] + 1 != self.batches and (self.traits.endless or not is_short):
            return False
        # A length can be wrong, so look. That also lets a generator run to its end.
        more = self._pull()
        if more and self.traits.indexed:
            raise UsageError("The producer's make_many gave more batches than it had requests.")
        return not more

    def close(self) -> None:
        try:
            self._close_iterator()
        finally:
            self.producer.close()

    def _pull(self) -> bool:
        for batch in self._iterator or ():
            self._ahead.append(batch)
            return True
        return False

    def _open(self, task: Task) -> None:
        self._close_iterator()
        epoch, number = task.mark
        if not self.traits.indexed:
            self._iterator = _generate(self.producer.batches(epoch))
        else:
            if task.generation != self._generation:
                self._order.forget()
            requests = self._order.requests(epoch, number, task.lineage)
            self._iterator = _generate(self.producer.make_many(requests, epoch))
        self._generation, self._epoch = task.generation, epoch

    def _close_iterator(self) -> None:
        self._ahead.clear()
        if self._iterator is not None:
            self._iterator.close()


def _generate(batches: Iterable[Any]) -> Generator[Any, None, None]:
    yield from batches
