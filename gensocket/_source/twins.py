"""Running several iterators of one source side by side, for trainers at their own pace."""

import copy
from collections.abc import Callable
from typing import Any

from gensocket._source.adapters import Batches, OrderedLoader
from gensocket._source.composable import Composable, chain
from gensocket._source.stage import Stage, innermost, is_one_shot
from gensocket.producer import Producer

_OPTIONS = "Read it with on_lag='wait' or 'skip', or serve an indexed source."


class NoTwin(Exception):
    """The source cannot be had twice. The text is for the trainer."""


def why_not(producer: Producer) -> str:
    """Why a source that is set up cannot serve a trainer at its own pace, or nothing."""
    if producer.indexed:
        return ""
    if producer.endless or is_one_shot(producer):
        kind = "endless and not indexed" if producer.endless else "a one-shot iterator"
        return f"Its source is {kind}, so it cannot make a batch again for own_pace. {_OPTIONS}"
    if any(isinstance(part, Composable) and part.not_replicable for part in chain(producer)):
        return f"Its source is not indexed, and cannot run twice for own_pace. {_OPTIONS}"
    return ""


def interleaves(producer: Producer) -> bool:
    """Whether its iterators are known to leave each other alone, and to agree within an epoch.

    A user's own `make_many` or `batches` may keep its place in the producer.
    """
    if producer.indexed:
        return all(_is_ours(type(part).make_many) for part in chain(producer))
    inner = innermost(producer)
    is_list = isinstance(inner, Batches) and type(inner.given) in (list, tuple)
    stages = [part for part in chain(producer) if part is not inner]
    return (is_list or (isinstance(inner, OrderedLoader) and inner.can_repeat)) and all(
        type(stage).batches is Stage.batches for stage in stages
    )


def _is_ours(method: Callable[..., Any]) -> bool:
    return method.__module__.startswith("gensocket.")


class Twins:
    """Lends the producer, or a copy of it while it is busy. Make this before `setup`."""

    def __init__(self, producer: Producer, set_up: Callable[[Producer], None]) -> None:
        self._producer = producer
        self._unborn = _snapshot(producer)
        self._set_up = set_up
        self._idle = [producer]
        self._copies: list[Producer] = []

    def borrow(self) -> Producer:
        if interleaves(self._producer):
            return self._producer
        if self._idle:
            return self._idle.pop()
        try:
            self._copies.append(twin := copy.deepcopy(self._unborn))
            self._set_up(twin)
        except Exception as error:
            raise NoTwin(
                "At its own pace it needs a second copy of the source, which could not be made "
                f"({type(error).__name__}: {error}). Open files and load models in setup or "
                "__iter__, not in __init__, or read with on_lag='wait' or 'skip'."
            ) from error
        return twin

    def give_back(self, producer: Producer) -> None:
        if all(producer is not idle for idle in self._idle):
            self._idle.append(producer)

    def close(self) -> None:
        while self._copies:
            self._copies.pop().close()


def _snapshot(value: Any) -> Any:
    """A chain of producers as it is now. All else is shared, so it takes no memory."""
    if not isinstance(value, Producer):
        return value
    snapshot = object.__new__(type(value)) if type(value).__new__ is object.__new__ else value
    if snapshot is not value:
        own = vars(snapshot)
        own.update(vars(value))
        if "source" in own:
            own["source"] = _snapshot(own["source"])
        if type(own.get("sources")) is dict:
            own["sources"] = {name: _snapshot(one) for name, one in own["sources"].items()}
    return snapshot
