"""Anything that can be served, behind one face."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._batch import fields
from gensocket._batch.checksum import checksum
from gensocket._batch.tree import leaves, map_leaves
from gensocket._memory import runtime
from gensocket._memory.forms import form_of
from gensocket._memory.pool import Stored
from gensocket._schedule.position import START, BatchId, Had, SourceSpec
from gensocket._schedule.slots import Batch
from gensocket._schedule.supply import Task
from gensocket._server.iterators import Iterators, Request, SourceIterator
from gensocket._server.publishers import oldest_versions
from gensocket._server.stream import Stream
from gensocket._source import source_copies, stage
from gensocket._source.adapters import Adapter, OrderedLoader, as_producer
from gensocket._source.chain import chain, configure, declare_rows
from gensocket._source.learner import follow
from gensocket._source.order import Order, epoch_size
from gensocket._source.tied_loaders import tie_inner_loaders
from gensocket._wire.protocol import Record, Renew, Uncut
from gensocket.producer import Producer

_MAX_EMPTY = 1000


class Source:
    """Makes the batch that a task asks for. After `setup`, the attributes describe it."""

    def __init__(self, source: Any, stream: Stream) -> None:
        tie_inner_loaders()
        self.producer = as_producer(source)
        declare_rows(self.producer, stream.options.rows_are_samples)
        self.spec = SourceSpec()
        self.size: int | None = None
        self.batches: int | None = None
        self.batch_size: int | None = None
        self.identity = ""
        self.first: int | None = None
        """The checksum of the first batch, if the source seeks."""
        self.whole: bool | None = None
        """From the first batch: whether ranks take whole batches, as rows cannot be dealt out."""
        self.facts: dict[str, Any] = {}
        """From the first batch, for `info`."""
        self._stream = stream
        self._skipped = 0
        self._hides_values = False
        self._seed = stream.options.seed or 0
        self._copies = source_copies.SourceCopies(self.producer, self._set_up)
        self._iterators = Iterators(self._copies)
        self._first_samples: list[int] = []

    def setup(self, device: torch.device) -> None:
        producer, options, self._device = self.producer, self._stream.options, device
        self._set_up(producer)
        self._splitter, self._stated = (
            stage.splitter_for(producer),
            stage.stated_batch_size(producer),
        )
        inner = stage.innermost(producer)
        self._loader = inner.given if isinstance(inner, OrderedLoader) else None
        name = producer.saved_name if isinstance(producer, Adapter) else type(producer).__qualname__
        checks.whole(f"{name}.batch_size", producer.batch_size)
        if producer.size is not None:
            checks.whole(f"{name}.size", producer.size, least=0)
        if producer.indexed:
            self._order = Order(producer, self._seed)
            self.size, self.batch_size = epoch_size(producer), producer.batch_size
            self._first_samples = next(self._order.requests(0), [])
        else:
            self.size = None if producer.endless else producer.size
            self.batch_size = producer.batch_size if stage.sets_batch_size(producer) else None
            self.batches = stage.batch_count(producer)
        if self.size == 0:
            raise UsageError(
                f"The source has {producer.size} samples, too few for one batch. "
                "Check its data, or its batch_size and drop_last."
            )
        if self.batches is None and self.size and self.batch_size:
            self.batches = -(-self.size // self.batch_size)
        self.spec = self._specify()
        facts = repr((options.saved_name or name, self._seed, self.size)).encode()
        facts += np.array(self._first_samples if self.size else [], np.int64).tobytes()
        self.identity = hashlib.blake2b(facts, digest_size=8).hexdigest()

    def _set_up(self, producer: Producer) -> None:
        configure(producer, self._stream.options.config)
        for part in chain(producer):
            if isinstance(part, Adapter):
                part.batch_seed = self._stream.options.seed
        producer.setup(self._device, self._seed)
        self._stream.timing.follow(producer)
        self._stream.learner = follow(producer, self._stream.weights) or self._stream.learner

    def _specify(self) -> SourceSpec:
        producer, options = self.producer, self._stream.options
        indexed, repeats = producer.indexed, source_copies.repeats(producer)
        endless = self.size is None if indexed else producer.endless
        learner = self._stream.learner
        why = "follows published weights" if learner else source_copies.why_not_again(producer)
        slow = "is endless and not indexed" if endless and not indexed else why
        return SourceSpec(
            indexed=indexed,
            endless=endless,
            one_shot=not indexed and stage.is_one_shot(producer),
            repeats=repeats,
            seeks=indexed or (repeats and isinstance(producer, OrderedLoader)),
            draws=indexed and not endless and producer.shuffle and options.late_join,
            samples=producer.size or 0,
            size=self.size or 0,
            batches=self.batches or 0,
            batch_size=self.batch_size or 1,
            seeded=options.seed is not None and not why,
            late_join=options.late_join,
            no_fixed=why and f"Its source {why}, so it has no fixed order. Leave order out.",
            no_own_pace=slow
            and f"Its source {slow}, so it cannot make a batch again for own_pace. "
            "Read it with on_lag='wait' or 'skip'.",
            lead=learner.lead if learner else None,
        )

    def make(self, task: Task) -> Batch | None:
        """Put the task's batch in its slot. With `None`, the source has only got nearer to it.

        Raises `NoCopy`.
        """
        iterator = self._iterators.find(task, self.spec.seeks) or self._open(task)
        self._iterator, id = iterator, iterator.next
        if not self._has_more(iterator):
            return self._ended(task, iterator)
        samples, is_last = iterator.asked.popleft() if self.spec.indexed else ([], False)
        data, batch = iterator.take(), Batch(id, before=iterator.checksum)
        if not task.is_drawn:
            iterator.next, is_last = (id[0], id[1] + 1), id[1] + 1 == self.batches
            batch.samples = np.array(samples) if self.spec.draws else None
        if isinstance(loader := iterator.producer, OrderedLoader) and self.spec.seeks:
            batch.before = loader.order_checksum(*id)
            batch.checksum = iterator.checksum = loader.order_checksum(id[0], id[1] + 1)
        elif not self.spec.indexed:
            batch.checksum = iterator.checksum = self._checksum(data, id[1], iterator.checksum)
        if self.first is None and self.spec.seeks and id[0] == 0 and not self._stream.learner:
            is_first = samples == self._first_samples if samples else id == START
            self.first = checksum(data) if is_first else None
        if id != task.id:
            iterator.start += self._examine(data, self._hint(id[1], samples), samples)[0]
            return None
        stored = self._store(data, id[1], samples, task.slot)
        batch.payload = iterator.start, *stored.place, self._versions(data, stored)
        iterator.start += stored.count
        self._skipped = 0 if stored.count else self._skipped + 1
        if self.spec.indexed and self._skipped >= (self.batches or _MAX_EMPTY):
            raise UsageError(
                f"The producer skipped every sample of {self._skipped} batches in a row. "
                "Its log says why."
            )
        is_short = self.batches is None and stored.count < (self.batch_size or 0)
        batch.last = is_last or (is_short and not self.spec.endless)
        if not self.facts:
            self._learn_from_first(data, stored)
        return batch

    def check_last(self, task: Task, batch: Batch) -> None:
        """A length can be wrong, so look past a batch that seems `last`.

        That also lets a generator run to its end.
        """
        iterator, batch.last = self._iterator, False
        if not ((task.is_drawn and iterator.asked) or self._has_more(iterator)):
            self._iterators.close(iterator)
            batch.last = True
            if not self.spec.indexed:
                self._stream.epoch_size = iterator.start

    def remake_first(self) -> int | None:
        """The first batch's checksum when it is made once more, if it can be."""
        with self._aside(START, self._first_samples) as data:
            return None if data is None else checksum(data)

    def renew(self, asked: Renew, slot: int) -> Record | None:
        samples = np.frombuffer(asked.samples, np.int64).tolist()
        samples = samples or next(self._order.requests(*asked.batch))
        with self._aside(asked.batch, samples) as data:
            if data is None:
                return None
            stored = self._store(data, asked.batch[1], samples, slot)
            stored.is_private = True
            place: Any = *stored.place, self._versions(data, stored)
            return Record(asked.batch, False, 0, 0, 0, *place)

    @contextlib.contextmanager
    def _aside(self, id: BatchId, samples: list[int]) -> Iterator[Any]:
        """A batch that is made out of turn, or `None` if it cannot be."""
        try:
            iterator = self._iterators.new(None, id)
        except source_copies.NoCopy:
            yield None
            return
        try:
            if self.spec.indexed:
                iterator.open(iterator.producer.make_many([samples], id[0]))
            else:
                self._begin(iterator, None)
            yield iterator.take() if iterator.has_more() else None
        finally:
            self._iterators.close(iterator)

    def uncut(self, old: Uncut) -> Had:
        """An old state's pass as one of drawn batches, in the order that it would have had."""
        rest = self._order.with_cuts(old.batch, old.until, old.cuts)
        flags = np.ones(self.spec.samples, bool)
        flags[rest] = False
        flags[flags.nonzero()[0][self.spec.size - len(rest) :]] = False  # Those of drop_last.
        return Had.of(flags, tuple(rest.tolist()))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self.producer.close)
            stack.callback(self._copies.close)
            for iterator in self._iterators.open:
                stack.callback(self._iterators.close, iterator)

    def _open(self, task: Task) -> SourceIterator:
        if isinstance(inner := stage.innermost(self.producer), OrderedLoader) and self.spec.repeats:
            inner.keep_epochs({head[0] for head in task.heads.values()})
        first = task.id if self.spec.seeks else (task.id[0], 0)
        return self._begin(self._iterators.new(task, first), task)

    def _begin(self, iterator: SourceIterator, task: Task | None) -> SourceIterator:
        producer, (epoch, number) = iterator.producer, iterator.next
        if task is not None and task.is_drawn:
            requests = self._drawn(task.id, self._order.shuffle(epoch))
            iterator.open(producer.make_many(iterator.noting(requests), epoch))
            return iterator
        iterator.start = number * (self.batch_size or 0)
        if self.spec.indexed:
            lists = self._order.requests(epoch, number)
            iterator.open(producer.make_many(iterator.noting((one, False) for one in lists), epoch))
        elif isinstance(producer, OrderedLoader) and self.spec.seeks:
            iterator.open(producer.batches(epoch, number))
        else:
            iterator.open(producer.batches(epoch))
        return iterator

    def _drawn(self, run: BatchId, order: np.ndarray) -> Iterator[Request]:
        """The source may read these on any thread."""
        while True:
            with self._stream.lock:
                batch = self._stream.scheduler.supply.draw(run, order)
            if batch is None:
                return
            yield batch.samples.tolist(), batch.last

    def _has_more(self, iterator: SourceIterator) -> bool:
        if (has_more := iterator.has_more()) and self.spec.indexed and not iterator.asked:
            raise UsageError("The producer's make_many gave more batches than it had requests.")
        return has_more

    def _ended(self, task: Task, iterator: SourceIterator) -> Batch | None:
        self._iterators.close(iterator)
        epoch, number = iterator.next
        if task.is_drawn and iterator.has_read_all and not iterator.asked:
            return None
        if self.spec.indexed or self.spec.endless:
            what = "it was asked for more" if self.spec.indexed else "it calls itself endless"
            when = "early" if task.is_drawn else f"after {number} batches"
            raise UsageError(f"The producer stopped {when}, though {what}.")
        if number == 0:
            again = " Does its __iter__ start afresh each time?" if epoch else ""
            raise UsageError(f"The source gave no batches for epoch {epoch}.{again}")
        # No checksum is negative, so a consumer whose place lies past the end will notice.
        before = iterator.checksum if iterator.next == task.id else -1
        if isinstance(iterator.producer, OrderedLoader) and self.spec.seeks:
            before = iterator.producer.order_checksum(epoch, number)
        self._stream.epoch_size = iterator.start
        return Batch(task.id, True, before, before)

    def _checksum(self, data: Any, number: int, before: int) -> int:
        """Reading values from a GPU stalls it, so that is done only where groups depend on it.

        A source that cannot repeat is told from another by its first batch, as an indexed one is.
        """
        if number and self._hides_values:
            data = map_leaves(lambda leaf: leaf.shape if _is_on_gpu(leaf) else leaf, data)
        result = checksum(data, before)
        if number == 0 and self.spec.no_fixed:
            self._hides_values = any(_is_on_gpu(leaf) for _, leaf in leaves(data))
        return result

    def _store(self, data: Any, number: int, samples: list[int], slot: int) -> Stored:
        pool, hint, tensors = self._stream.pool, self._hint(number, samples), list[torch.Tensor]()
        form = (form := form_of(data, tensors)) and (form, hint)
        stored = pool.refill(slot, form, tensors) if form else None
        if stored is None:
            count, uncuttable = self._examine(data, hint, samples)
            stored = pool.write(slot, pool.pack(data), count, uncuttable)
            stored.form = form
        return stored

    def _versions(self, data: Any, stored: Stored) -> dict[int, int] | None:
        if (learner := self._stream.learner) is None:
            return None
        return oldest_versions(data, learner.max_staleness is not None and stored.count > 0)

    def _learn_from_first(self, data: Any, stored: Stored) -> None:
        if self._stream.learner is not None:
            self._stream.first = stored
            self._stream.pool.retire(stored.slot)
        where = next((region for region in stored.regions if region.gpu), None)
        self.facts = {
            "fields": fields.plain(fields.fields(data, stored.count)),
            "device": f"cuda:{runtime.uuids().index(where.gpu or '')}" if where else "cpu",
            "transport": "cuda-ipc" if where and where.on_gpu else "shm",
        }
        self.batch_size = self.batch_size or stored.count

    def _hint(self, number: int, samples: list[int]) -> int | None:
        """How many samples the source says that it put in a batch."""
        loader, hint = self._loader, len(samples) or self._stated
        is_sampled = loader is not None and not isinstance(loader.dataset, IterableDataset)
        if is_sampled and hint and self.size is not None and self.size > number * hint:
            return min(hint, self.size - number * hint)
        return hint

    def _examine(self, data: Any, hint: int | None, samples: list[int]) -> tuple[int, str]:
        """The batch's count, and why it cannot be cut if it cannot."""
        at_most = self.spec.indexed or self._loader is not None
        count, uncuttable = self._splitter.examine(data, hint, at_most=at_most)
        if self.whole is None:
            is_packed = count < len(samples) and "skipped" not in self.producer.info()
            self.whole = bool(uncuttable) or is_packed
            if self.size is None and not hint and not self.spec.endless:
                self.size = stage.size_if_full(self._loader, count)
        return count, uncuttable


def _is_on_gpu(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and runtime.index_of(leaf) is not None
