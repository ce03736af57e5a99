"""Random histories for the pure scheduler: a model source, and jobs that check all they get."""

import random
from collections import Counter, deque

import numpy as np

from gensocket._client.tracker import Tracker
from gensocket._schedule.jobs import Deliver, Dismiss, ReadOptions, Start
from gensocket._schedule.position import Position, SourceSpec
from gensocket._schedule.scheduler import Rules, Scheduler
from gensocket._schedule.slots import Batch
from gensocket._wire.protocol import Record

KINDS = ("shuffled", "shuffled", "in order", "endless", "sequential", "one-shot")


class Violation(Exception):
    pass


def check(condition, what):
    if not condition:
        raise Violation(what)


class Source:
    """It reads `depth` draws ahead. A sequential one ends with a marker, and cannot seek."""

    def __init__(self, kind, size, batch_size, depth, seeded):
        endless, indexed = kind == "endless", kind not in ("sequential", "one-shot")
        self.size, self.step, self.depth = 10**9 if endless else size, batch_size, depth
        self.spec = SourceSpec(
            indexed=indexed,
            seeks=indexed,
            repeats=indexed,
            endless=endless,
            one_shot=kind == "one-shot",
            draws=kind == "shuffled",
            samples=size * (not endless),
            size=size * (not endless),
            batches=-(-size // batch_size) * (indexed and not endless),
            batch_size=batch_size,
            seeded=seeded and kind != "one-shot",
        )
        self.made = 0
        self.run, self.asked = None, deque()

    def order(self, epoch):
        return np.random.default_rng(epoch).permutation(self.size)

    def samples(self, id):
        span = range(id[1] * self.step, min((id[1] + 1) * self.step, self.size))
        return self.order(id[0])[span] if self.spec.draws else np.array(span, np.int64)

    def make(self, task, scheduler, rng):
        if task.is_drawn:
            self.asked = self.asked if self.run == task.id else deque()
            self.run, order = task.id, self.order(task.id[0])
            while len(self.asked) < self.depth and (one := scheduler.supply.draw(task.id, order)):
                self.asked.append(one.samples)
            return self.asked and Batch(task.id, payload=self.asked.popleft().tolist())
        (epoch, number), samples = task.id, self.samples(task.id)
        if self.spec.indexed:
            batch = Batch(task.id, number + 1 == self.spec.batches, samples=samples)
        elif rng.random() < 0.2:
            return None  # It is making its way there.
        else:
            before = number and hash((epoch, number)) % 2**32
            batch = Batch(task.id, not len(samples), before, hash((epoch, number + 1)) % 2**32)
        batch.payload = samples.tolist() or None
        return batch


class Job:
    """Its ranks read the same batches, each at its own speed. The first keeps the position."""

    def __init__(self, ids, options, fixed):
        self.ids, self.options, self.fixed = ids, options, fixed
        self.position, self.is_foreign, self.passes = Position(), False, 0
        self.got = []
        """The samples of its pass, which it takes along when it resumes."""
        self.reset()

    def reset(self):
        self.phase = dict.fromkeys(self.ids, "idle")
        self.told = {id: deque() for id in self.ids}
        self.next, self.steps = {}, {}


class History:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        shape = rng.randint(5, 60), rng.randint(1, 6), rng.choice([1, 1, 3, 9]), rng.random() < 0.5
        self.source = Source(rng.choice(KINDS), *shape)
        self.spec = self.source.spec
        self.rules = Rules(rng.choice([1, 2, 4, 8]), max_stall=rng.choice([None, None, 1]))
        self.jobs, self.saved, self.counts = [], [], Counter()
        self.ids = iter(range(10**6))
        self.serve()

    def serve(self):
        self.scheduler, self.memory, self.source.run = Scheduler(self.rules), {}, None
        self.scheduler.ready(self.spec)

    def run(self):
        events = [self.produce, self.read, self.join, self.leave, self.tick, self.restart]
        for event in self.rng.choices(events, [30, 60, 3, 1, 4, 0.3], k=400):
            event()
            self.advance()
        # With everyone willing and no one timed out, each gets on.
        before = {job: self.counts[job] for job in self.jobs}
        for _ in range(1000):
            if all(self.counts[job] > before[job] + 3 for job in self.jobs):
                return self
            self.produce()
            for job in list(self.jobs):
                for id in job.ids:
                    self.step(job, id, may_break=False)
                    self.advance()
        raise Violation("deadlock")

    def produce(self):
        scheduler = self.scheduler
        if (task := scheduler.task) is None:
            if (task := scheduler.take_task()) and task.replace:
                self.memory.pop(task.slot, None)
            if task:
                self.memory.setdefault(task.slot, [None])[0] = None
            return
        batch = self.source.make(task, scheduler, self.rng) or None
        self.memory[task.slot][0] = batch and batch.payload
        self.source.made += bool(batch)
        scheduler.made(batch)

    def join(self):
        rng, spec = self.rng, self.spec
        if len(self.jobs) > 5:
            return
        on_lag = rng.choice(["wait", "wait", "wait", "skip", "own_pace"])
        ids = [next(self.ids) for _ in range(rng.choice([1, 1, 2]))]
        options = ReadOptions(
            on_lag="wait" if spec.one_shot and on_lag == "own_pace" else on_lag,
            join=rng.choice(["auto", "auto", "epoch"]) if not spec.one_shot else "now",
            grace=rng.choice([0, 2, 60]),
            steps=rng.choice([None, None, 4]) if not spec.endless else 5,
            job=str(ids),
            world_size=len(ids),
        )
        job = Job(ids, options, not spec.one_shot and on_lag != "skip" and rng.random() < 0.5)
        if self.saved and rng.random() < 0.5:
            old = self.saved.pop()
            job = Job(old.ids, old.options, old.fixed)
            job.position, job.got, job.is_foreign = old.position, old.got, True
            self.counts["resumes"] += 1
        self.attach(job)
        self.jobs.append(job)

    def attach(self, job):
        for number, id in enumerate(job.ids):
            self.scheduler.attach(id, str(id), job.options, number)

    def leave(self):
        if self.jobs:
            job = self.jobs.pop(self.rng.randrange(len(self.jobs)))
            self.scheduler.detach(job.ids[0])
            self.advance()
            for id in job.ids[1:]:
                if id in self.scheduler.ranks:
                    self.scheduler.detach(id)
            self.saved += [job] * (job.options.on_lag != "skip" and not self.spec.one_shot)

    def tick(self):
        self.scheduler.tick(1.0)

    def restart(self):
        self.serve()
        for job in self.jobs:
            job.reset()
            job.is_foreign = True
            self.attach(job)

    def read(self):
        if self.jobs:
            job = self.rng.choice(self.jobs)
            self.step(job, self.rng.choice(job.ids), may_break=len(job.ids) == 1)

    def step(self, job, id, may_break):
        scheduler, flows = self.scheduler, job.options.steps is not None
        if job.phase[id] == "idle":
            job.exact = job.fixed or (job.is_foreign and not job.position.begins_epoch)
            job.phase[id] = "asking"
            return scheduler.ask(id, 0, job.position, job.exact, job.passes)
        if job.phase[id] == "asking":
            return
        if not job.told[id]:
            return scheduler.release(id, job.next[id], 0, waiting=True)
        entry, memory = job.told[id].popleft()
        samples = entry.batch.payload or []
        check(not samples or (memory and memory[0] is samples), "slot reused")
        may_gap = job.options.on_lag == "skip" or (self.spec.endless and not job.exact)
        check(entry.id == job.next[id] or (may_gap and entry.id > job.next[id]), "gap")
        if id == job.ids[0] and entry.id[0] > job.next[id][0]:
            job.got = [None]
        job.next[id], job.steps[id] = entry.after, job.steps[id] + 1
        if id == job.ids[0]:
            self.take(job, entry, samples)
        scheduler.release(id, entry.after, 0)
        is_over = job.steps[id] == job.options.steps if flows else entry.last
        if is_over or (may_break and self.rng.random() < 0.03):
            then = entry.after if flows or self.spec.one_shot else (entry.id[0] + 1, 0)
            scheduler.stop(id, entry.after, then, is_over, None)
            job.phase[id] = "idle"
            job.told[id].clear()
            if id == job.ids[0] and then != entry.after:
                job.position, job.got = Position(then), []

    def take(self, job, entry, samples):
        self.counts[job] += 1
        if job.fixed:
            check(samples == self.source.samples(entry.id).tolist(), "not a lone job's batch")
        indices = np.array(samples, np.int64).tobytes()
        job.tracker.read.append(
            Record(entry.id, entry.last, entry.before, entry.checksum, 0, samples=indices)
        )
        job.tracker.reach(entry.after, 0)
        job.position, job.is_foreign = job.tracker.handed(), False
        job.got += samples
        check(len(set(job.got) - {None}) == len(job.got) - (None in job.got), "sample repeated")
        if entry.last:
            if job.options.on_lag != "skip" and None not in job.got:
                check(len(job.got) == self.source.size, "short pass")
                self.counts["fixed passes" if job.fixed else "other passes"] += 1
            job.got = []

    def advance(self):
        owners = {id: job for job in self.jobs for id in job.ids}
        groups = set(self.scheduler.groups)
        for action in self.scheduler.advance(0):
            match action:
                case Start(id, moved_to):
                    self.start(owners[id], id, action)
                    check(moved_to is None or not owners[id].exact, "an exact job was moved")
                case Deliver(ids, entries):
                    for id in (
                        id for id in ids if id in owners and owners[id].phase[id] == "reading"
                    ):
                        owners[id].told[id] += ((e, self.memory.get(e.batch.slot)) for e in entries)
                case Dismiss(id, ending) if owners.get(id) in self.jobs:
                    job = owners[id]
                    check(ending == "dropped" or self.spec.one_shot, f"a job was {ending}")
                    self.jobs.remove(job)
                    self.counts[ending] += 1
                    self.dropped = job.told[id]
        for entry, memory in getattr(self, "dropped", ()):  # It may still read these.
            check(not entry.batch.payload or memory[0] is entry.batch.payload, "slot reused")
        self.counts["merges"] += any(g.taken and not g.jobs for g in groups) and len(groups) > 1
        for group in self.scheduler.groups:
            most = len(owners) * self.rules.slots + self.rules.slots + self.source.depth + 1
            check(len(group.entries) <= most, "a group grew")
        held = sum(len(group.entries) for group in self.scheduler.groups)
        check(len(self.scheduler.slots.held) <= held + len(self.scheduler.ranks), "a slot leaked")

    def start(self, job, id, action):
        job.phase[id], job.steps[id] = "reading", 0
        job.next[id] = start = action.moved_to or job.position.batch
        if id == job.ids[0]:
            job.tracker = Tracker(job.position, action, self.spec.samples)
            if action.moved_to:
                is_short = start[1] > 0
                check(
                    not is_short
                    or job.options.steps
                    or job.options.join == "now"
                    or job.options.on_lag == "skip",
                    "short pass",
                )
                job.position, job.got = job.tracker.handed(), [None] * is_short
