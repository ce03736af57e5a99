"""The passes of one shared loader or iterable."""

import copy
import logging
import os
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.pin_memory import pin_memory

from gensocket._base.errors import GensocketError
from gensocket._client.selection import check_fields, select
from gensocket._memory.devices import gpu_index
from gensocket._share import facts, history, parcels, plans, seeds, sources
from gensocket._share.history import Pass
from gensocket._share.plans import Plan
from gensocket._share.runs import Request, Run

log = logging.getLogger("gensocket")
_GLIMPSE = 3
"""A pass left within so many batches was a look at the data, not an epoch."""
_CHANGED = (
    "The data of %r was changed during a pass, whose batches did not show it: a shared loader "
    "sees a change when its next pass begins. Make the change between passes, apply it to the "
    "batches in the loop, or do not share this loader."
)


@dataclass
class _Reader:
    run: Run
    about: Any
    epoch: int = 0
    """The one that its next pass would be, if no other is sought."""
    latest: "weakref.ref[Pass] | None" = None

    @property
    def is_busy(self) -> bool:
        return history.is_open(self.latest)


class Sharing:
    """Each pass looks at the loader afresh: a framework may have rebuilt it, or the script changed
    its dataset, and the stream must give what the loader would give now.
    """

    _latest: "weakref.ref[Pass] | None"

    def __init__(self, request: Request, source: Any, on_lag: str | None) -> None:
        self._request, self._on_lag = request, on_lag
        self._epoch = 0
        self._told: list[int | None] = []
        self._is_new, self._closed = True, False
        self._begin(source)

    def passes(self, source: Any) -> Pass:
        plan = self._plan(source)
        told = facts.epochs(source)
        before = self._told if len(self._told) == len(told) else [0] * len(told)
        epoch = next((n for n, old in zip(told, before, strict=True) if n not in (None, old)), None)
        epoch = self._epoch if epoch is None else max(0, epoch)
        self._told, self._epoch = told, epoch
        # A second pass of a loader that waits would wait for the first, so it takes its place.
        lane = history.of(self.name).free_lane(self._latest if self._waits(plan) else None)
        is_told = any(one is not None for one in told)
        epoch, round_, repeats = lane.begin(source, epoch if is_told else None, self._is_new)
        self._is_new = False
        if repeats and (self._waits(plan) or (self._request.late_join and plan.late_join)):
            self.say_once(
                "A generator was reseeded, so this pass of %r should repeat an earlier one. That "
                "holds only at a run's own pace, and while no other run reads. Pass "
                "late_join=False and on_lag='own_pace' to share, so that it always does.",
                self.name,
            )
        plan = plan.but(
            seeded=seeds.seeded(source),
            turn=(lane.number, *round_),
            first_epoch=epoch if self._waits(plan) else 0,
        )
        if plan.steps is not None and plan.steps <= plan.skip:
            return (batch for batch in list[Any]())
        reader = self._reader(plan)
        skipped = reader.run.seek(epoch, plan.skip) if plan.skip or epoch != reader.epoch else 0
        reader.epoch = epoch + 1
        wants_pins = isinstance(source, DataLoader) and source.pin_memory
        pins = wants_pins and not self._wants_gpu and torch.accelerator.is_available()
        batches = self._one_pass(reader.run, source, plan, epoch, skipped, pins)
        reader.latest = lane.latest = self._latest = weakref.ref(batches)
        return batches

    def length(self, source: Any) -> int:
        """Of an iterable whose batches this run has cut."""
        plan = self._plan(source).but(seeded=seeds.seeded(source))
        same = (one for one in self._readers if one.about[0] == plan.about)
        return len((next(same, None) or self._reader(plan)).run)

    def say_once(self, text: str, *arguments: Any) -> None:
        if text not in (said := history.of(self.name).said):
            said.add(text)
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
        return vars(self) | dict.fromkeys(("_pid", "_claim", "_kept", "_latest")) | {"_readers": []}

    @property
    def _wants_gpu(self) -> bool:
        device = self._request.options["device"]
        return device is not None and gpu_index(device) is not None

    def _waits(self, plan: Plan) -> bool:
        return self._on_lag not in (None, "own_pace") and plan.seat[1] == 1

    def _begin(self, source: Any) -> None:
        self._claim = facts.admit(self.name, plans.rank_of(source), plans.identity(source))
        self._pid: int | None = os.getpid()
        self._readers: list[_Reader] = []
        self._kept: tuple[Any, Plan] | None = None
        self._latest = None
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

    def _reader(self, plan: Plan) -> _Reader:
        about = plan.about, plan.rows, plan.drop_last, plan.seat, plan.turn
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
                return reader
        for reader in list(self._readers):
            if not reader.is_busy and (
                reader.about[:-1] != about[:-1] or reader.about[-1][0] == plan.turn[0]
            ):
                self._readers.remove(reader)
                reader.run.close()
        changes |= {"on_lag": on_lag} | ({"fields": None} if plan.has_end else {})
        request, device = self._request, "cpu" if plan.forks else None
        past = history.of(self.name)
        for generator in plan.generators:
            if any(generator is served for served in past.served):
                seeds.move_on(generator)  # The last fork drew from its own copy.
        past.served = list(plan.generators)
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

    def _check_unchanged(self, source: Any, plan: Plan) -> None:
        """Workers would not have seen a change either, and threads do see it."""
        has_workers = isinstance(source, DataLoader) and source.num_workers
        if has_workers or not plan.forks or self._closed or _CHANGED in history.of(self.name).said:
            return
        if self._plan(source).about["data"] != plan.about["data"]:
            self.say_once(_CHANGED, self.name)

    def _one_pass(
        self, run: Run, source: Any, plan: Plan, epoch: int, skipped: int, pins: bool
    ) -> Pass:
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
        self._check_unchanged(source, plan)
        if plan.repeats_first:
            batch = parcels.unwrap(padding)
            yield pin_memory(batch) if pins else batch
