"""Running a producer in this process, as a server would, for producers that wrap another."""

from collections.abc import Iterator
from typing import Any

from gensocket._source.order import Order
from gensocket.producer import Producer


def sets_batch_size(producer: Producer) -> bool:
    """Whether `batch_size` is the producer's own word, rather than the base class's default."""
    owners = (producer, *(cls for cls in type(producer).__mro__ if cls is not Producer))
    return any("batch_size" in vars(owner) for owner in owners)


def epoch_batches(producer: Producer, seed: int, epoch: int) -> Iterator[Any]:
    """One epoch of a producer that has been set up, in the order that a server gives it."""
    if producer.indexed:
        yield from producer.make_many(Order(producer, seed).requests(epoch), epoch)
    else:
        yield from producer.batches(epoch)
