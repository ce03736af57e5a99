"""What a server asks of the producers in a chain of stages."""

from collections.abc import Iterable, Iterator
from typing import Any

from gensocket.producer import Producer


class Composable(Producer):
    """A `Producer` with optional hooks, which the server calls at any depth of a chain.

    They are not on `Producer`, whose subclasses are free to use these names for other things.
    """

    not_replicable: str | None = None
    """Why copies cannot share its work under `cluster=ray`, as a sentence for the error."""

    def wrapped(self) -> Iterable[Producer]:
        """The producers that this one runs. By default, its `source` or its `sources`."""
        source, sources = vars(self).get("source"), vars(self).get("sources")
        found = (source, *(sources.values() if isinstance(sources, dict) else ()))
        return [one for one in found if isinstance(one, Producer)]

    def set_config(self, config: dict[str, Any] | None) -> None:
        """Called before `setup` with the command's resolved config, or `None` without Hydra."""

    def epoch_order(self, epoch: int) -> Any:
        """Indexed and shuffled: an array of every index once, or `None` for the server's order."""


def chain(producer: Producer) -> Iterator[Producer]:
    """A producer, and those that it wraps at any depth."""
    yield producer
    kind: Any = type(producer) if isinstance(producer, Composable) else Composable
    for source in kind.wrapped(producer):
        yield from chain(source)


def own_order(producer: Producer, epoch: int) -> Any:
    return type(producer).epoch_order(producer, epoch) if isinstance(producer, Composable) else None


def configure(producer: Producer, config: dict[str, Any] | None) -> None:
    for part in chain(producer):
        if isinstance(part, Composable):
            type(part).set_config(part, config)
