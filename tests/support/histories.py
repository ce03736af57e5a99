"""A model of a stream around the real scheduler, driven through one seeded random history.

Messages to readers wait in queues, the producer takes its time, and slots are cells that really
get overwritten, so a wrong decision shows as a wrong sample or as a stream that stands still.
"""

import itertools
import random
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from gensocket import Producer
from gensocket._client.state import lineage_at
from gensocket._schedule.members import Deliver, Dismiss, Resume, Start, Terms
from gensocket._schedule.scheduler import Rules, Scheduler
from gensocket._schedule.window import Traits
from gensocket._source.order import Order, epoch_size


class Violation(AssertionError):
    pass


def require(condition, rule):
    if not condition:
        raise Violation(rule)


@dataclass(eq=False)
class Cell:
    samples: list | None = None


@dataclass(eq=False)
class Rank:
    id: int
    job: "Job"
    inbox: deque = field(default_factory=deque)
    state: str = "idle"
    start: Start | None = None
    mark: tuple = (0, 0)
    samples: list = field(default_factory=list)
    lineages: dict = field(default_factory=dict)
    steps: int = 0
    passes: list = field(default_factory=list)
    borrowed: tuple | None = None
    newest: int = -1
    epoch: int = 0


@dataclass(eq=False)
class Job:
    terms: Terms
    goal: int
    borrows: bool
    breaks: dict
    """After how many steps some passes are abandoned."""
    ranks: list = field(default_factory=list)
    saved: tuple | None = None
    broken: bool = False
    lapsed: set = field(default_factory=set)
    """The passes before which its own grace ran out."""


class History:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.kind = rng.choice(["shuffled"] * 4 + ["ordered", "unsized", "endless", "one-shot"])
        source = self.source = Producer()
        source.batch_size = rng.randint(1, 5)
        source.size = None if self.kind == "endless" else rng.randint(5, 40)
        source.shuffle = self.kind == "shuffled"
        source.drop_last = rng.random() < 0.2
        self.order = Order(source, seed, lambda epoch: _shuffle(seed, epoch, source.size))
        self.rules = Rules(
            slots=rng.randint(1, 6),
            epochs=rng.choice([None, None, 1, 3]),
            min_consumers=rng.choice([1, 1, 2]),
            start_timeout=2,
            max_stall=rng.choice([None, None, 3]),
            rewind=rng.random() < 0.2,
        )
        self.scheduler = Scheduler(self.rules)
        self.traits = self.describe()
        self.ranks = {}
        self.skipped_to = None
        self.on_cluster = self.traits.indexed and not self.rules.rewind and seed % 4 == 0
        self.scheduler.keep_open(self.on_cluster)
        if self.on_cluster and rng.random() < 0.3:
            self.skip()
        self.scheduler.ready(self.traits)
        self.cells = defaultdict(Cell)
        self.ids = itertools.count()
        self.task = self.opened = self.requests = None
        self.now = 0.0
        self.whole_passes = self.cut_passes = self.resumed_passes = self.far_resumes = 0

    def describe(self):
        return Traits(
            indexed=self.kind in ("shuffled", "ordered", "endless"),
            cuts=self.source.shuffle and self.rng.random() < 0.9,
            endless=self.kind == "endless",
            one_shot=self.kind == "one-shot",
        )

    def run(self):
        rng = self.rng
        for _ in range(rng.randint(50, 400)):
            if self.on_cluster and rng.random() < (0.03 if self.ranks else 0.5):
                rng.choice([self.open_gate, self.skip_while_serving])()
            roll, ranks = rng.random(), list(self.ranks.values())
            if roll < 0.03 or not ranks:
                self.join()
            elif roll < 0.04:
                self.kill(rng.choice(ranks))
            elif roll < 0.05:
                self.join_from_elsewhere()
            elif roll < 0.09:
                self.pass_time(1.0)
            elif roll < 0.4:
                self.produce()
            else:  # Early joiners are the fast ones.
                self.step(ranks[min(rng.randrange(len(ranks)), rng.randrange(len(ranks)))])
            self.advance()
        self.drain()
        return self

    def drain(self):
        """With everyone taking turns, all must finish, and without help from grace."""
        self.now += 10
        idle = 0
        for _ in range(20_000):
            if not self.ranks:
                return
            self.pass_time(0.0)
            moves = [self.produce()]
            for rank in list(self.ranks.values()):
                if moves[-1] or self.scheduler._changed:
                    self.advance()
                moves.append(rank.id in self.ranks and self.step(rank))
            self.advance()
            idle = 0 if any(moves) else idle + 1
            self.now += 1
            require(idle < 6, "deadlock")
        raise Violation("deadlock")

    def open_gate(self):
        self.scheduler.open_gate()
        self.advance()
        require(not any(member.asking for member in self.scheduler.members), "held at the gate")

    def skip(self):
        """The other machines have gone ahead."""
        (epoch, number), by = self.scheduler.window.head, self.rng.randint(1, 3)
        mark = (0, number + by) if self.traits.endless else (epoch + by, 0)
        self.scheduler.skip_to(mark)
        if not self.scheduler.members:
            self.skipped_to = mark

    def skip_while_serving(self):
        self.skip()
        require(self.scheduler.members or not self.scheduler.has_task(), "made for no one")

    def pass_time(self, seconds):
        self.now += seconds
        placed = [member for member in self.scheduler.members if member.place]
        self.scheduler.tick(seconds)
        for member in placed:
            if member.place is None and member in self.scheduler.members:
                require(member.stalled >= member.terms.grace, "a gap: a place was lost early")
                job = self.ranks[next(iter(member.readers.values())).id].job
                job.lapsed.add(member.started)

    def advance(self):
        require(not (self.on_cluster and self.scheduler.finished), "closed before the others")
        for action in self.scheduler.advance(self.now):
            reader = self.scheduler.readers.get(getattr(action, "reader", None))
            if isinstance(action, Start) and self.skipped_to and not reader.member.queue:
                require(action.resumed or action.position[0] >= self.skipped_to, "started behind")
                self.skipped_to = None
            if isinstance(action, (Start, Deliver, Dismiss)) and action.reader in self.ranks:
                items = action.entries if isinstance(action, Deliver) else [action]
                self.ranks[action.reader].inbox.extend(items)

    def produce(self):
        if self.task is None:
            if not self.scheduler.has_task():
                return False
            self.task = self.scheduler.task()
            if self.task.replace:
                self.cells[self.task.slot] = Cell()
            self.cells[self.task.slot].samples = None
            return True
        task, self.task = self.task, None
        epoch, number = task.mark
        if (task.generation, epoch) != self.opened:
            require(number == 0 or self.traits.indexed, "a sequential source was asked to seek")
            require(self.opened is None or not self.traits.one_shot, "one-shot source reopened")
            if self.opened is None or task.generation != self.opened[0]:
                self.order.forget()
            self.requests = self.order.requests(epoch, number, task.lineage)
            self.opened = task.generation, epoch
        samples = next(self.requests, None)
        cell = self.cells[task.slot]
        cell.samples = samples
        sized = self.traits.indexed and not self.traits.endless
        last = sized and (number + 1) * self.source.batch_size >= epoch_size(self.source)
        empty = samples is None
        payload = None if empty else (cell, samples, epoch)
        self.scheduler.made(task, payload, last=last or empty, empty=empty, samples=samples or ())
        return True

    def join_from_elsewhere(self):
        """A trainer resumes from another run's checkpoint, behind this stream or far ahead."""
        if self.traits.endless:
            number = self.rng.randint(1, self.scheduler.window.head[1] + 40)
            self.far_resumes += number > self.scheduler.window.head[1] + self.rules.slots
            resume = Resume(((0, number), 0), None, (), 0)
            self.join((resume, [], number * self.source.batch_size - 1), may_skip=True)
        elif self.traits.indexed and self.rules.epochs is None:
            epoch = self.rng.randint(0, self.scheduler.window.head[0] + 3)
            self.join((Resume(((epoch, 0), 0), (epoch + 1, 0), (), 0), [], -1), may_skip=True)

    def terms(self, saved, may_skip):
        rng = self.rng
        world_size = rng.choice([1, 1, 1, 2, 3])
        skip = (saved is None or may_skip) and rng.random() < 0.15
        return Terms(
            join=rng.choice(["auto"] * 4 + ["epoch", "now"]),
            skip=skip,
            grace=rng.choice([0, 2, 60]),
            steps=rng.randint(1, 9) if self.traits.endless or rng.random() < 0.1 else None,
            job=f"job{next(self.ids)}" if world_size > 1 else None,
            world_size=world_size,
        )

    def join(self, saved=None, may_skip=False):
        rng, terms = self.rng, self.terms(saved, may_skip)
        world_size = terms.world_size
        breaks = {n: rng.randint(1, 6) for n in range(6) if rng.random() < 0.25}
        borrows = world_size == 1 and not terms.skip and rng.random() < 0.25
        job = Job(terms, rng.randint(1, 5), borrows, breaks)
        if saved is not None and (terms.steps is None) == (saved[0].until is not None):
            job.saved = saved
        for number in range(world_size):
            rank = Rank(next(self.ids), job)
            job.ranks.append(rank)
            self.ranks[rank.id] = rank
            self.scheduler.attach(rank.id, "trainer", terms, number)

    def kill(self, rank):
        self.leave(rank)
        rank.job.broken = True
        if rank.state == "reading" and rank.steps and self.traits.indexed and self.whole(rank):
            until = rank.start.until
            resume = Resume((rank.mark, 0), until, lineage_at(rank.mark, until, rank.lineages), 0)
            self.join((resume, rank.samples, rank.newest))

    def leave(self, rank):
        del self.ranks[rank.id]
        if rank.id in self.scheduler.readers:
            self.scheduler.detach(rank.id)

    def whole(self, rank):
        terms = rank.job.terms
        return not (terms.skip or terms.join == "now" or rank.start.partial)

    def step(self, rank):
        """Do the rank's next thing. Returns whether it could."""
        job, attached = rank.job, rank.id in self.scheduler.readers
        if rank.borrowed:
            require(rank.borrowed[0].samples is rank.borrowed[1], "slot reused while held")
            rank.borrowed = None
            if rank.state == "reading" and attached:
                self.scheduler.release(rank.id, rank.mark, self.now)
        if rank.inbox and isinstance(rank.inbox[0], Dismiss):
            ending = rank.inbox[0].ending
            fair = job.broken or self.rules.max_stall or len(job.ranks) > 1
            require(ending != "dropped" or fair, "dropped for no reason")
            spent = self.rules.epochs and sum(done for done, _ in rank.passes) >= self.rules.epochs
            require(ending != "ended" or spent or self.traits.one_shot or fair, "ended early")
            self.leave(rank)
        elif rank.state == "idle":
            rank.inbox = deque(item for item in rank.inbox if isinstance(item, Dismiss))
            if len(rank.passes) == job.goal:
                self.leave(rank)
            elif attached:
                rank.state = "asking"
                resume = job.saved[0] if job.saved and not rank.passes else None
                self.scheduler.ask(rank.id, self.now, resume)
        elif not rank.inbox:
            if rank.state == "reading" and attached and not self.is_known_to_wait(rank):
                self.scheduler.release(rank.id, rank.mark, self.now, waiting=True)
            return False
        elif isinstance(rank.inbox[0], Start):
            self.begin(rank, rank.inbox.popleft())
        elif self.in_step(rank):
            self.read(rank, rank.inbox.popleft(), attached)
        else:
            return False
        return True

    def is_known_to_wait(self, rank):
        """A trainer says so once."""
        reader = self.scheduler.readers[rank.id]
        return reader.waiting_since is not None and reader.cursor == rank.mark

    def in_step(self, rank):
        """Ranks wait for each other at every step, and for ever if one has died."""
        if rank.id not in self.scheduler.readers:
            return True
        done = (len(rank.passes), rank.steps)
        return all((len(mate.passes), mate.steps) >= done for mate in rank.job.ranks)

    def begin(self, rank, start):
        job = rank.job
        if job.terms.steps and rank.passes and not job.terms.skip:
            moved_on = len(rank.passes) in job.lapsed
            require(moved_on or start.position[0] == rank.mark, "a gap between passes")
        rank.state, rank.start, rank.mark = "reading", start, start.position[0]
        rank.samples, rank.lineages = [], {}
        if rank.job.saved and not rank.passes:
            rank.newest = rank.job.saved[2]
            if start.resumed:
                rank.samples = list(rank.job.saved[1])

    def read(self, rank, entry, attached):
        job = rank.job
        may_jump = job.terms.own_pace and rank.start.until is None and entry.mark > rank.mark
        may_jump &= self.traits.endless or entry.mark[1] == rank.mark[1] == 0
        require(job.terms.skip or may_jump or entry.mark == rank.mark, "a gap inside a pass")
        if entry.payload:
            cell, samples, _ = entry.payload
            require(cell.samples is samples, "slot reused while held")
            rank.samples += samples
            rank.lineages[entry.mark[0]] = entry.lineage
            if self.traits.endless:
                require(samples[0] > rank.newest, "sample repeated")
                require(samples[0] == entry.mark[1] * len(samples), "a gap: the wrong batch")
                rank.newest = samples[-1]
            rank.borrowed = entry.payload if job.borrows else None
        rank.mark, rank.steps = entry.after, rank.steps + 1
        until = rank.start.until
        finished = rank.steps == job.terms.steps or (until is not None and rank.mark >= until)
        if not finished and rank.steps != job.breaks.get(len(rank.passes)):
            if attached and not rank.borrowed and (job.terms.skip or self.rng.random() < 0.7):
                self.scheduler.release(rank.id, rank.mark, self.now)
            return
        if attached:
            borrowed = entry.mark if rank.borrowed else None
            self.scheduler.stop(rank.id, (rank.mark, 0), finished, borrowed)
        self.check_pass(rank, finished)
        rank.passes.append((finished, rank.samples))
        rank.state, rank.steps = "idle", 0

    def check_pass(self, rank, finished):
        for mate in rank.job.ranks:
            if len(mate.passes) > len(rank.passes):
                require(mate.passes[len(rank.passes)][1] == rank.samples, "ranks disagree")
        if rank.start.until is None:
            return
        require(len(set(rank.samples)) == len(rank.samples), "sample repeated")
        if finished and self.whole(rank):
            require(len(rank.samples) == epoch_size(self.source), "short epoch")
            self.whole_passes += 1
            self.cut_passes += rank.start.until[1] > 0
            self.resumed_passes += rank.start.resumed


def _shuffle(seed, epoch, size):
    return np.array(random.Random(seed * 1000 + epoch).sample(range(size), size))
