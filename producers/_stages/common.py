"""What the built-in stages share."""

import contextvars
from collections import UserDict
from collections.abc import Generator, Mapping
from typing import Any

from gensocket import kit
from gensocket.kit import Samples, UsageError
from gensocket.producer import Producer

probing = contextvars.ContextVar("probing", default=False)
"""True while a sample is made only to be looked at, so a recorder at any depth lets it pass."""


def is_endless(source: Producer) -> bool:
    return source.size is None if source.indexed else source.endless


def epoch_samples(source: Producer, seed: int, epoch: int) -> Generator[Samples, None, None]:
    """Each batch of an epoch, in the source's own memory."""
    splitter, stated = kit.splitter_for(source), kit.stated_batch_size(source)
    with kit.opened(kit.epoch_batches(source, seed, epoch)) as batches:
        for batch in batches:
            kit.check_nesting(batch)
            yield splitter.split(batch, stated)


def field_of(batch: Any, field: str | int, option: str = "field") -> Any:
    """One item of a dict, list or tuple. A batch that is a single tensor is its own item 0."""
    if isinstance(batch, Mapping):
        known: list[Any] = list(batch)
    else:
        batch = batch if isinstance(batch, (list, tuple)) else (batch,)
        known = list(range(len(batch)))
    if field not in known:
        raise UsageError(f"The source's batches have no {field!r}. Set {option} to one of {known}.")
    return batch[field]


def with_field(batch: Any, key: str, value: Any) -> Any:
    """`batch` with one more item: under `key` in a dict, and otherwise at the end."""
    if isinstance(batch, Mapping):
        return like(batch, {**batch, key: value})
    if isinstance(batch, list):
        return [*batch, value]
    return (*batch, value) if isinstance(batch, tuple) else (batch, value)


def replaced(batch: Any, field: str | int, value: Any) -> Any:
    """`batch` with `value` in place of what `field_of` gives."""
    if isinstance(batch, Mapping):
        return like(batch, {**batch, field: value})
    if not isinstance(batch, list | tuple):
        return value
    items = [value if place == field else item for place, item in enumerate(batch)]
    return getattr(batch, "_make", type(batch))(items)


def like(batch: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """`items` in the type of `batch` if that takes any keys, as a tokenizer's output does."""
    return type(batch)(items) if isinstance(batch, UserDict) and hasattr(batch, "to") else items
