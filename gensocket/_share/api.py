"""`share`: attaching together with the jobs that should start on the same sample."""

from __future__ import annotations

import dataclasses
import functools
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch

from gensocket._base import checks
from gensocket._base.errors import ProducerLost, StreamEnded, StreamNotFound, UsageError
from gensocket._base.limits import MAX_TRAINERS
from gensocket._client.shard import agree, is_distributed
from gensocket._memory.devices import gpu_index
from gensocket._schedule.members import Cohort
from gensocket._share import hydra_job, objects
from gensocket._share.launch import Recipe
from gensocket._share.runs import Request
from gensocket._wire.address import check_name
from gensocket.consumer import Consumer
from gensocket.producer import Producer

_MAX_STARTS = 3


class _Shared(Consumer):
    def __init__(
        self, name: str, cohort: Cohort | None, revive: Callable[[], None] | None, **options: Any
    ) -> None:
        self._revive = revive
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

    def restart() -> None:
        if isinstance(stream, Recipe):
            stream.start(time.monotonic() + connect_timeout)

    def connect(cohort: Cohort | None, **changes: Any) -> Consumer:
        revive = restart if isinstance(stream, Recipe) and options.get("reconnect") else None
        new = functools.partial(_Shared, cohort=cohort, revive=revive, **options | changes)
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
    config: Iterable[Any] | Producer | Mapping[Any, Any],
    name: str | None = None,
    *,
    seed: int | None = None,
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
    on_lag: Literal["wait", "skip", "own_pace"] | None = None,
    grace: float = 60,
    shard: tuple[int, int] | Literal["auto", False] | None = None,
    job: str | None = None,
    keep_tail: bool = False,
    label: str | None = None,
    fields: Sequence[str | int] | None = None,
    reconnect: float | None = None,
) -> Any:
    """Share a loader, or the producer that a config describes, with no server to run.

    Given a DataLoader or another iterable, it returns one that stands in for it. Given a
    `Producer` or a config, it returns a `Consumer`.

    Runs that share an object under one `name` load it once between them. One of them serves it,
    and another takes over when that one ends. A config's producer runs in a process of its own,
    for all jobs with the same resolved config, seed, `late_join`, device, original working
    directory and interpreter. It goes back to its first sample whenever its last trainer leaves,
    and exits after 10 s without one. In a Hydra job, the consumer is closed when the job ends.

    Args:
        config: A DataLoader, an iterable of batches, a `Producer`, or a producer's config with its
            `_target_`, as a `DictConfig` or a dict.
        name: What the runs that share an object have in common. A config takes none.
        seed: Fixes the data, and shares only with runs that pass the same. `None` is the first
            run's own seed for a loader or an iterable, and otherwise 0.
        late_join: Let trainers join a shuffled source mid-epoch. If `False`, the order depends
            on the seed and the epoch alone, whoever else comes.
        min_consumers: Start on the same sample as this many trainers, this one included. `None`
            is 1, or for a config the jobs that Hydra's joblib launcher runs beside this one.
        start_timeout: Seconds to wait for them.
        device: Where batches are made, and where they arrive. With `shard`, a GPU is only where
            this rank's arrive, and a config's producer runs as it does for `None`.
        connect_timeout: Seconds for the producer's process to start. Its `setup` has no limit.
        on_lag: `None` is `"own_pace"` for an object, and `"wait"` for a config.
        reconnect: Seconds to get a lost server back in. `None` is `connect_timeout` for an object.
            A config's producer is started again only if this is set.

    The other options are those of `Consumer`. A DataLoader has its own batch size and sampler, so
    it takes none of `batch_size`, `drop_last`, `steps_per_epoch`, `shard`, `job` and `keep_tail`.

    Raises:
        GensocketError: Other runs share other data under `name`.
        ProducerError: The producer could not be built or set up.
    """
    options = {
        "batch_size": batch_size,
        "drop_last": drop_last,
        "steps_per_epoch": steps_per_epoch,
        "device": device,
        "copy": copy,
        "join": join,
        "grace": grace,
        "shard": shard,
        "job": job,
        "keep_tail": keep_tail,
        "label": label,
        "fields": fields,
        "reconnect": reconnect,
    }
    if isinstance(config, Mapping):
        if name is not None:
            raise UsageError("A config's stream is named after what it describes. Leave name out.")
        recipe = functools.partial(Recipe, config, 0 if seed is None else seed, late_join=late_join)
        return attach(
            _for_all_ranks(recipe, device, shard) if shard else recipe(device),
            min_consumers=min_consumers,
            start_timeout=start_timeout,
            connect_timeout=connect_timeout,
            on_lag="wait" if on_lag is None else on_lag,
            **options,
        )
    if name is None:
        raise UsageError(
            f"Give the {type(config).__name__} a name by which other runs find it, as in "
            "share(loader, name='train'). Or serve it yourself with gensocket.Server."
        )
    size = 1 if min_consumers is None else min_consumers
    request = Request(
        check_name(name),
        None if seed is None else checks.whole("seed", seed, least=None),
        objects.own_seed(config),
        checks.flag("late_join", late_join),
        checks.whole("min_consumers", size, most=MAX_TRAINERS),
        checks.seconds("start_timeout", start_timeout),
        checks.seconds("connect_timeout", connect_timeout),
        options | {"reconnect": connect_timeout if reconnect is None else reconnect},
    )
    if on_lag is not None:
        checks.one_of("on_lag", on_lag, "wait", "skip", "own_pace")
    return objects.share_object(config, request, on_lag)
