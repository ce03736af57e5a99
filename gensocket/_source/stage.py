"""The base of producers that change another's batches, and what a server sees through them."""

import contextlib
import copy
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, MutableMapping
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._base.seeds import derive_seed
from gensocket._batch.samples import Samples
from gensocket._batch.splitter import Splitter, columns_of
from gensocket._batch.tree import ARRAYS, Path, check_nesting
from gensocket._source.adapters import Adapter, Batches, as_producer
from gensocket._source.chain import chain, may_cut
from gensocket._source.generators import RowGenerators
from gensocket._source.iterators import opened, tee
from gensocket.producer import Producer


class Stage(Producer):
    """Serves `transform(batch)` for each batch of `source`, which is anything that `serve` takes.

    It is indexed if the source is, has its size, order and info, and closes it. `batch_size`
    replaces the source's. A subclass that overrides `setup` or `close` calls this class's too.
    """

    transform_seed: int
    """What the random numbers of `transform` follow from. `setup` derives it from the seed."""

    has_drawn = False
    """Whether `transform` has drawn random numbers from torch."""

    def __init__(self, source: Any, batch_size: int | None = None) -> None:
        self.source = as_producer(source, "source")
        if batch_size is not None:
            self.batch_size = checks.whole("batch_size", batch_size)

    def transform(self, batch: Any) -> Any:
        """Return the batch to serve, with the same samples in the same order.

        Items of `batch` may be replaced, but what they hold is the source's: leave it unchanged,
        and copy what must outlast the next batch. To skip a bad sample, leave it out and add it to
        the source's count in `info()["skipped"]`.

        Torch's draws come from private generators, and follow from the seed and the epoch. With
        an indexed source, a draw with one row per sample also follows from each sample's index.
        Any other follows from the batch. Python's and NumPy's global draws are not seeded.
        """
        raise UsageError(f"{type(self).__name__} needs a method transform(self, batch).")

    def setup(self, device: torch.device, seed: int) -> None:
        source, wanted = _source_of(self), vars(self).get("batch_size")
        if wanted:
            _check_resizable(source, wanted)
            source.batch_size = wanted
        source.setup(device, seed)
        if wanted:  # Again, because a source may choose its own in setup.
            source.batch_size = wanted
        for name in ("batch_size", "size", "shuffle", "drop_last", "endless"):
            setattr(self, name, getattr(source, name))
        if_even = -(-self.size // self.batch_size) if self.size and self.batch_size else None
        if if_even and not source.indexed and batch_count(source) not in (None, if_even):
            # Released states hash no size for a stage around a producer of uneven batches.
            self.size = self.size if isinstance(innermost(source), Adapter) else None
        if not sets_batch_size(source):
            del self.batch_size  # A server would count an epoch's batches by it.
        # By depth, so that nested stages do not draw alike.
        self.transform_seed = derive_seed(seed, "stage", len(list(chain(source))))

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        _check_set_up(self)
        ours, theirs = tee(requests)
        return self._transformed(self.source.make_many(theirs, epoch), epoch, ours)

    def batches(self, epoch: int) -> Iterator[Any]:
        _check_set_up(self)
        return self._transformed(self.source.batches(epoch), epoch, itertools.repeat([]))

    def epoch_order(self, epoch: int) -> Any:
        return type(self.source).epoch_order(self.source, epoch)

    def info(self) -> dict[str, Any]:
        return _source_of(self).info()

    def close(self) -> None:
        _source_of(self).close()

    @property
    def indexed(self) -> bool:
        return _source_of(self).indexed

    def _transformed(
        self, source: Iterable[Any], epoch: int, requests: Iterator[list[int]]
    ) -> Iterator[Any]:
        splitter, stated = splitter_for(self.source), stated_batch_size(self.source)
        with opened(source, self.source) as batches:
            for number, (batch, indices) in enumerate(zip(batches, requests, strict=False)):
                seed = derive_seed(self.transform_seed, epoch, "batch", str(indices or number))
                hint, samples = len(indices) or stated, None
                check_nesting(batch)
                with contextlib.suppress(UsageError):  # What cannot be cut can be served whole.
                    samples = splitter.split(batch, hint)
                own = copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch
                with RowGenerators(seed, partial(self._row_seeds, samples, indices, epoch)):
                    # The class's, since `self.transform` is a usual name for an argument.
                    result = type(self).transform(self, own)
                if result is None:
                    raise UsageError(f"{type(self).__name__} got None back. Return the batch.")
                check_nesting(result)
                if self.rows_are_samples and samples and 0 < samples.count <= (hint or 0):
                    _check_rows(self, samples, result)
                yield result

    def _row_seeds(self, samples: Samples | None, indices: list[int], epoch: int) -> list[int]:
        """A seed for each sample, or none if their indices are not known. Called at a draw."""
        self.has_drawn = True
        places = samples.places(indices) if samples and indices else None
        return [derive_seed(self.transform_seed, epoch, indices[place]) for place in places or ()]


def _check_rows(stage: Stage, given: Samples, result: Any) -> None:
    """The result may gain fields that describe the whole batch, but neither lose nor gain rows."""

    def rows(columns: dict[Path, Any]) -> list[tuple[Any, int]]:
        arrays = (one for one in columns.values() if isinstance(one, ARRAYS))
        return [((one.dtype, one.shape[1:]), len(one)) for one in arrays]

    new = rows(columns_of(result))
    lost = Counter(rows(given.columns)) - Counter(new)
    counts = {count for kind, count in new if (kind, given.count) in lost}
    counts.add(Splitter().count(result, given.count))
    for count in counts - {given.count}:
        by_source = stage.source.info().get("skipped", 0)
        if count < given.count and stage.info().get("skipped", 0) > by_source:
            continue
        raise UsageError(
            f"{type(stage).__name__} was given {given.count} samples, but returned {count} rows. "
            "Keep one row per sample: stack several views along a later dimension, wrap loose "
            "samples in gensocket.PerSample, and drop samples in the source. Or set "
            "rows_are_samples=False, to serve its batches whole."
        )


def _source_of(stage: Stage) -> Producer:
    source = getattr(stage, "source", None)
    if not isinstance(source, Producer):
        raise UsageError(
            f"{type(stage).__name__}.__init__ must call super().__init__(source), and leave "
            "self.source as that sets it."
        )
    return source


def _check_set_up(stage: Stage) -> None:
    _source_of(stage)
    if not hasattr(stage, "transform_seed"):
        raise UsageError(
            f"{type(stage).__name__} is not set up. Call its setup first. If it has a setup of "
            "its own, that must call super().setup(device, seed)."
        )


def _check_resizable(source: Producer, wanted: int) -> None:
    if source.indexed or isinstance(source, Stage):
        return
    if not sets_batch_size(source) or (isinstance(source, Adapter) and source.batch_size != wanted):
        raise UsageError(
            f"{type(_given(source)).__name__} has no batch_size to change. If it is a producer "
            "whose batches() reads self.batch_size, set one in the class: batch_size = 32. "
            "Otherwise leave batch_size null, or give each trainer its own: "
            "Consumer(batch_size=...)."
        )


def _given(producer: Producer) -> Any:
    return producer.given if isinstance(producer, Adapter) else producer


def innermost(producer: Producer) -> Producer:
    """The producer whose batches these are, one for one."""
    return innermost(producer.source) if isinstance(producer, Stage) else producer


def sets_batch_size(producer: Producer) -> bool:
    """Whether `batch_size` is the producer's own word, rather than the base class's default."""
    owners = (producer, *(cls for cls in type(producer).__mro__ if cls is not Producer))
    return any("batch_size" in vars(owner) for owner in owners)


def batch_count(producer: Producer) -> int | None:
    """The `len` of a sequential producer, or of what it passes on."""
    try:
        return len(_given(producer))
    except TypeError:
        return batch_count(producer.source) if isinstance(producer, Stage) else None


def is_one_shot(producer: Producer) -> bool:
    """Whether it is an iterator or wraps one, and so has no second epoch."""
    given = (part.given for part in chain(producer) if isinstance(part, Adapter))
    return any(isinstance(source, Iterator) for source in (producer, *given))


def stated_batch_size(producer: Producer) -> int | None:
    """The batch size, if the source itself gives one. That of a list of batches is an estimate."""
    inner = innermost(producer)
    if isinstance(inner, Batches):
        size = getattr(inner.given, "batch_size", None)
        return size if type(size) is int and size > 0 else None
    return producer.batch_size if producer.indexed or sets_batch_size(producer) else None


def splitter_for(producer: Producer) -> Splitter:
    """The `Splitter` for a producer's batches. Ask once the producer is set up."""
    collate_fn = getattr(_given(producer), "collate_fn", None)
    return Splitter(collate_fn=collate_fn, rows_are_samples=may_cut(producer))


def size_if_full(loader: DataLoader | None, count: int) -> int | None:
    """An epoch's samples, if a custom batch sampler's `len` counts only full batches of `count`."""
    batches: Any = loader.batch_sampler if loader is not None else None
    try:
        is_full = batches.batch_size == count and len(batches) == len(batches.sampler) // count
    except (AttributeError, TypeError):
        return None
    return len(batches) * count if is_full else None
