"""Every transition of a stream: events come in as calls, and `advance` gives the actions."""

import itertools
import math
from dataclasses import dataclass, replace

from gensocket._schedule import stalls
from gensocket._schedule.barrier import Barriers
from gensocket._schedule.group import Entry, Group
from gensocket._schedule.jobs import (
    Action,
    Deliver,
    Dismiss,
    Ending,
    Job,
    Notice,
    Phase,
    Rank,
    RankId,
    ReadOptions,
    Start,
)
from gensocket._schedule.placement import flows, place
from gensocket._schedule.position import LOOK, START, BatchId, Position, SourceSpec
from gensocket._schedule.slots import Batch, Slots
from gensocket._schedule.supply import Supply, Task

ONE_SHOT = (
    "Its source is a one-shot iterator, which has no whole epoch left to give this trainer. "
    "Serve something that can be iterated again, start the trainers together (min_consumers), "
    "or, if the source is endless, pass join='now'."
)
_PASSED = "its source is a one-shot iterator, which has passed that place"
_APART = (
    "{} is at another place than the other trainers, so its batches are made for it alone. To "
    "share them, start the trainers together (min_consumers), put a cache stage on the source, or "
    "read with order='any'."
)


@dataclass(frozen=True)
class Rules:
    """The server's options."""

    slots: int
    epochs: int | None = None
    min_consumers: int = 1
    start_timeout: float = 60.0
    max_stall: float | None = None


class Scheduler:
    """Decides who is owed which batch, which slot is free, and when a pass ends."""

    supply: Supply

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.spec = SourceSpec()
        self.slots = Slots()
        self.groups: list[Group] = []
        """Empty until the source is set up. With no job placed, one is kept for whoever comes."""
        self.jobs: list[Job] = []
        self.ranks: dict[RankId, Rank] = {}
        self.barriers = Barriers(rules.min_consumers, rules.start_timeout)
        self.task: Task | None = None
        self.failure: str | None = None
        self.someone_done = False
        self.kept_open = False
        """While other machines read on, the stream is not `finished` here."""
        self._first = START
        self._paused = self._has_made = False
        self._epoch_length = 0
        self._changed = False
        """Whether more has happened than that batches were made and released."""
        self._moved: set[Group] = set()
        self._actions: list[Action] = []

    # The producer's events

    def ready(self, spec: SourceSpec) -> None:
        """The source is set up."""
        self.spec, self._epoch_length, self._changed = spec, spec.batches, True
        if spec.lead is not None:
            self.rules = replace(self.rules, slots=min(self.rules.slots, max(1, spec.lead)))
        self.supply = Supply(spec, self.rules.slots, self.slots, self.groups)
        self._refresh(self._new_group(Position(self._first), spec.draws and not spec.seeded))
        for job in list(self.jobs):
            if self._refuses(job.options):
                self._dismiss(job, "refused", spec.no_own_pace)

    def hungry(self) -> Group | None:
        """The group that the producer should work for now."""
        is_free = self.groups and self.task is None and not (self._paused or self.failure)
        return self.supply.hungry() if is_free else None

    def take_task(self) -> Task | None:
        """Answer it with `made`, `give_up` or `fail`."""
        if (group := self.hungry()) is None:
            return None
        self.task = self.supply.task(group)
        return self.task

    def made(self, batch: Batch | None) -> None:
        """The task's batch is in its slot. With `None`, the source has only got nearer to it."""
        assert self.task is not None
        self.supply.made(self.task, batch)
        self.task, self._has_made = None, self._has_made or batch is not None
        self._moved.update(self.groups)
        if batch is not None and batch.last and not self.spec.indexed:
            self._epoch_length, self._changed = batch.id[1] + 1, True

    def give_up(self, why: str) -> None:
        """The task needs one more iterator, and the source cannot have it."""
        assert self.task is not None
        for job in list(self.task.group.jobs):
            self._dismiss(job, "refused", why)
        self.made(None)

    def fail(self, text: str) -> None:
        """The source raised. Each rank hears of it once it has had the batches before."""
        self.failure, self.task, self._changed = text, None, True

    # The trainers' events. One may come from a rank that has not yet heard of its dismissal.

    def attach(self, id: RankId, label: str, options: ReadOptions, number: int = 0) -> str | None:
        """A rank has connected, and has no place until it asks. Returns why not, if refused."""
        if self._refuses(options):
            return self.spec.no_own_pace
        mates = (job for job in self.jobs if job.options.job == options.job and not job.missing)
        job = next(mates, None) if options.job is not None else None
        if job is None:
            self.jobs.append(job := Job(label, options))
        elif number in job.ranks or job.options != options:
            problem = "is already attached" if number in job.ranks else "has other options"
            return (
                f"Rank {number} of job {options.job!r} {problem}. Give the ranks of one job the "
                "same Consumer options, and give each job its own job= name."
            )
        self.barriers.enter(job, options.cohort)
        job.ranks[number] = self.ranks[id] = Rank(id, number, job)
        self._paused, self._changed = False, True
        return None

    def ask(
        self,
        id: RankId,
        now: float,
        position: Position,
        exact: bool,
        passes: int = 0,
        thread: int = 0,
    ) -> None:
        """The rank has finished so many `passes`, and wants one from `position`."""
        if (rank := self.ranks.get(id)) is None or rank.phase is not Phase.IDLE:
            return
        rank.phase, rank.waiting_since, rank.thread = Phase.ASKING, now, thread
        self._lend(rank, None)
        if rank.number == 0:
            rank.job.position, rank.job.exact, rank.job.passes = position, exact, passes
        self._changed = True

    def release(
        self, id: RankId, batch: BatchId, now: float, waiting: bool = False, thread: int = 0
    ) -> None:
        """The rank is done with all before `batch`, and may be `waiting` for that one."""
        rank = self.ranks.get(id)
        if rank is None or rank.phase is not Phase.READING or (group := rank.job.group) is None:
            return
        batch, rank.thread = min(batch, rank.sent), thread
        if batch > rank.cursor:
            rank.cursor, rank.job.stalled = batch, 0.0
            group.frontier = max(group.frontier, batch)
            if rank.lent is not None:
                self._lend(rank, None)
        if waiting and batch == rank.sent and rank.waiting_since is None:
            rank.waiting_since, self._changed = now, True
        self._changed |= rank.job.missing is not None
        self._moved.add(group)

    def stop(
        self, id: RankId, reached: BatchId, then: BatchId, finished: bool, borrowed: BatchId | None
    ) -> None:
        """The rank's pass is over, and its next will begin at `then`. It may read `borrowed`."""
        if (rank := self.ranks.get(id)) is None:
            return
        job, group, was_reading = rank.job, rank.job.group, rank.phase is Phase.READING
        rank.phase, rank.waiting_since, self._changed = Phase.IDLE, None, True
        if not was_reading or group is None:
            return
        job.reading.remove(rank)
        self._lend(rank, next((e.batch for e in group.entries if e.id == borrowed), None))
        reached = max(rank.cursor, min(reached, rank.sent))
        group.frontier, job.stalled = max(group.frontier, reached), 0.0
        then = min(then, reached if then[1] else (reached[0] + 1, 0))
        rank.cursor = max(then, reached)
        job.broke_at = job.broke_at if finished else reached
        if job.reading:
            return
        for mate in job.ranks.values():
            mate.cursor = then
        job.passes += job.broke_at is None
        self.someone_done |= not self.has_pass(job)
        is_kept = group.oldest <= job.cursor and (job.cursor <= group.head or not group.lacking)
        if is_kept and self.has_pass(job) and job.options.on_lag != "skip":
            self._count_epochs(job)
        else:
            self._leave(job)

    def detach(self, id: RankId) -> None:
        """The rank has closed, or died."""
        rank = self.ranks.pop(id)
        job, self._changed = rank.job, True
        if rank.lent is not None:
            self.slots.spoil(rank.lent)
            self._lend(rank, None)
        del job.ranks[rank.number]
        if rank.phase is Phase.READING:
            job.reading.remove(rank)
        if job.ranks:
            job.missing = job.missing or f"rank {rank.number}"
            if rank.phase is Phase.READING:
                self._drop_job(job)
            return
        self._leave(job)
        self.jobs.remove(job)
        if not self.jobs:
            self.barriers.forget_open()

    # The cluster's events

    def open_barrier(self) -> None:
        """Enough trainers have asked, if those on other machines are counted."""
        self._changed |= not self.barriers.main.is_open
        self.barriers.main.is_open = True

    def skip_to(self, batch: BatchId) -> None:
        """Whoever comes next starts at `batch`. It is ignored once a trainer may have a place."""
        if not self.groups:
            self._first = batch
        elif not self.jobs and batch > self.groups[0].oldest:
            self.groups[0].jump(batch)
            self._paused = True

    # What follows from them

    def advance(self, now: float) -> list[Action]:
        """The actions that are due."""
        while self._changed or self._moved:
            if self._changed:
                self._changed = False
                self._send_away()
                self._start_passes(now)
                self._moved.update(self.groups)
                for group in self.groups:
                    self._count_jobs(group)
            moved, self._moved = self._moved, set()
            for group in self.groups:
                if group in moved:
                    self._refresh(group)
            if len(self.groups) > 1:
                self._regroup()
        actions, self._actions = self._actions, []
        return actions

    def tick(self, elapsed: float) -> None:
        """Time has passed: charge it to whoever holds others up."""
        self._changed |= len(self.groups) > 1 or any(job.asking for job in self.jobs)
        for group in self.groups:
            reading = [rank for job in group.holders for rank in job.reading]
            waiting = [rank for rank in reading if rank.waiting_since is not None]
            if (behind := group.waits_for) is None:
                group.seconds += elapsed * bool(reading)
            elif waiting:
                is_in_vain = any(stalls.is_forgotten(job, waiting) for job in behind.jobs)
                behind.held_up += math.inf if is_in_vain else elapsed
            for job in self.blockers(group) if waiting else ():
                if others := [rank for rank in waiting if rank.job is not job]:
                    self._charge(job, elapsed, others)
            is_awaited = any(other.waits_for is group for other in self.groups)
            is_costly = group.made_alone > 2 * self.rules.slots and not is_awaited
            if is_costly and group is not self.groups[0] and any(j.exact for j in group.jobs):
                group.made_alone = -math.inf  # It is said once.
                self._warn(group.jobs[0], _APART.format(group.jobs[0].label))

    def blockers(self, group: Group) -> list[Job]:
        """The jobs for which the producer is standing still, as far as `group` is concerned."""
        if self.failure or group.head[0] >= group.end or group.unread() < self.rules.slots:
            return []
        slowest = min((job.cursor for job in group.holders), default=None)
        return [job for job in group.holders if job.cursor == slowest]

    def has_pass(self, job: Job) -> bool:
        if self.rules.epochs is not None and job.passes >= self.rules.epochs:
            return False
        if not self._is_exhausted():
            return True
        group = self.groups[0]
        return (job.cursor if job.group else group.tail) < group.head

    @property
    def finished(self) -> bool:
        """Whether someone has had all the passes, and no one attached has any left."""
        is_drained = self._is_exhausted() and self.groups[0].frontier >= self.groups[0].head
        return (
            not self.kept_open
            and (self.someone_done or is_drained)
            and not any(job.reading or self.has_pass(job) for job in self.jobs)
        )

    def _refuses(self, options: ReadOptions) -> bool:
        is_fixed = options.order == "fixed" and not self.spec.no_fixed
        return options.on_lag == "own_pace" and bool(self.spec.no_own_pace) and not is_fixed

    def _is_exhausted(self) -> bool:
        return self.spec.one_shot and self.groups[0].head[0] > 0

    # Passes

    def _start_passes(self, now: float) -> None:
        asking = [job for job in self.jobs if job.asking] if self.groups else []
        self._actions += self.barriers.update(self.jobs, asking, now)
        for job in asking:
            if self.barriers.before(job) is None:
                self._start(job)

    def _start(self, job: Job) -> None:
        spec, position = self.spec, job.position
        group, start = place(job, self.groups, spec)
        if job.exact and start != position.batch:
            return self._dismiss(job, "lost", _PASSED)
        is_short = spec.one_shot and start != position.batch and not flows(job, spec)
        if is_short and job.options.join == "epoch":
            return self._dismiss(job, "ended", ONE_SHOT)
        is_as_asked = start == position.batch and (
            job.exact or position.begins_epoch or group in (None, job.group)
        )
        self._leave(job)
        if group is None:
            is_drawn = position.had is not None or (spec.draws and not job.exact)
            is_drawn &= position.had is not None or position.begins_epoch
            # Alone, it keeps to its own epoch, and takes nothing of a later one.
            self._drop([g for g in self.groups if not g.jobs and g.head[0] > start[0]])
            group = self._new_group(position if is_as_asked else Position(start), is_drawn)
        if job.options.on_lag == "skip":
            group.frontier = max(group.frontier, start)
        group.jobs.append(job)
        job.group, job.has_started, job.broke_at, job.stalled = group, True, None, 0.0
        job.until = None if flows(job, spec) else (start[0] + 1, 0)
        for rank in job.ranks.values():
            rank.phase, rank.cursor, rank.sent = Phase.READING, start, start
            if job.options.on_lag != "skip":  # One that skips has just asked for its first batch.
                rank.waiting_since = None
            job.reading.append(rank)
            self._actions.append(
                Start(rank.id, None if is_as_asked else start, bool(group.lacking))
            )
        self._count_epochs(job)
        self._count_jobs(group)
        self._refresh(group)

    def _count_epochs(self, job: Job) -> None:
        epochs = None if flows(job, self.spec) else self.rules.epochs
        job.end = math.inf if epochs is None else job.cursor[0] + epochs - job.passes

    def _leave(self, job: Job) -> None:
        if job.group is not None:
            job.group.jobs.remove(job)
            job.group, self._changed = None, True

    def _send_away(self) -> None:
        """Dismiss those who wait for what will never come."""
        is_over = self.failure or self._is_exhausted()
        for job in list(self.jobs):
            if self.failure and not self._has_made:
                self._dismiss(job, "failed", self.failure)
            elif is_over and _is_starved(job):
                self._dismiss(job, "failed" if self.failure else "ended", self.failure or ONE_SHOT)
            elif job.missing:
                broke_at = job.broke_at or (math.inf, 0)
                if not job.reading or any(rank.cursor > broke_at for rank in job.reading):
                    self._drop_job(job)
            elif job.asking and not self.has_pass(job):
                self.someone_done = True
                text = f"It serves each trainer {self.rules.epochs} passes (epochs)."
                self._dismiss(job, "ended", ONE_SHOT if self._is_exhausted() else text)

    def _charge(self, job: Job, elapsed: float, waiting: list[Rank]) -> None:
        job.stalled += elapsed
        verdict, text = stalls.verdict(job, waiting, self.rules.max_stall)
        if verdict == "move on":
            self._leave(job)
            if text:
                self._warn(job, text)
        elif verdict == "drop job":
            self._drop_job(job)
        elif verdict == "drop":
            self._actions.append(Notice([], text))
            self._dismiss(job, "dropped", text)

    def _warn(self, job: Job, text: str) -> None:
        self._actions.append(Notice([rank.id for rank in job.ranks.values()], text))

    def _drop_job(self, job: Job) -> None:
        text = f"{job.label} lost {job.missing}, so its other ranks cannot go on."
        self._dismiss(job, "dropped" if self.has_pass(job) else "ended", text)

    def _dismiss(self, job: Job, ending: Ending, text: str) -> None:
        # Unlike a rank that left, these are alive and may read what they were told of.
        for rank in job.reading:
            for entry in job.group.between(rank.cursor, rank.sent) if job.group else ():
                self.slots.spoil(entry.batch)
            rank.phase = Phase.IDLE
        job.reading.clear()
        for rank in list(job.ranks.values()):
            self.detach(rank.id)
            self._actions.append(Dismiss(rank.id, ending, text))

    # Groups

    def _new_group(self, position: Position, is_drawn: bool) -> Group:
        group = Group(self.slots, position, self.supply.lacking(position) if is_drawn else None)
        self.groups.append(group)
        self._count_jobs(group)
        return group

    def _drop(self, groups: list[Group]) -> None:
        for group in groups:
            self.groups.remove(group)
            group.jump()

    def _count_jobs(self, group: Group) -> None:
        """Work out what changes only when a job comes, goes or ends a pass."""
        end = max((job.end for job in group.jobs), default=self.rules.epochs or math.inf)
        group.end = 1 if self.spec.one_shot else end
        is_free = not (group.binds or any(job.exact for job in group.jobs))
        if group.allows_gaps and not is_free:
            group.jump(group.head)
        group.allows_gaps = self.spec.endless and is_free

    def _refresh(self, group: Group) -> None:
        """After its ranks or the producer have moved on."""
        cursors = [rank.cursor for job in group.holders for rank in job.ranks.values()]
        tail = max(group.oldest, min(cursors, default=group.frontier))
        if tail > group.head and tail[1] == 0 and not self.spec.one_shot:
            if any(job.reading for job in group.jobs):  # No one wants the rest of the epoch.
                group.jump(tail)
                group.lacking = group.lacking and self.supply.lacking(Position(tail), but=group)
            else:  # They have left it early, and may want no other.
                tail = group.tail
        # The first batches stay for a while, so that a look at them costs no sharing. Beside other
        # groups they would take the room that it needs for their batches.
        is_look = group.oldest == START and tail <= (0, min(LOOK, self.rules.slots - 1))
        group.tail = START if is_look and not group.lacking and len(self.groups) == 1 else tail
        if len(self.groups) > 1:
            self.supply.feed(group)
        told: dict[tuple[BatchId, BatchId | None], list[Rank]] = {}
        for job in group.jobs:
            if job.options.on_lag == "skip":
                self._offer_one(job, group)
                continue
            for rank in job.reading:
                if rank.sent < group.head:
                    told.setdefault((rank.sent, job.until), []).append(rank)
        for span, ranks in told.items():
            self._send(ranks, group.between(*span))

    def _offer_one(self, job: Job, group: Group) -> None:
        """A skipping job gets one batch when it asks: the newest, if it has fallen behind."""
        if not job.reading or any(rank.waiting_since is None for rank in job.reading):
            return
        cursor, until = job.reading[0].sent, job.until
        entries = group.between(cursor, until)
        if cursor < group.oldest and entries:
            entries = [next((e for e in entries[::-1] if e.batch.payload), entries[-1])]
        elif until is not None and cursor < until <= group.oldest:
            entries = [Entry(cursor, True, 0, 0, Batch(cursor))]
        for rank in job.reading if entries else ():
            self._lend(rank, entries[0].batch)
        self._send(job.reading, entries[:1])

    def _send(self, ranks: list[Rank], entries: list[Entry]) -> None:
        if entries:
            after = entries[-1].after
            for rank in ranks:
                rank.sent, rank.waiting_since = after, None
            self._actions.append(Deliver([rank.id for rank in ranks], entries))

    def _lend(self, rank: Rank, batch: Batch | None) -> None:
        batch = batch if batch and batch.payload else None
        if batch is not None:
            self.slots.hold(batch)
        if rank.lent is not None:
            self.slots.drop(rank.lent)
        rank.lent = batch

    def _regroup(self) -> None:
        """Merge the groups that have met, drop empty ones, and let each wait for one behind."""
        bound = [g for g in self.groups if g.binds and g.holders and not g.lacking]
        bound.sort(key=lambda group: group.oldest)
        for behind, group in itertools.pairwise(bound):
            if behind.jobs and behind.absorb(group):
                self._changed = True
        self._drop([group for group in self.groups if not group.jobs][: len(self.groups) - 1])
        facts = self._epoch_length, self.rules.slots, self.rules.max_stall
        for group in self.groups:
            others = (other for other in bound if other.jobs and group in bound)
            group.waits_for = next(
                (o for o in others if stalls.is_just_behind(o, group, *facts)), None
            )


def _is_starved(job: Job) -> bool:
    """Whether it waits, and each of its ranks has had all that was made for it."""
    if job.group is None or not any(rank.waiting_since is not None for rank in job.reading):
        return False
    return not any(job.group.between(rank.cursor, job.until) for rank in job.reading)
