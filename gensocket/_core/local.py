"""Running a producer in this process, as a server would, for producers that wrap another."""

from collections.abc import Iterator
from typing import Any

from gensocket._core.order import Order
from gensocket.producer import Producer


def epoch_batches(producer: Producer, seed: int, epoch: int) -> Iterator[Any]:
    """One epoch of a producer that has been set up, in the order that a server gives it."""
    if producer.indexed:
        yield from producer.make_many(Order(producer, seed).requests(epoch), epoch)
    else:
        yield from producer.batches(epoch)
