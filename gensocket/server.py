"""Serving a stream."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from gensocket._server.engine import Engine
from gensocket._server.stream import Options
from gensocket.producer import Producer

__all__ = ["Server", "serve"]


def serve(
    source: Producer | Iterable[Any],
    name: str = "default",
    *,
    epochs: int | None = None,
    min_consumers: int = 1,
    start_timeout: float = 60,
    device: str | torch.device | None = None,
    seed: int | None = None,
    slots: int = Options.slots,
    late_join: bool = True,
    max_stall: float | None = None,
    rows_are_samples: bool | None = None,
) -> None:
    """Broadcast `source` under `name`, until its epochs are served or the process is stopped.

    Args:
        source: A `Producer`, a DataLoader, or any iterable of batches.
        name: What trainers pass to `Consumer`.
        epochs: Whole passes that each trainer gets. `None` serves for ever.
        min_consumers: Hold the first batch until this many trainers have asked for it.
        start_timeout: Seconds after the first did, when the stream starts without the rest.
        device: Where batches are shared. `None` leaves each tensor where it was made.
        seed: With one, a trainer's batches follow from it and the trainer's position alone. With
            none the data is that of seed 0, and a late trainer joins the others where they are.
        slots: Batches kept for trainers in step, and so how far the fastest can lead the slowest.
        late_join: If `False`, every epoch has its own order even for trainers in any order, and
            those that come late wait for the next.
        max_stall: Drop a trainer that makes others wait this many seconds inside a pass.
        rows_are_samples: Whether batches may be cut and joined along their first axis. `None`
            leaves it to the source: they may, unless a `collate_fn` of yours makes them.

    Raises:
        ProducerError: The source raised. Attached trainers have been told.
    """
    options = dict(locals())
    Engine(options.pop("source"), Options(**options), background=False).run()


class Server:
    """`serve` in background threads, from construction until `close` or the end of `with`.

    It returns once the producer is set up, because libraries that load models switch off weight
    initialisation for the whole process while they do.
    """

    def __init__(
        self,
        source: Producer | Iterable[Any],
        name: str = "default",
        *,
        epochs: int | None = None,
        min_consumers: int = 1,
        start_timeout: float = 60,
        device: str | torch.device | None = None,
        seed: int | None = None,
        slots: int = Options.slots,
        late_join: bool = True,
        max_stall: float | None = None,
        rows_are_samples: bool | None = None,
    ) -> None:
        options = {key: value for key, value in locals().items() if key not in ("self", "source")}
        self.name = name
        self._engine = Engine(source, Options(**options), background=True)
        self._engine.wait_for_setup()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the stream ended within `timeout` seconds. Raises if its source has failed."""
        return self._engine.wait(timeout)

    def close(self) -> None:
        """Stop serving, and free the name and the pool. Trainers get `StreamEnded`."""
        self._engine.close()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
