"""A stream that one of its runs serves from threads, and another once that run has ended."""

import contextlib
import copy
import os
import re
import time
from collections.abc import Callable, Iterator
from multiprocessing.util import Finalize
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from gensocket._base import checks
from gensocket._base.errors import ProducerLost, StreamEnded, StreamNotFound, UsageError
from gensocket._base.limits import MAX_TRAINERS
from gensocket._schedule.jobs import Cohort
from gensocket._share import hydra_job
from gensocket._share.fingerprint import Fingerprint
from gensocket._share.order import is_plain_shuffle
from gensocket._wire.address import NameTaken, is_live
from gensocket.consumer import Consumer
from gensocket.producer import Producer
from gensocket.server import Server


class _Run(Consumer):
    """A consumer that serves its stream whenever no other run does."""

    def __init__(
        self,
        name: str,
        serve: Callable[[], Server],
        options: dict[str, Any],
        *,
        is_seeded: bool = False,
    ) -> None:
        options = {key: value for key, value in options.items() if value is not None}
        size = checks.whole("min_consumers", options.pop("min_consumers", 1), most=MAX_TRAINERS)
        patience = checks.seconds("start_timeout", options.pop("start_timeout"))
        timeout = checks.seconds("connect_timeout", options.pop("connect_timeout"))
        servers = contextlib.ExitStack()
        self._stop = Finalize(self, servers.close, exitpriority=0)

        def ensure() -> None:
            if not is_live(name):
                servers.close()
                with contextlib.suppress(NameTaken):
                    servers.enter_context(serve())

        self._revive = ensure
        if size > 1:
            self._cohort = Cohort(f"any/{size}", size, patience, os.urandom(8).hex())
        job = hydra_job.current()
        options = {"reconnect": timeout, "label": job and job.label} | options
        usual = {"on_lag": "own_pace"}
        if is_seeded and options.get("on_lag") in (None, "own_pace") and options["join"] == "auto":
            usual["order"] = "fixed"
        try:
            try:
                self._attach(name, ensure, timeout, usual | options)
            except UsageError:  # A source that cannot make a batch twice is read in step.
                self._attach(name, ensure, timeout, options)
        except BaseException:
            self._stop()
            raise
        if job:
            job.close_at_end(self)

    def _attach(self, name: str, ensure: Callable[[], None], timeout: float, options: Any) -> None:
        deadline = time.monotonic() + timeout
        while True:
            ensure()
            try:
                return super().__init__(name, connect_timeout=0.1, **options)
            except (StreamNotFound, StreamEnded, ProducerLost):  # Not there yet, or just leaving.
                if time.monotonic() > deadline:
                    raise

    def close(self) -> None:
        """Leave the stream. If this run was serving it, another takes over."""
        super().close()
        self._stop()


def _stream_name(label: str | None, found: Fingerprint) -> str:
    """Runs with other data never meet. Only a name can vouch for what cannot be compared."""
    digest = os.urandom(6) if found.unseen and not label else found.digest[:6]
    stem = re.sub(r"\W+", "_", label or "shared", flags=re.ASCII)
    return f"{stem[:48]}-{digest.hex()}"


def share_producer(
    producer: Producer, label: str | None, served: dict[str, Any], options: dict[str, Any]
) -> Consumer:
    """`served` are options for `Server`, and `options` are those of `share`."""
    name = _stream_name(label, Fingerprint((producer, served["seed"], served["late_join"])))
    return _Run(
        name,
        lambda: Server(producer, name, **served),
        options,
        is_seeded=served["seed"] is not None,
    )


def _data(loader: Any) -> tuple[Any, dict[str, Any]]:
    batches = loader.batch_sampler
    options = {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
    options |= {"collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn}
    return loader.dataset, options


def can_join_late(source: Any) -> bool:
    if type(source) is not DataLoader or type(source.batch_sampler) is not BatchSampler:
        return False
    is_shuffled = is_plain_shuffle(source.batch_sampler.sampler)
    return is_shuffled and not Fingerprint(_data(source)).unseen


class AnyOrder:
    """A shuffled DataLoader that is read from a stream. Each pass looks at the loader again."""

    def __init__(self, loader: Any, label: str | None, seed: int, options: dict[str, Any]) -> None:
        self._loader, self._label, self._seed, self._options = loader, label, seed, options
        self._name = ""
        self._run: _Run | None = None

    def __iter__(self) -> Iterator[Any]:
        found = Fingerprint((data := _data(self._loader), self._seed))
        name = _stream_name(self._label, found)
        if self._run is None or name != self._name:
            self.close()
            # Others must not get what this run changes later. Its bulk is too large to copy.
            dataset, options = copy.deepcopy(data, found.uncopied)
            for speed in ("num_workers", "prefetch_factor", "multiprocessing_context"):
                options[speed] = getattr(self._loader, speed)
            served, seed = DataLoader(dataset, shuffle=True, **options), self._seed
            self._run = _Run(name, lambda: Server(served, name, seed=seed), self._options)
            self._name = name
        return iter(self._run)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def close(self) -> None:
        """Leave the stream. If this run was serving it, another takes over."""
        if self._run is not None:
            self._run.close()
        self._run = None
