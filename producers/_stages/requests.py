"""What the producers that wrap another share."""

import contextlib
import contextvars
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import torch

from gensocket._batch.samples import Samples
from gensocket._source.local import sets_batch_size
from gensocket.kit import UsageError, checks
from gensocket.producer import Producer

T = TypeVar("T")

probing = contextvars.ContextVar("probing", default=False)
"""True while a sample is made only to be looked at, so a recorder at any depth lets it pass."""


def check_source(name: str, source: Any) -> Producer:
    """`source`, if it is a producer."""
    if not isinstance(source, Producer):
        choice = source if isinstance(source, str) and source.isidentifier() else "NAME"
        raise UsageError(
            f"{name} must be a gensocket.Producer, not {source!r}. "
            f"On the command line, choose one with: producer@producer.{name}={choice}"
        )
    return source


def configure(source: Producer, config: dict[str, Any] | None) -> None:
    """Pass on the command's config, which a recorder at any depth keeps."""
    if hook := getattr(source, "_configured", None):
        hook(config)


def is_endless(source: Producer) -> bool:
    return source.size is None if source.indexed else source.endless


@contextlib.contextmanager
def opened(batches: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """An iterator that is closed on leaving, so that its read-ahead stops then."""
    iterator = iter(batches)
    try:
        yield iterator
    finally:
        # A producer that is its own iterator is closed by whoever set it up.
        if not isinstance(iterator, Producer):
            getattr(iterator, "close", lambda: None)()


def fork(items: Iterable[T], ways: int) -> list[Iterator[T]]:
    """Like `itertools.tee`, for sources that may read their requests on a thread of their own."""
    lock = threading.Lock()

    def branch(copy: Iterator[T]) -> Iterator[T]:
        while True:
            with lock:
                found = list(itertools.islice(copy, 1))
            if not found:
                return
            yield found[0]

    return [branch(copy) for copy in itertools.tee(items, ways)]


def field_of(batch: Any, field: str | int) -> Any:
    """One item of a dict, list or tuple. A batch that is a single tensor is its own item 0."""
    if isinstance(batch, Mapping):
        known: list[Any] = list(batch)
    else:
        batch = batch if isinstance(batch, (list, tuple)) else (batch,)
        known = list(range(len(batch)))
    if field not in known:
        raise UsageError(f"The source's batches have no {field!r}. Set field to one of {known}.")
    return batch[field]


def with_field(batch: Any, key: str, value: Any) -> Any:
    """`batch` with one more item: under `key` in a dict, and otherwise at the end."""
    if isinstance(batch, Mapping):
        return {**batch, key: value}
    if isinstance(batch, list):
        return [*batch, value]
    return (*batch, value) if isinstance(batch, tuple) else (batch, value)


def served_places(samples: Samples, indices: list[int]) -> list[int] | None:
    """Where in `indices` each row belongs, or `None` if skipped samples leave that unknown."""
    if samples.count == len(indices):
        return list(range(samples.count))
    if samples.count == 0:
        return []
    served = samples.columns.get(("index",))
    if not isinstance(served, torch.Tensor) or served.ndim != 1:
        return None
    kept = set(served.tolist())
    places = [place for place, index in enumerate(indices) if index in kept]
    return places if len(places) == samples.count else None


class Stage(Producer):
    """A producer that has the size, order and form of the one that it wraps."""

    def __init__(self, source: Producer, batch_size: int | None) -> None:
        self.source = check_source("source", source)
        if batch_size is not None:
            self.batch_size = checks.whole("batch_size", batch_size)

    def _configured(self, config: dict[str, Any] | None) -> None:
        configure(self.source, config)

    def setup(self, device: torch.device, seed: int) -> None:
        source, wanted = self.source, vars(self).get("batch_size")
        if wanted:
            if not (source.indexed or sets_batch_size(source) or isinstance(source, Stage)):
                raise UsageError(
                    f"{type(source).__name__} has no batch_size to change. If its batches() reads "
                    "self.batch_size, set one in the class: batch_size = 32. Otherwise leave "
                    "batch_size null, or give each trainer its own: Consumer(batch_size=...)."
                )
            source.batch_size = wanted
        source.setup(device, seed)
        if wanted:  # Again, because a source may choose its own in setup.
            source.batch_size = wanted
        for name in ("batch_size", "size", "shuffle", "drop_last", "endless"):
            setattr(self, name, getattr(source, name))
        if_even = -(-self.size // self.batch_size) if self.size and self.batch_size else None
        if if_even and not source.indexed and isinstance(source, Sized) and len(source) != if_even:
            self.size = None  # With it, a server would miscount these uneven batches.
        if not sets_batch_size(source):
            del self.batch_size  # A server would count an epoch's batches by it.

    def make(self, indices: list[int], epoch: int) -> Any:
        with opened(self.make_many([indices], epoch)) as batches:
            return next(batches)

    def info(self) -> dict[str, Any]:
        return self.source.info()

    def close(self) -> None:
        self.source.close()

    @property
    def indexed(self) -> bool:
        return self.source.indexed
