"""`share`: attaching together with the jobs that should start on the same sample."""

from __future__ import annotations

import functools
import logging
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
from gensocket._schedule.jobs import Cohort
from gensocket._share import hydra_job
from gensocket._share.fingerprint import Fingerprint
from gensocket._share.in_process import AnyOrder, InProcess, can_join_late
from gensocket._share.launch import StreamConfig
from gensocket._share.loaders import share_loader
from gensocket._source.adapters import check_iterable
from gensocket.consumer import Consumer
from gensocket.producer import Producer

log = logging.getLogger("gensocket")
_MAX_STARTS = 3
_Stream = StreamConfig | InProcess | str


class _Shared(Consumer):
    def __init__(
        self, name: str, stream: _Stream, cohort: Cohort | None, revive: Any, **options: Any
    ) -> None:
        self._stream, self._revive, self._cohort = stream, revive, cohort
        super().__init__(name, **options)

    def close(self) -> None:
        """Leave the stream. If this run was serving it, another takes over."""
        super().close()
        if isinstance(self._stream, InProcess):
            self._stream.close()


def attach(
    stream: _Stream,
    *,
    min_consumers: int | None,
    start_timeout: float,
    connect_timeout: float,
    **options: Any,
) -> Consumer:
    """A consumer of a running stream, or of a config's, once the producer is set up."""
    start_timeout = checks.seconds("start_timeout", start_timeout)
    connect_timeout = checks.seconds("connect_timeout", connect_timeout)
    job = hydra_job.current()
    options["label"] = options.get("label") or (job.label if job else None)

    def restart() -> None:
        if not isinstance(stream, str):
            stream.start(time.monotonic() + connect_timeout)

    size = 1 if min_consumers is None else min_consumers
    size = checks.whole("min_consumers", size, most=MAX_TRAINERS)
    wave = job.wave if job else None
    if wave and min_consumers is None:
        # A sweep may vary the config, so of its jobs only those that have attached are waited for.
        size = 0 if isinstance(stream, StreamConfig) else wave.size
    elif wave:  # Jobs that run later cannot come.
        size = min(size, wave.size)
    ticket = wave.ticket if wave and min_consumers is None else secrets.token_hex(8)
    cohort = Cohort(f"{wave.name if wave else 'any'}/{size}", size, start_timeout, ticket)
    revive = restart if not isinstance(stream, str) and options.get("reconnect") else None
    options |= {"stream": stream, "cohort": None if size == 1 else cohort, "revive": revive}
    new = functools.partial(_Shared, **options)
    consumer = _connect(stream, connect_timeout, new)
    if job:
        job.close_at_end(consumer)
    try:
        consumer._session.describe()
    except BaseException as error:
        consumer.close()
        if isinstance(error, ProducerLost) and isinstance(stream, StreamConfig):
            raise stream.died() from None
        raise
    return consumer


def _connect(stream: _Stream, timeout: float, new: Callable[..., Consumer]) -> Consumer:
    if isinstance(stream, str):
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


def _for_all_ranks(recipe: Callable[[Any], StreamConfig], device: Any, shard: Any) -> StreamConfig:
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
    late_join: bool | None = None,
    min_consumers: int | None = None,
    start_timeout: float = 60,
    batch_size: int | None = None,
    drop_last: bool = False,
    steps_per_epoch: int | None = None,
    device: str | torch.device | None = None,
    copy: bool = True,
    connect_timeout: float = 60,
    order: Literal["fixed", "any"] | None = None,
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

    A DataLoader, or another iterable, comes back as one that gives the very same batches. Runs that
    would read the same samples read them once. A `Producer` or a config gives a `Consumer`.

    One of the runs that share a `Producer` serves it, and another takes over when that one ends.
    A config's producer runs in a process of its own, for all jobs with the same resolved config,
    code, seed, `late_join`, device, original working directory and interpreter. It exits after
    10 s without a trainer. In a Hydra job, the consumer is closed when the job ends.

    Args:
        config: A DataLoader, an iterable of batches, a `Producer`, or a producer's config with its
            `_target_`, as a `DictConfig` or a dict.
        name: A label for `status` and the log. A config takes none.
        seed: Makes the order and the random numbers follow from it, the epoch and the sample
            alone. `None` leaves a loader's as they are, reads a `Producer` in any order, and is 0
            for a config.
        late_join: Take a shuffled source in any order, so that runs share however far apart they
            are. `None` is `False` for a loader, and `True` for a producer.
        min_consumers: Start on the same sample as this many trainers, this one included. `None`
            is 1, or for a config the jobs that Hydra's joblib launcher runs beside this one.
        start_timeout: Seconds to wait for them.
        device: Where batches are made, and where they arrive. With `shard`, a GPU is only where
            this rank's arrive, and a config's producer runs as it does for `None`.
        connect_timeout: Seconds for the producer's process to start. Its `setup` has no limit.
        on_lag: `None` is `"own_pace"` for an object, and `"wait"` for a config.
        reconnect: Seconds to get a lost server back in. `None` is `connect_timeout` for an object.
            A config's producer is started again only if this is set.

    The other options are those of `Consumer`. A loader takes them, `min_consumers` and `on_lag`
    only with `late_join=True`, and never those that cut or shard batches.

    Raises:
        ProducerError: The producer could not be built or set up.
    """
    options: dict[str, Any] = {
        "batch_size": batch_size,
        "drop_last": drop_last,
        "steps_per_epoch": steps_per_epoch,
        "device": device,
        "copy": copy,
        "order": order,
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
        late_join = True if late_join is None else late_join
        recipe = functools.partial(
            StreamConfig, config, 0 if seed is None else seed, late_join=late_join
        )
        return attach(
            _for_all_ranks(recipe, device, shard) if shard else recipe(device),
            min_consumers=min_consumers,
            start_timeout=start_timeout,
            connect_timeout=connect_timeout,
            on_lag="wait" if on_lag is None else on_lag,
            **options,
        )
    if not isinstance(name, str | None):
        raise UsageError(f"name is a label, so it must be a string, not {name!r}.")
    seed = None if seed is None else checks.whole("seed", seed, least=None)
    late_join = None if late_join is None else checks.flag("late_join", late_join)
    options |= {"on_lag": on_lag, "min_consumers": min_consumers}
    in_process: dict[str, Any] = {
        "min_consumers": 1 if min_consumers is None else min_consumers,
        "on_lag": on_lag or "own_pace",
        "reconnect": connect_timeout if reconnect is None else reconnect,
        "start_timeout": start_timeout,
        "connect_timeout": connect_timeout,
    }
    if isinstance(config, Producer):
        served = {"seed": seed, "late_join": late_join is not False}
        stream = InProcess(config, Fingerprint((config, served)), name, device=device, **served)
        is_fixed = seed is not None and on_lag in (None, "own_pace") and join == "auto"
        usual: Any = in_process | {"order": order or ("fixed" if is_fixed else None)}
        try:
            return attach(stream, **options | usual)
        except UsageError:  # A source that cannot make a batch twice is read in step.
            usual |= {"on_lag": on_lag or "wait", "order": order}
            return attach(stream, **options | usual)
    check_iterable(config)
    for option, value in options.items():
        if value != share.__kwdefaults__[option] and option != "label":  # type: ignore[index]
            _check_applies(option, late_join)
    if late_join and can_join_late(config):
        options |= in_process | {"shard": False, "order": order or "any"}
        return AnyOrder(config, name, seed or 0, functools.partial(attach, **options))
    if late_join:
        log.warning(
            "gensocket: late_join=True needs a DataLoader with shuffle=True whose dataset can be "
            "compared, so this loader keeps its own order, and Consumer's options do not apply."
        )
    return share_loader(config, name or label, seed)


def _check_applies(option: str, late_join: bool | None) -> None:
    if option in ("batch_size", "drop_last", "steps_per_epoch", "shard", "job", "keep_tail"):
        raise UsageError(
            f"share takes a loader as it is, so {option} does not apply. Set batch_size and "
            "drop_last on the loader, and give ranks their samples as you would without share."
        )
    if not late_join:
        raise UsageError(
            f"A shared loader gives the batches that it would give alone, so {option} does not "
            "apply. Leave it out, or pass late_join=True to read a stream in any order."
        )
