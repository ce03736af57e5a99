"""The base of producers that change another's batches, and what a server sees through them."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator, MutableMapping
from functools import partial
from typing import Any

import torch

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._base.seeds import derive_seed
from gensocket._batch.samples import Samples
from gensocket._batch.splitter import Splitter
from gensocket._batch.tree import check_nesting, unmarked
from gensocket._source.adapters import Adapter, Batches, as_producer
from gensocket._source.composable import Composable, chain, own_order
from gensocket._source.generators import RowGenerators
from gensocket._source.iterators import opened, tee
from gensocket._source.rows import check_rows
from gensocket.producer import Producer


class Stage(Composable):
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
        and copy what must outlast the next batch.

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
        return own_order(self.source, epoch)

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
        before, after = splitter_for(self.source), Splitter()
        stated = stated_batch_size(self.source)
        with opened(source) as batches:
            for number, (made, indices) in enumerate(zip(batches, requests, strict=False)):
                seed = derive_seed(self.transform_seed, epoch, "batch", str(indices or number))
                hint, samples = len(indices) or stated, None
                check_nesting(made)
                with contextlib.suppress(UsageError):  # What cannot be cut can be served whole.
                    samples = before.split(made, hint)
                batch = unmarked(made) if samples else made
                own = copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch
                with RowGenerators(seed, partial(self._row_seeds, samples, indices, epoch)):
                    result = self._call_transform(own)
                if result is None:
                    raise UsageError(f"{type(self).__name__} got None back. Return the batch.")
                check_nesting(result)
                if samples is not None:
                    after.follow(batch, samples)
                    found = None
                    with contextlib.suppress(UsageError):
                        found = after.split(result, samples.count)
                    check_rows(type(self).__name__, samples, hint, result, found)
                    if found is not None:
                        result = found.marked(result, counted=found.count == samples.count == hint)
                yield result

    def _call_transform(self, batch: Any) -> Any:
        # The class's, since `self.transform` is a usual name for an argument.
        return type(self).transform(self, batch)

    def _row_seeds(self, samples: Samples | None, indices: list[int], epoch: int) -> list[int]:
        """A seed for each sample, or none if their indices are not known. Called at a draw."""
        self.has_drawn = True
        places = samples.places(indices) if samples and indices else None
        return [derive_seed(self.transform_seed, epoch, indices[place]) for place in places or ()]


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
    """A `Splitter` that knows which collate function, if any, makes the producer's batches."""
    return Splitter(collate_fn=getattr(_given(producer), "collate_fn", None))
