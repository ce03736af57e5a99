"""Every transition of a stream: events come in as calls, and `advance` gives the actions."""

from dataclasses import dataclass
from typing import Any

from gensocket._schedule import delivery, endings, joining, own_pace, rejoining, stalls
from gensocket._schedule.endings import ONE_SHOT
from gensocket._schedule.filling import Filling
from gensocket._schedule.gates import Gates
from gensocket._schedule.members import (
    Action,
    Dismiss,
    Ending,
    Gate,
    Member,
    Notice,
    Phase,
    Position,
    Reader,
    Resume,
    Start,
    Terms,
)
from gensocket._schedule.pacer import Pacer
from gensocket._schedule.queues import Errand
from gensocket._schedule.window import START, Mark, Task, Traits, Window, between


@dataclass(frozen=True)
class Rules:
    """The server's options."""

    slots: int
    epochs: int | None = None
    min_consumers: int = 1
    start_timeout: float = 60.0
    max_stall: float | None = None
    rewind: bool = False
    """Go back to the start whenever the last trainer leaves."""
    lazy: bool = False
    """Make nothing until the first trainer attaches."""


class Scheduler:
    """Decides who is owed which batch, which slot is free, and when a pass ends."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.window = Window(rules.slots)
        self.pacer = Pacer(self.window)
        self.members: list[Member] = []
        self.in_step: list[Member] = []
        """The members that read the window. The others go at their own pace."""
        self.readers: dict[int, Reader] = {}
        self.failure: str | None = None
        self._task: Task | Errand | None = None
        self._turns = self._windows_turn = 0
        self._ready = False
        self._paused = rules.lazy
        """Nothing is made until the next trainer attaches."""
        self.someone_done = False
        self._kept_open = False
        self._gates = Gates(rules.min_consumers, rules.start_timeout)
        self._filling = Filling(self.window, self.in_step, rules.epochs)
        self._changed = False
        self._actions: list[Action] = []

    # The producer's events

    def ready(self, traits: Traits) -> None:
        """The source is set up."""
        self.window.traits = traits
        self.pacer = Pacer(self.window)
        self._ready = self._changed = True
        for member in list(self.members):
            if member.terms.own_pace and traits.no_own_pace:
                self._dismiss(member, "refused", traits.no_own_pace)
            else:
                self._give_queue(member)

    @property
    def making(self) -> bool:
        return self._task is not None

    def has_task(self) -> bool:
        """Whether the producer should make a batch now."""
        if not self._ready or self.making or self._paused or self.failure:
            return False
        return self._window_fills() or bool(self.pacer.wanted(window_fills=False))

    def task(self) -> Task | Errand:
        """Take the task that `has_task` promised. Answer it with `made`, `give_up` or `fail`."""
        fills, window = self._window_fills(), self.window
        queue = min(self.pacer.wanted(fills), key=lambda queue: queue.turn, default=None)
        self._turns += 1
        if queue is not None and not (fills and self._windows_turn <= queue.turn):
            queue.turn = self._turns
            if not (self.in_step or window.traits.repeats) and window.head[1]:
                # The lane can then have the source itself, and needs no copy of it.
                window.seek((window.head[0] + (window.frontier > (window.head[0], 0)), 0))
            self._task = self.pacer.errand(queue)
            return self._task
        while not window.free:
            window.evict()
        self._windows_turn = self._turns
        self._task = window.task(member.cut for member in self.in_step if member.cut)
        return self._task

    def made(
        self,
        task: Task | Errand,
        payload: Any,
        *,
        last: bool,
        empty: bool = False,
        samples: Any = (),
        digests: tuple[int | None, int | None] = (None, None),
    ) -> None:
        """The batch is in its slot, or (`empty`) there is none to put there."""
        self._task, self._changed = None, True
        if isinstance(task, Errand):
            self.pacer.made(task, None if empty else payload, last=last, digest=digests[1])
            return
        self.window.add(task, payload, last=last, empty=empty, samples=samples, digests=digests)
        for queue in self.pacer.queues:
            self.pacer.feed(queue)

    def give_up(self, task: Task | Errand, why: str) -> None:
        """The task needs one more iterator, and the source cannot have it."""
        for member in list(self.members):
            if member.queue and (isinstance(task, Task) or member.queue.lane is task.lane):
                self._dismiss(member, "refused", why)
        self._task, self._changed = None, True
        if isinstance(task, Errand):
            self.window.spares.drop(task.slot)
        else:
            self.window.free.appendleft(task.slot)

    def in_use(self) -> tuple[set[int], set[int]]:
        """The lanes worth keeping open, the window's as 0, and the epochs that may be read."""
        window, pacer = self.window, self.pacer
        can_reopen = window.traits.indexed or window.traits.seeks or not window.head[1]
        is_idle = self.members and not self.in_step and can_reopen
        lanes = {lane.id for lane in pacer.lanes} | (set() if is_idle else {0})
        marks = [window.head, *(entry.mark for entry in window.entries)]
        # After the window has gone back, readers are ahead of it.
        marks += [reader.sent for member in self.in_step for reader in member.reading]
        marks += [member.place[0] for member in self.in_step if member.place]
        return lanes, {epoch for epoch, _ in marks} | pacer.epochs()

    def fail(self, text: str) -> None:
        """The source raised. Each reader hears of it once it has had the batches before."""
        self.failure = text
        self._task = None
        self._changed = True

    # The trainers' events. One may come from a reader that has not yet heard of its dismissal.

    def attach(self, id: int, label: str, terms: Terms, rank: int = 0) -> str | None:
        """A reader has connected, and has no place until it asks. Returns why not, if refused."""
        if terms.own_pace and self.window.traits.no_own_pace:
            return self.window.traits.no_own_pace
        mates = (m for m in self.members if m.terms.job == terms.job and not m.missing)
        member = next(mates, None) if terms.job is not None else None
        if member is None:
            member = Member(label, terms)
            self.members.append(member)
            self.in_step += [] if terms.own_pace else [member]
            self._give_queue(member)
        elif rank in member.readers or member.terms != terms:
            problem = "is already attached" if rank in member.readers else "has other options"
            return (
                f"Rank {rank} of job {terms.job!r} {problem}. Give the ranks of one job the same "
                "Consumer options, and give each job its own job= name."
            )
        ticket = terms.cohort.ticket if terms.cohort else ""
        member.readers[rank] = self.readers[id] = Reader(id, rank, member, ticket)
        self._paused = False
        self._changed = True
        return None

    def ask(self, id: int, now: float, resume: Resume | None = None, thread: int = 0) -> None:
        """The reader wants a new pass."""
        if (reader := self.readers.get(id)) is None:
            return
        reader.thread = thread
        if reader.phase is not Phase.IDLE:
            return
        reader.phase, reader.waiting_since = Phase.ASKING, now
        self.window.lent.pop(id, None)
        reader.member.borrowed = None
        if reader.rank == 0:
            reader.member.resume = resume
            if resume is not None:
                reader.member.passes = resume.passes
        self._changed = True

    def release(
        self, id: int, mark: Mark, now: float, waiting: bool = False, thread: int = 0
    ) -> None:
        """The reader is done with all before `mark`, and may be `waiting` for that batch."""
        if (reader := self.readers.get(id)) is None:
            return
        if reader.phase is not Phase.READING:
            return
        mark, reader.thread = min(mark, reader.sent), thread
        self._let_go(reader, mark)
        if mark > reader.cursor:
            reader.cursor, reader.member.stalled = mark, 0.0
            self.window.lent.pop(id, None)
            if (queue := reader.member.queue) is None:
                self.window.frontier = max(self.window.frontier, mark)
            else:
                self.pacer.release(queue, min(mate.cursor for mate in reader.member.reading))
                self._changed |= self.pacer.feed(queue)
        if waiting and mark == reader.sent and reader.waiting_since is None:
            reader.waiting_since = now
            self._changed = True
        self._changed |= reader.member.missing is not None

    def stop(
        self, id: int, position: Position | None, finished: bool, borrowed: Mark | None = None
    ) -> None:
        """The reader's pass is over at `position`. It may still be looking at `borrowed`."""
        if (reader := self.readers.get(id)) is None:
            return
        member = reader.member
        was_reading = reader.phase is Phase.READING
        reader.phase, reader.waiting_since = Phase.IDLE, None
        self._changed = True
        if not was_reading:
            return
        member.reading.remove(reader)
        self.window.lent.pop(id, None)
        for entry in (*(member.queue or self.window).entries, *reader.kept):
            if entry.mark == borrowed and entry.slot is not None:
                self.window.lent[id] = entry.slot
                member.borrowed = borrowed if finished else None
        self._let_go(reader, reader.sent)
        position = min(position or (reader.cursor, 0), (reader.sent, 0))
        position = max(position, (reader.cursor, 0), member.floor)
        member.place = member.floor = position
        member.whole &= finished
        member.stalled = 0.0
        if member.queue is None:
            self.window.frontier = max(self.window.frontier, position[0])
        if member.reading:
            return
        member.passes += member.whole
        if member.queue is not None:
            own_pace.end_pass(self.pacer, member, self._passes_left(member))
        if not self._has_pass(member):
            member.place, self.someone_done = None, True
        elif not (
            member.queue or joining.flows(self.window, member) or self.window.traits.one_shot
        ):
            member.place = (joining.whole_from(self.window, position[0]), 0)

    def detach(self, id: int) -> None:
        """The reader has closed, or died."""
        if id in self.window.lent:
            self.window.spoil([self.window.lent.pop(id)])
        reader = self.readers.pop(id)
        self._let_go(reader, reader.sent)
        member = reader.member
        del member.readers[reader.rank]
        self._changed = True
        if reader.phase is Phase.READING:
            member.reading.remove(reader)
        if member.readers:
            member.missing = member.missing or f"rank {reader.rank}"
            if reader.phase is Phase.READING:
                self._drop_job(member)
            return
        self.members.remove(member)
        member.place = None
        if member.queue is not None:
            self.pacer.leave(member.queue)
        elif member in self.in_step:
            self.in_step.remove(member)
        is_back = reader.ticket and any(r.ticket == reader.ticket for r in self.readers.values())
        if member.terms.cohort and not member.started and not is_back:
            self._gates.of(member.terms.cohort).gone += 1
        if self.rules.rewind and not self.members:
            self._gates.reset()
            self.pacer.rewind()
            if self.window.frontier != START and not self.window.traits.one_shot:
                self.window.seek(START)
                self._paused = True

    # The cluster's events

    def open_gate(self) -> None:
        """Enough trainers have asked, if those on other machines are counted."""
        self._changed |= not self._gates.main.is_open
        self._gates.main.is_open = True

    def skip_to(self, mark: Mark) -> None:
        """Whoever comes next starts at `mark`. It is ignored once a trainer may have a place."""
        if mark > self.window.oldest and not (self._ready and self.members):
            self.window.seek(mark)
            self._paused = self._ready  # A new server makes a batch, which `info` needs.

    def keep_open(self, keep: bool) -> None:
        """While other machines read on, the stream is not `finished` here."""
        self._kept_open = keep

    # What follows from them

    def advance(self, now: float) -> list[Action]:
        """The actions that are due. After nothing but releases, this costs nothing."""
        while self._changed:
            self._changed = False
            self._send_away()
            if self._ready:
                self._start_passes(now)
                self._filling.catch_up()
                for member in self.members:
                    if member.reading:
                        self._actions += delivery.deliver(self.window, member)
        actions, self._actions = self._actions, []
        return actions

    def tick(self, elapsed: float) -> None:
        """Time has passed: charge it to whoever holds the others up."""
        self._changed |= any(member.asking for member in self.members)
        waiting = {m for m in self.in_step for r in m.reading if r.waiting_since is not None}
        for member in self.blockers() if waiting else ():
            if not waiting - {member}:
                continue
            member.stalled += elapsed
            verdict, text = stalls.verdict(member, waiting - {member}, self.rules.max_stall)
            if verdict == "move on":
                member.place = member.borrowed = None
                self._changed = True
                if text:
                    self.warn(member, text)
            elif verdict == "drop job":
                self._drop_job(member)
            elif verdict == "drop":
                self._actions.append(Notice([], text))
                self._dismiss(member, "dropped", text)

    def blockers(self) -> list[Member]:
        """The members for whom the producer is standing still."""
        fills = isinstance(self._task, Task)
        if fills or self.failure or self.window.exhausted or self._filling.has_room():
            return []
        return [member for member in self.in_step if member.holds(self.window.oldest)]

    def gate_of(self, member: Member) -> Gate | None:
        """The closed gate that `member` stands at, if any."""
        return self._gates.before(member)

    def warn(self, member: Member, text: str) -> None:
        self._actions.append(Notice([reader.id for reader in member.readers.values()], text))

    @property
    def finished(self) -> bool:
        """Whether someone has had all the passes, and no one attached has any left."""
        drained = self.window.exhausted and self.window.frontier >= self.window.head
        return (
            not self._kept_open
            and (self.someone_done or drained)
            and not any(member.reading or self._has_pass(member) for member in self.members)
        )

    def _let_go(self, reader: Reader, mark: Mark) -> None:
        while reader.kept and reader.kept[0].mark < mark:
            self.window.spares.drop(reader.kept.pop(0).slot)

    def _has_pass(self, member: Member) -> bool:
        return endings.has_pass(self.window, member, self.rules.epochs)

    def _passes_left(self, member: Member) -> float:
        return endings.passes_left(self.window, member, self.rules.epochs)

    def _give_queue(self, member: Member) -> None:
        if self._ready and member.terms.own_pace:
            made, terms = self.window.traits.batch_size, member.terms
            per_step = -(-(terms.step_size or made) * terms.world_size // made)
            member.queue = self.pacer.join(per_step, self._passes_left(member))
            self.pacer.feed(member.queue)

    def _window_fills(self) -> bool:
        """Whether the window wants a batch. It reads ahead for all but own-pace members."""
        if self.window.exhausted or (self.members and not self.in_step):
            return False
        return self._filling.has_room() and self._filling.is_wanted(self.window.head)

    def _start_passes(self, now: float) -> None:
        asking = [member for member in self.members if not member.reading and member.asking]
        self._actions += self._gates.update(asking, now)
        if not asking:
            return
        # A resumed trainer goes first, since it can only move a stream that no one is on. So does
        # the earliest of them, since the others can wait for their places and it cannot.
        asking.sort(key=lambda m: (0, m.resume.position) if m.resume else (1, (START, 0)))
        is_owed = False  # Someone waits for its turn, so the window's readers start no more passes.
        for member in sorted(asking, key=lambda m: not (m.resume and m.resume.rejoins)):
            rejoins = member.resume is not None and member.resume.rejoins
            if self.gate_of(member) is None and (rejoins or member.queue or not is_owed):
                is_owed |= not self._start(member)
            elif is_owed and member.place and member in self.blockers():
                member.place, member.borrowed, self._changed = None, None, True
                self.warn(member, rejoining.MOVED)

    def _start(self, member: Member) -> bool:
        """Begin its pass or send it away, unless it has to wait for its turn."""
        others = [other for other in self.in_step if other is not member]
        rejoins = member.resume is not None and member.resume.rejoins
        placed = [other for other in others if other.place]
        plan: joining.Plan | str
        if member.queue is not None:
            plan = own_pace.plan(self.pacer, self.window, member, self._passes_left(member))
        else:
            plan = (rejoining if rejoins else joining).plan(self.window, member, others)
        for other in (other for other in placed if other.place is None):
            self.warn(other, rejoining.MOVED)
        if plan == "wait":
            return False
        if isinstance(plan, str) or (rejoins and not plan.resumed):
            self._dismiss(member, "lost", rejoining.OUT_OF_REACH)
            return True
        if plan.partial and (self.window.exhausted or member.terms.join == "epoch"):
            self._dismiss(member, "ended", ONE_SHOT)
            return True
        member.until, member.place, member.floor = plan.until, None, plan.position
        member.whole, member.resume, member.stalled = True, None, 0.0
        member.started += 1
        for reader in member.readers.values():
            reader.phase, reader.waiting_since = Phase.READING, None
            reader.cursor = reader.sent = plan.position[0]
            member.reading.append(reader)
            self._actions.append(
                Start(reader.id, plan.position, plan.until, plan.resumed, plan.partial)
            )
        holding = [m for m in self.in_step if member.terms.skip or not m.terms.skip]
        if self.window.traits.indexed and (why := joining.why_far(self.window, member, holding)):
            self.warn(member, f"{member.label} waits for {why}.")
        return True

    def _send_away(self) -> None:
        """Dismiss those who wait for what will never come."""
        window = self.window
        is_over = self.failure or window.exhausted
        for member in list(self.members):
            queue = member.queue
            if member.reading and not (is_over or queue or member.missing):
                continue
            starved = is_over and endings.is_starved(window, member)
            if self.failure and (starved or (queue is None and window.head == START)):
                self._dismiss(member, "failed", self.failure)
            elif queue is not None and self.pacer.astray(queue):
                self._dismiss(member, "dropped", own_pace.ASTRAY)
            elif window.exhausted and starved:
                self._dismiss(member, "ended", ONE_SHOT)
            elif member.missing:
                if not member.reading or any(r.cursor > member.floor[0] for r in member.reading):
                    self._drop_job(member)
            elif member.asking and not self._has_pass(member):
                self.someone_done = True
                text = f"It serves each trainer {self.rules.epochs} passes (epochs)."
                self._dismiss(member, "ended", ONE_SHOT if window.exhausted else text)

    def _drop_job(self, member: Member) -> None:
        text = f"{member.label} lost {member.missing}, so its other ranks cannot go on."
        self._dismiss(member, "dropped" if self._has_pass(member) else "ended", text)

    def _dismiss(self, member: Member, ending: Ending, text: str) -> None:
        # Unlike a reader that left, these are alive and may read what they were told of.
        entries = (member.queue or self.window).entries
        for reader in member.reading:
            told = [*between(entries, reader.cursor, reader.sent), *reader.kept]
            self.window.spoil(entry.slot for entry in told)
            reader.phase = Phase.IDLE
        member.reading.clear()
        for reader in list(member.readers.values()):
            self.detach(reader.id)
            self._actions.append(Dismiss(reader.id, ending, text))
