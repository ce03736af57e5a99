"""`gensocket.share`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import torch

from gensocket._share.attach import attach
from gensocket._share.launch import Recipe
from gensocket.consumer import Consumer


def share(
    config: Mapping[Any, Any],
    *,
    seed: int = 0,
    min_consumers: int | None = None,
    start_timeout: float = 60,
    batch_size: int | None = None,
    drop_last: bool = False,
    steps_per_epoch: int | None = None,
    device: str | torch.device | None = None,
    copy: bool = True,
    connect_timeout: float = 60,
    join: Literal["auto", "epoch", "now"] = "auto",
    on_lag: Literal["wait", "skip"] = "wait",
    grace: float = 60,
    shard: tuple[int, int] | Literal["auto", False] | None = None,
    job: str | None = None,
) -> Consumer:
    """A `Consumer` of the producer that `config` describes, which is started unless it runs.

    Jobs with the same resolved config, seed, device, original working directory and interpreter
    get one producer between them. It runs in a process of its own, goes back to its first sample
    whenever its last trainer leaves, and exits after 10 s without one. In a Hydra job, the
    consumer is closed when the job ends.

    Args:
        config: A producer's config with its `_target_`, as a `DictConfig` or a dict.
        seed: Fixes the data.
        min_consumers: Start on the same sample as this many trainers, this one included. `None`
            is the jobs that Hydra's joblib launcher runs beside this one, and otherwise 1.
        start_timeout: Seconds to wait for them.
        device: Where batches are made, and where they arrive.
        connect_timeout: Seconds for the producer's process to start. Its `setup` has no limit.

    The other options are those of `Consumer`.

    Raises:
        ProducerError: The producer could not be built or set up.
    """
    return attach(
        Recipe(config, seed, device),
        min_consumers=min_consumers,
        start_timeout=start_timeout,
        batch_size=batch_size,
        drop_last=drop_last,
        steps_per_epoch=steps_per_epoch,
        device=device,
        copy=copy,
        connect_timeout=connect_timeout,
        join=join,
        on_lag=on_lag,
        grace=grace,
        shard=shard,
        job=job,
    )
