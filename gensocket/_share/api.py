"""`share`: attaching together with the jobs that should start on the same sample."""

from __future__ import annotations

import dataclasses
import functools
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from gensocket._base import checks
from gensocket._base.errors import ProducerLost, StreamEnded, StreamNotFound
from gensocket._base.limits import MAX_TRAINERS
from gensocket._client.shard import agree, is_distributed
from gensocket._memory.devices import gpu_index
from gensocket._schedule.members import Cohort
from gensocket._share import hydra_job
from gensocket._share.launch import Recipe
from gensocket.consumer import Consumer

_MAX_STARTS = 3


class _Shared(Consumer):
    def __init__(self, name: str, cohort: Cohort | None, **options: Any) -> None:
        self._cohort = cohort and dataclasses.replace(cohort, ticket=secrets.token_hex(8))
        super().__init__(name, **options)


def attach(
    stream: Recipe | str,
    *,
    min_consumers: int | None,
    start_timeout: float,
    connect_timeout: float,
    **options: Any,
) -> Consumer:
    """A consumer of a running stream, or of a recipe's, once the producer is set up."""
    start_timeout = checks.seconds("start_timeout", start_timeout)
    connect_timeout = checks.seconds("connect_timeout", connect_timeout)
    job = hydra_job.current()
    options["label"] = options.get("label") or (job.label if job else None)

    def connect(cohort: Cohort | None, **changes: Any) -> Consumer:
        new = functools.partial(_Shared, cohort=cohort, **options | changes)
        return _connect(stream, connect_timeout, new)

    if job and job.roll_call and min_consumers != 1:
        job.roll_call.wait_for_earlier()
    if job and job.roll_call and min_consumers is None:
        # Attached before the roll call, so that a job which answers it is sure to come.
        with connect(None, shard=False, job=None) as early:
            consumer = connect(job.roll_call.cohort(early._session.name, start_timeout))
    else:
        size = 1 if min_consumers is None else min_consumers
        size = checks.whole("min_consumers", size, most=MAX_TRAINERS)
        if job and job.side_by_side:  # Jobs that run later cannot come.
            size = min(size, job.side_by_side)
        name = f"{job.roll_call.name if job and job.roll_call else 'any'}/{size}"
        consumer = connect(Cohort(name, size, start_timeout) if size > 1 else None)
    if job:
        job.close_at_end(consumer)
    try:
        consumer._session.describe()
    except BaseException as error:
        consumer.close()
        if isinstance(error, ProducerLost) and isinstance(stream, Recipe):
            raise stream.died() from None
        raise
    return consumer


def _connect(stream: Recipe | str, timeout: float, new: Callable[..., Consumer]) -> Consumer:
    if not isinstance(stream, Recipe):
        return new(stream, connect_timeout=timeout)
    deadline, starts = time.monotonic() + timeout, 0
    while True:
        try:
            return new(stream.name, connect_timeout=0)
        except (StreamNotFound, StreamEnded, ProducerLost):  # Not there yet, or just leaving.
            if starts == _MAX_STARTS:
                raise stream.died() from None
            if time.monotonic() > deadline:
                raise stream.late() from None
        starts += stream.start(deadline)


def _for_all_ranks(recipe: Callable[[Any], Recipe], device: Any, shard: Any) -> Recipe:
    """One recipe for a job whose ranks each name their own device."""
    made_on = "cpu" if device is not None and gpu_index(device) is None else "any"
    if shard == "auto" and is_distributed():
        made_on = agree(f"device/{recipe('cpu').name}", made_on)
    return recipe("cpu" if made_on == "cpu" else None)


def share(
    config: Mapping[Any, Any],
    *,
    seed: int = 0,
    late_join: bool = True,
    min_consumers: int | None = None,
    start_timeout: float = 60,
    batch_size: int | None = None,
    drop_last: bool = False,
    steps_per_epoch: int | None = None,
    device: str | torch.device | None = None,
    copy: bool = True,
    connect_timeout: float = 60,
    join: Literal["auto", "epoch", "now"] = "auto",
    on_lag: Literal["wait", "skip", "own_pace"] = "wait",
    grace: float = 60,
    shard: tuple[int, int] | Literal["auto", False] | None = None,
    job: str | None = None,
    keep_tail: bool = False,
    label: str | None = None,
) -> Consumer:
    """A `Consumer` of the producer that `config` describes, which is started unless it runs.

    Jobs with the same resolved config, seed, `late_join`, device, original working directory and
    interpreter get one producer between them. It runs in a process of its own, goes back to its
    first sample whenever its last trainer leaves, and exits after 10 s without one. In a Hydra
    job, the consumer is closed when the job ends.

    Args:
        config: A producer's config with its `_target_`, as a `DictConfig` or a dict.
        seed: Fixes the data.
        late_join: Let trainers join a shuffled source mid-epoch. If `False`, the order depends
            on the seed and the epoch alone, whoever else comes.
        min_consumers: Start on the same sample as this many trainers, this one included. `None`
            is the jobs that Hydra's joblib launcher runs beside this one, and otherwise 1.
        start_timeout: Seconds to wait for them.
        device: Where batches are made, and where they arrive. With `shard`, a GPU is only where
            this rank's arrive, and the producer runs as it does for `None`.
        connect_timeout: Seconds for the producer's process to start. Its `setup` has no limit.

    The other options are those of `Consumer`.

    Raises:
        ProducerError: The producer could not be built or set up.
    """
    recipe = functools.partial(Recipe, config, seed, late_join=late_join)
    return attach(
        _for_all_ranks(recipe, device, shard) if shard else recipe(device),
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
        keep_tail=keep_tail,
        label=label,
    )
