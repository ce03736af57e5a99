"""The passes of one shared loader or iterable."""

import copy
import logging
import os
import weakref
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from gensocket._base.errors import GensocketError
from gensocket._client.selection import check_fields, select
from gensocket._memory.devices import gpu_index
from gensocket._share import facts, parcels, plans, sources
from gensocket._share.plans import Plan
from gensocket._share.runs import Request, Run

log = logging.getLogger("gensocket")
Pass = Generator[Any, None, None]
_GLIMPSE = 3
"""A pass left within so many batches was a look at the data, not an epoch."""


@dataclass
class _Reader:
    run: Run
    about: Any
    epoch: int = 0
    """The one that its next pass would be, if no other is sought."""
    latest: "weakref.ref[Pass] | None" = None

    @property
    def is_busy(self) -> bool:
        return getattr(self.latest and self.latest(), "gi_frame", None) is not None


class Sharing:
    """Each pass looks at the loader afresh: a framework may have rebuilt it, or the script changed
    its dataset, and the stream must give what the loader would give now.
    """

    def __init__(self, request: Request, source: Any, on_lag: str | None) -> None:
        self._request, self._on_lag = request, on_lag
        self._epoch = 0
        self._told: list[int | None] = []
        self._said: set[str] = set()
        self._closed = False
        self._begin(source)

    def passes(self, source: Any) -> Pass:
        plan = self._plan(source)
        told = facts.epochs(source)
        before = self._told if len(self._told) == len(told) else [0] * len(told)
        epoch = next((n for n, old in zip(told, before, strict=True) if n not in (None, old)), None)
        epoch = self._epoch if epoch is None else max(0, epoch)
        self._told, self._epoch = told, epoch + all(one is None for one in told)
        if plan.steps is not None and plan.steps <= plan.skip:
            return (batch for batch in list[Any]())
        reader = self._reader(plan)
        skipped = reader.run.seek(epoch, plan.skip) if plan.skip or epoch != reader.epoch else 0
        reader.epoch = epoch + 1
        wants_pins = isinstance(source, DataLoader) and source.pin_memory
        pins = wants_pins and not self._wants_gpu and torch.accelerator.is_available()
        batches = self._one_pass(reader.run, plan, epoch, skipped, pins)
        reader.latest = weakref.ref(batches)
        return batches

    def length(self, source: Any) -> int:
        """Of an iterable whose batches this run has cut."""
        return len(self._reader(self._plan(source), at_once=False).run)

    def say_once(self, text: str, *arguments: Any) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning(text, *arguments)

    @property
    def name(self) -> str:
        return self._request.name

    def close(self) -> None:
        self._closed = True
        if self._pid == os.getpid():
            while self._readers:
                self._readers.pop().run.close()
            self._claim.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in a spawned rank, is a run of its own."""
        return vars(self) | {"_pid": None, "_claim": None, "_readers": [], "_kept": None}

    @property
    def _wants_gpu(self) -> bool:
        device = self._request.options["device"]
        return device is not None and gpu_index(device) is not None

    def _begin(self, source: Any) -> None:
        self._claim = facts.admit(self.name, plans.rank_of(source), plans.identity(source))
        self._pid: int | None = os.getpid()
        self._readers: list[_Reader] = []
        self._kept: tuple[Any, Plan] | None = None
        parcels.forget_classes()

    def _plan(self, source: Any) -> Plan:
        if self._closed:
            raise GensocketError(f"This loader of {self.name!r} is closed. Call share again.")
        if self._pid != os.getpid():
            self._begin(source)
        plan_for: Any = plans.for_loader if isinstance(source, DataLoader) else plans.for_iterable
        # In threads the source itself is iterated, and what that changes is no change of data.
        order = getattr(source, "batch_sampler", None)
        if self._kept is not None and self._kept[0] is order:
            return self._kept[1]
        plan: Plan = plan_for(source, self._wants_gpu)
        self._kept = (order, plan) if not plan.forks and plan.steps is None else None
        return plan

    def _reader(self, plan: Plan, at_once: bool = True) -> _Reader:
        """With `at_once`, one that no other loop is reading from."""
        about = plan.about, plan.rows, plan.drop_last, plan.seat
        on_lag, changes = self._on_lag or "own_pace", dict[str, Any]()
        if on_lag != "own_pace" and plan.seat[1] > 1:
            self.say_once(
                "Ranks that waited for another job's could deadlock, so %r is read at this job's "
                "own pace, with late_join=False. Jobs still get the same samples in each step.",
                self.name,
            )
            on_lag, changes = "own_pace", {"late_join": False}
        for reader in list(self._readers):
            if reader.about == about:
                # A second reader that waits would wait for the first.
                if not (at_once and reader.is_busy and on_lag == "own_pace"):
                    return reader
            elif not reader.is_busy:
                self._readers.remove(reader)
                reader.run.close()
        changes |= {"on_lag": on_lag} | ({"fields": None} if plan.has_end else {})
        request, device = self._request, "cpu" if plan.forks else None
        run = Run(request, plan, device, **changes)
        if plan.uncut and run.cuts_wrongly:
            run.close()
            run = Run(request, plan.uncut, device, **changes)
        if request.seed is None and request.is_seeded and run.seed != request.own_seed:
            self.say_once(
                "This run's seed is %d, but the order and augmentations of %r come from the run "
                "that started it, with seed %d. Pass seed=%d to share for a stream of its own.",
                *(request.own_seed, self.name, run.seed, request.own_seed),
            )
        self._readers.append(_Reader(run, about))
        return self._readers[-1]

    def _one_pass(self, run: Run, plan: Plan, epoch: int, skipped: int, pins: bool) -> Pass:
        fields = check_fields(self._request.options["fields"]) if plan.has_end else None
        padding, steps = None, plan.steps
        for number, batch in enumerate(run, skipped):
            if plan.has_end and type(batch) is dict and sources.END in batch:
                break
            if number >= _GLIMPSE or number + 1 == steps:
                self._epoch = epoch + 1
            if plan.repeats_first and number == skipped:
                padding = copy.deepcopy(batch)
            # Reading past what is dropped keeps what the stream has made of the next pass.
            if plan.skip <= number and (steps is None or number < steps):
                batch = parcels.unwrap(select(batch, fields, self.name) if fields else batch)
                yield pin_memory(batch) if pins else batch
        self._epoch = epoch + 1
        if plan.repeats_first:
            batch = parcels.unwrap(padding)
            yield pin_memory(batch) if pins else batch
