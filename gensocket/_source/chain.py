"""What a server tells the producers in a chain of stages.

Hooks are called through the class, since `self.wrapped` is a usual name for an attribute.
"""

from collections.abc import Iterator
from typing import Any

from gensocket._base import checks
from gensocket.producer import Producer


def chain(producer: Producer) -> Iterator[Producer]:
    """A producer, and those that it wraps at any depth."""
    yield producer
    for source in type(producer).wrapped(producer):
        yield from chain(source)


def configure(producer: Producer, config: dict[str, Any] | None) -> None:
    for part in chain(producer):
        type(part).set_config(part, config)


def declare_rows(producer: Producer, rows_are_samples: bool | None) -> None:
    """Apply the option of `serve`. Only a yes reaches the sources, which a stage may cut."""
    if rows_are_samples is not None:
        for part in chain(producer) if rows_are_samples else [producer]:
            part.rows_are_samples = checks.flag("rows_are_samples", rows_are_samples)


def may_cut(producer: Producer) -> bool:
    return all(part.rows_are_samples for part in chain(producer))
