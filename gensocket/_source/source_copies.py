"""Running several iterators of one source side by side, for groups at different positions."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable
from typing import Any

from gensocket._source.adapters import Batches, OrderedLoader
from gensocket._source.chain import chain
from gensocket._source.stage import Stage, innermost, is_one_shot
from gensocket.producer import Producer

_FILLED = (list, dict, set, deque)
"""What `setup` may fill in place."""


class NoCopy(Exception):
    """The source cannot be had twice. The text is for the trainer."""


def why_not_again(producer: Producer) -> str:
    """Why a source that is set up cannot make an epoch again, or nothing."""
    if producer.indexed:
        return ""
    if is_one_shot(producer):
        return "is a one-shot iterator"
    parts = list(chain(producer))
    if any(part.not_replicable for part in parts):
        return "is not indexed, and cannot run twice"
    return (
        "makes batches that depend on timing"
        if any(part.depends_on_timing for part in parts)
        else ""
    )


def repeats(producer: Producer) -> bool:
    """Whether two iterators of one epoch are known to give the same samples."""
    inner = innermost(producer)
    is_list = isinstance(inner, Batches) and type(inner.given) in (list, tuple)
    is_taped = isinstance(inner, OrderedLoader) and inner.can_repeat
    return producer.indexed or ((is_list or is_taped) and _passes_on(producer))


def _interleaves(producer: Producer) -> bool:
    """Whether its iterators are known to leave each other alone.

    A user's own `make_many` or `batches` may keep its place in the producer.
    """
    if producer.indexed:
        return all(
            type(part).make_many.__module__.startswith("gensocket.") for part in chain(producer)
        )
    inner = innermost(producer)
    # Each iterator of these reads the dataset in processes of its own.
    forks = isinstance(inner, OrderedLoader) and inner.given.num_workers > 0
    forks |= type(inner).batches.__module__ == "gensocket.producers.dataset"
    return repeats(producer) or (forks and _passes_on(producer))


def _passes_on(producer: Producer) -> bool:
    inner = innermost(producer)
    return all(part is inner or type(part).batches is Stage.batches for part in chain(producer))


class SourceCopies:
    """Lends the producer, or a copy of it while it is busy. Make this before `setup`."""

    def __init__(self, producer: Producer, set_up: Callable[[Producer], None]) -> None:
        self._producer = producer
        self._unborn = [(part, _attributes(part)) for part in chain(producer)]
        self._set_up = set_up
        self._idle = [producer]
        self._copies: list[Producer] = []

    def borrow(self) -> Producer:
        if _interleaves(self._producer):
            return self._producer
        if self._idle:
            return self._idle.pop()
        try:
            self._copies.append(another := self._copy())
            self._set_up(another)
        except Exception as error:
            raise NoCopy(
                "Apart from the others it needs a second copy of the source, which could not be "
                f"made ({type(error).__name__}: {error}). Open files and load models in setup or "
                "__iter__, not in __init__, or read with order='any' and on_lag='wait'."
            ) from error
        return another

    def give_back(self, producer: Producer) -> None:
        if all(producer is not idle for idle in self._idle):
            self._idle.append(producer)

    def close(self) -> None:
        while self._copies:
            self._copies.pop().close()

    def _copy(self) -> Producer:
        # Copying a Hugging Face iterable dataset adds to a cache inside it, which fails that copy.
        with contextlib.suppress(RuntimeError):
            return self._deep_copy()
        return self._deep_copy()

    def _deep_copy(self) -> Producer:
        # Whatever refers to a part, as a bound method does, then refers to its copy.
        copies: dict[int, Any] = {id(part): object.__new__(type(part)) for part, _ in self._unborn}
        for part, attributes in self._unborn:
            vars(copies[id(part)]).update(copy.deepcopy(attributes, copies))
        return copies[id(self._producer)]


def _attributes(part: Producer) -> dict[str, Any]:
    """As they are now. What they hold is shared, so this takes next to no memory."""
    own = vars(part)
    return {name: copy.copy(own[name]) if type(own[name]) in _FILLED else own[name] for name in own}
