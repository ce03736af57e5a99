"""`share`: attaching together with the jobs that should start on the same sample."""

from __future__ import annotations

import functools
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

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
_DEFAULTS = {"min_consumers": None, "start_timeout": 60, "on_lag": None}
_CUTTING = ("batch_size", "drop_last", "steps_per_epoch", "shard", "job", "keep_tail")


class _Shared(Consumer):
    """Its stream is started if need be, and with `reconnect` started again."""

    def __init__(
        self, stream: _Stream, cohort: Cohort | None, timeout: float, **options: Any
    ) -> None:
        self._stream, self._cohort = stream, cohort
        if isinstance(stream, str):
            super().__init__(stream, connect_timeout=timeout, **options)
            return
        if options.get("reconnect"):
            self._revive = functools.partial(_restart, stream, timeout)
        deadline, starts = time.monotonic() + timeout, 0
        while True:
            try:
                super().__init__(stream.name, connect_timeout=0, **options)
                return
            except (StreamNotFound, StreamEnded, ProducerLost):  # Not there yet, or just leaving.
                if starts == _MAX_STARTS:
                    raise stream.died() from None
                if time.monotonic() > deadline:
                    raise stream.late() from None
            starts += stream.start(deadline)

    def close(self) -> None:
        """Leave the stream. If this run was serving it, another takes over."""
        super().close()
        if isinstance(self._stream, InProcess):
            self._stream.close()


def _restart(stream: StreamConfig | InProcess, timeout: float) -> None:
    stream.start(time.monotonic() + timeout)


def attach(
    stream: _Stream,
    *,
    min_consumers: int | None = None,
    start_timeout: float = 60,
    connect_timeout: float = 60,
    **options: Any,
) -> Consumer:
    """A consumer of a running stream, or of a config's, once the producer is set up."""
    start_timeout = checks.seconds("start_timeout", start_timeout)
    connect_timeout = checks.seconds("connect_timeout", connect_timeout)
    job = hydra_job.current()
    options["label"] = options.get("label") or (job.label if job else None)
    size = 1 if min_consumers is None else min_consumers
    size = checks.whole("min_consumers", size, most=MAX_TRAINERS)
    wave, ticket = job.wave if job else None, secrets.token_hex(8)
    if wave and min_consumers is None:
        # A sweep may vary the config, so of its jobs only those that have attached are waited for.
        size, ticket = 0 if isinstance(stream, StreamConfig) else wave.size, wave.ticket
    elif wave:  # Jobs that run later cannot come.
        size = min(size, wave.size)
    cohort = Cohort(f"{wave.name if wave else 'any'}/{size}", size, start_timeout, ticket)
    consumer = _Shared(stream, None if size == 1 else cohort, connect_timeout, **options)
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


def share(
    config: Iterable[Any] | Producer | Mapping[Any, Any],
    name: str | None = None,
    *,
    seed: int | None = None,
    late_join: bool | None = None,
    **options: Any,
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

    Keyword Args:
        min_consumers: Start on the same sample as this many trainers, this one included. `None`
            is 1, or for a config the jobs that Hydra's joblib launcher runs beside this one.
        start_timeout: Seconds to wait for them, by default 60.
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
    usual = (Consumer.__init__.__kwdefaults__ or {}) | _DEFAULTS
    for option in options.keys() - usual.keys():
        raise TypeError(f"share() got an unexpected keyword argument {option!r}")
    options = {key: one for key, one in options.items() if one != usual[key]}
    seed = None if seed is None else checks.whole("seed", seed, least=None)
    may_join = late_join is None or checks.flag("late_join", late_join)
    if isinstance(config, Mapping):
        if name is not None:
            raise UsageError("A config's stream is named after what it describes. Leave name out.")
        stream = functools.partial(StreamConfig, config, seed or 0, late_join=may_join)
        return attach(stream(_made_on(stream, options)), **options)
    if not isinstance(name, str | None):
        raise UsageError(f"name is a label, so it must be a string, not {name!r}.")
    in_process = {"min_consumers": 1, "reconnect": options.get("connect_timeout", 60)} | options
    at_own_pace: dict[str, Any] = {"on_lag": "own_pace"} | in_process
    if isinstance(config, Producer):
        served: Any = {"seed": seed, "late_join": may_join}
        found = Fingerprint((config, served))
        own = InProcess(config, found, name, device=options.get("device"), **served)
        if seed is not None and at_own_pace["on_lag"] == "own_pace" and "join" not in options:
            at_own_pace.setdefault("order", "fixed")
        try:
            return attach(own, **at_own_pace)
        except UsageError:  # A source that cannot make a batch twice is read in step.
            return attach(own, **in_process)
    check_iterable(config)
    _check_apply(options, late_join)
    if late_join and can_join_late(config):
        at_own_pace |= {"order": options.get("order", "any"), "shard": False}
        return AnyOrder(config, name, seed or 0, functools.partial(attach, **at_own_pace))
    if late_join:
        log.warning(
            "gensocket: late_join=True needs a DataLoader with shuffle=True whose dataset can be "
            "compared, so this loader keeps its own order, and Consumer's options do not apply."
        )
    return share_loader(config, name or options.get("label"), seed)


def _made_on(stream: Callable[[Any], StreamConfig], options: dict[str, Any]) -> Any:
    """One device for the producer of a job whose ranks each name their own."""
    if not options.get("shard"):
        return options.get("device")
    made_on = "cpu" if "device" in options and gpu_index(options["device"]) is None else "any"
    if options["shard"] == "auto" and is_distributed():
        made_on = agree(f"device/{stream('cpu').name}", made_on)
    return "cpu" if made_on == "cpu" else None


def _check_apply(options: dict[str, Any], late_join: bool | None) -> None:
    for option in options:
        if option in _CUTTING:
            raise UsageError(
                f"share takes a loader as it is, so {option} does not apply. Set batch_size and "
                "drop_last on the loader, and give ranks their samples as you would without share."
            )
        if not late_join and option not in ("label", "start_timeout", "connect_timeout"):
            raise UsageError(
                f"A shared loader gives the batches that it would give alone, so {option} does not "
                "apply. Leave it out, or pass late_join=True to read a stream in any order."
            )
