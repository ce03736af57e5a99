"""A run's end of the stream that a plan asks for, which it serves if no one else does."""

import hashlib
import logging
import secrets
import time
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import ProducerLost, StreamEnded, StreamNotFound, UsageError
from gensocket._base.seeds import derive_seed
from gensocket._client import state as saved
from gensocket._schedule.members import Cohort, Had
from gensocket._server.stream import Options
from gensocket._share import claims, hydra_job
from gensocket._share.hosting import Host
from gensocket._share.plans import Plan
from gensocket._share.seeds import Seeds
from gensocket.consumer import Consumer

log = logging.getLogger("gensocket")
_ORPHAN_LIFE = 3.0
"""Seconds within which a host has noticed that its run was killed."""
_NAME_BYTES = 44


@dataclass
class Request:
    """The arguments of `share`."""

    name: str
    seed: int | None
    own_seed: int
    """What the run's loader would have drawn from."""
    late_join: bool
    min_consumers: int
    start_timeout: float
    connect_timeout: float
    options: dict[str, Any] = field(default_factory=dict)
    """For `Consumer`."""

    @property
    def is_seeded(self) -> bool:
        """Torch starts a process with 64 random bits, where people choose small numbers."""
        return self.own_seed < 2**32


class Run(Consumer):
    _tells_accelerate = False

    def __init__(self, request: Request, plan: Plan, device: Any = "cpu", **changes: Any) -> None:
        """`device` is where batches are made. `changes` are options for `Consumer`, and two more:
        `late_join`, and `or_wait`, to wait for others if the source cannot be read at its own pace.
        """
        or_wait = changes.pop("or_wait", False)
        self._plan, self._own_pace = plan, changes["on_lag"] == "own_pace"
        late_join = changes.pop("late_join", True) and request.late_join and plan.late_join
        name, self._claim = _choose_stream(request, plan, late_join)
        self._rows, self.seed = rows, seed = self._claim.terms["rows"], self._claim.terms["seed"]
        self._seeds = seeds = Seeds(*self._claim.terms["seeds"])
        seed = seed if plan.seeded is None else seeds.others
        stamp = {"share": _digest(self._claim.terms)}
        self._host = Host(
            lambda: plan.make(rows, seeds),
            Options(
                name=name, seed=seed, late_join=late_join, device=device, lazy=True, config=stamp
            ),
            forks=plan.forks,
        )
        self._revive = self._host.ensure
        if (size := request.min_consumers) > 1:
            self._cohort = Cohort(f"any/{size}", size, request.start_timeout, secrets.token_hex(8))
        options = request.options | changes
        if plan.uncut and (rows != plan.rows or not self._own_pace):
            options["batch_size"] = plan.rows
        if plan.drop_last:
            options["drop_last"] = True
        job = hydra_job.current()
        options["label"] = options.get("label") or (job.label if job else None)
        try:
            try:
                self._attach(name, stamp, request.connect_timeout, options)
            except UsageError as error:
                if not (or_wait and "for own_pace" in str(error)):
                    raise
                log.warning(
                    "The source of %r cannot make a batch twice, so the runs that share it wait "
                    "for each other.",
                    name,
                )
                self._attach(name, stamp, request.connect_timeout, options | {"on_lag": "wait"})
        except BaseException:
            self.close()
            raise
        if job:
            job.close_at_end(self)

    @property
    def cuts_wrongly(self) -> bool:
        """Whether the stream's batches have another size, and cannot be made this run's own."""
        if self._rows == self._plan.rows:
            return False
        stream = self._session.describe(fields=True)
        return stream.whole or stream.info["pickled"]

    def seek(self, epoch: int, skip: int) -> int:
        """Begin the next pass in `epoch`, after up to `skip` batches. Returns how many it skips."""
        if not self._own_pace:
            return 0
        stream, had = self._session.describe(), None
        if self._rows != self._plan.rows or skip >= (stream.batches or 0):
            skip = 0
        if skip and stream.traits.cuts:
            producer = self._plan.make(self._rows, self._seeds)
            producer.setup(torch.device("cpu"), self._host.options.seed)
            flags = np.zeros(stream.traits.samples, bool)
            flags[producer.epoch_order(epoch)[: skip * self._rows]] = True
            had = Had(zlib.compress(np.packbits(flags).tobytes(), 1), epoch)
        state = saved.State(stream=stream.identity, run=stream.run, epoch=epoch, had=had)
        state.keeps_epoch = True
        state.batch, state.steps, state.until = skip, skip, (epoch + 1, 0) if skip else None
        self.load_state_dict(saved.dump(state))
        return skip

    def close(self) -> None:
        """Leave the stream. If this run was serving it, another takes over."""
        if hasattr(self, "_close"):
            super().close()
        self._host.close()
        self._claim.close()

    def _attach(self, name: str, stamp: Any, timeout: float, options: dict[str, Any]) -> None:
        started = time.monotonic()
        while True:
            self._host.ensure()
            try:
                super().__init__(name, connect_timeout=0, **options)
            except (StreamNotFound, StreamEnded, ProducerLost):  # Not there yet, or just leaving.
                if time.monotonic() > started + timeout:
                    raise
            else:
                if self._session.describe().info["config"] == stamp:
                    return
                super().close()
                if time.monotonic() > started + _ORPHAN_LIFE:
                    raise UsageError(
                        f"A stream named {name!r} is running that share did not start, so its "
                        "data cannot be checked. Choose another name, or read it with Consumer."
                    )
            time.sleep(0.05)


def _choose_stream(request: Request, plan: Plan, late_join: bool) -> tuple[str, claims.Claim]:
    """The plain name goes to the first run. One that needs other batches adds a digest to it."""
    seed = request.seed
    if seed is None and plan.needs_own_seed and request.is_seeded:
        seed = request.own_seed
    about = plan.about | {"name": request.name, "seed": seed, "late_join": late_join}
    about["use of CUDA"] = not plan.forks
    own_seed = request.own_seed % 2**63 if seed is None else seed
    base = derive_seed(own_seed, plan.first_epoch) if plan.first_epoch else own_seed
    seeds = plan.seeded.seeds(base, request.name, *plan.turn) if plan.seeded else (base,) * 3
    about["turn"] = list(plan.turn)
    terms = {"about": about, "rows": plan.rows, "seed": own_seed, "seeds": seeds}
    stem = request.name.encode()[:_NAME_BYTES].decode(errors="ignore")
    rank = "" if plan.seat[1] == 1 else ".{}of{}".format(*plan.seat)
    plain, own = stem + rank if rank else request.name, f"{stem}{rank}.{_digest(about)}"
    reason = "settings"
    if not (any(plan.turn) or claims.is_held(f"{own}.terms")):
        claim = claims.Claim(f"{plain}.terms", terms)
        if (theirs := claim.terms["about"]) == about:
            return plain, claim
        claim.close()
        reason = " and ".join(key for key in about if about[key] != theirs.get(key)) or reason
        log.warning(
            "This loader differs from that of stream %r in its %s, so it has a stream of its own, "
            "%r. Runs that are like it share that one.",
            *(plain, reason, own),
        )
    return own, claims.Claim(f"{own}.terms", terms)


def _digest(data: Any) -> str:
    return hashlib.blake2b(repr(data).encode(errors="backslashreplace"), digest_size=6).hexdigest()
