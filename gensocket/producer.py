"""The base class of everything that makes batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

__all__ = ["Producer"]


class Producer:
    """Makes batches. Override `make` (an indexed producer) or `batches` (a sequential one).

    An indexed producer is told which samples to make, so the server can shuffle it, let
    trainers join mid-epoch, resume it and spread it over replicas. A sequential producer yields
    batches in its own order.

    Keep `__init__` cheap and picklable, and load models and list files in `setup`. The server
    reads the attributes below after `setup`, and calls every method from one thread. It is done
    with a batch before it asks for the next, so a producer may reuse a batch's memory.
    """

    batch_size: int = 32
    """Samples in a full batch."""

    size: int | None = None
    """Samples in an epoch. `None` means endless if indexed, and unknown if sequential."""

    shuffle: bool = False
    """Indexed, with a size: visit the samples in a new order in each epoch."""

    drop_last: bool = False
    """Indexed, with a size: leave out an epoch's last batch if it is short."""

    endless: bool = False
    """Sequential: `batches` never ends, so a late trainer need not wait for the next epoch."""

    depends_on_timing: bool = False
    """Sequential: its batches depend on when they are made, so no seed can fix them."""

    rows_are_samples: bool = True
    """Each field has one row per sample, so batches may be cut and joined."""

    not_replicable: str | None = None
    """Why copies cannot share its work under `cluster=ray`, as a sentence for the error."""

    def setup(self, device: torch.device, seed: int) -> None:
        """Get ready to make batches on `device`. Derive all randomness from `seed`."""

    def make(self, indices: list[int], epoch: int) -> Any:
        """Return the batch of these samples. An endless producer is always in epoch 0."""
        if type(self).make_many is Producer.make_many:
            raise NotImplementedError
        [batch] = self.make_many([indices], epoch)
        return batch

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        """Yield one batch per request, in order. Override it to read ahead.

        `requests` may be endless, and the server may close the iterator early.
        """
        for indices in requests:
            yield self.make(indices, epoch)

    def batches(self, epoch: int) -> Iterable[Any]:
        """Yield one epoch's batches."""
        if isinstance(self, Iterable):
            return self
        raise NotImplementedError(
            f"{type(self).__name__} makes no batches. "
            "Give it make(self, indices, epoch) or batches(self, epoch)."
        )

    def info(self) -> dict[str, Any]:
        """Plain data for `Consumer.info`, such as `classes`. Asked again as the stream runs."""
        return {}

    def close(self) -> None:
        """Free what `setup` took. Also called when `setup` raised."""

    def wrapped(self) -> Iterable[Producer]:
        """The producers that this one runs. By default, its `source` or its `sources`."""
        source, sources = vars(self).get("source"), vars(self).get("sources")
        found = (source, *(sources.values() if isinstance(sources, dict) else ()))
        return [one for one in found if isinstance(one, Producer)]

    def set_config(self, config: dict[str, Any] | None) -> None:
        """Called before `setup` with the command's resolved config, or `None` without Hydra."""

    def epoch_order(self, epoch: int) -> Any:
        """Indexed and shuffled: an array of every index once, or `None` for the server's order."""

    @property
    def indexed(self) -> bool:
        """Whether batches come from `make`. A producer that wraps another may override it."""
        cls = type(self)
        return cls.make is not Producer.make or cls.make_many is not Producer.make_many
