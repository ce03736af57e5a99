"""Random histories with trainers at their own pace, behind a source that reads ahead."""

import dataclasses
import zlib
from collections import Counter, deque

import numpy as np
from histories import History, require

from gensocket._schedule.members import Deliver, Had, Resume, Terms
from gensocket._schedule.queues import Errand
from gensocket._schedule.scheduler import Rules, Scheduler
from gensocket._schedule.window import Traits
from gensocket._source.order import epoch_size


class Lanes:
    """The source's iterators beside the window's. Each reads `ahead` requests ahead."""

    def __init__(self, scheduler, order, ahead):
        self.scheduler, self.order, self.ahead = scheduler, order, ahead
        self.asked = {}

    def make(self, lane):
        """The next batch's samples, or `None`."""
        traits, order = self.scheduler.window.traits, self.order.uncut(lane.epoch)
        if not traits.indexed:
            return self.order.batch(lane.number, order) or None
        asked = self.asked.setdefault(lane, deque())
        while len(asked) <= self.ahead and (entry := self.scheduler.pacer.draw(lane, order)):
            number = entry.mark[1]
            asked.append(entry.samples.tolist() if traits.cuts else self.order.batch(number, order))
        return asked.popleft() if asked else None


class OwnPaceHistory(History):
    checked_task = None

    def describe(self):
        source, traits = self.source, super().describe()
        size = epoch_size(source) or 0
        self.lanes = Lanes(self.scheduler, self.order, self.rng.choice([0, 0, 1, 5]))
        self.had, self.own_passes, self.own_resumes, self.most_queues = Counter(), 0, 0, 0
        return dataclasses.replace(
            traits,
            samples=source.size or 0,
            size=size,
            batches=-(-size // source.batch_size) if traits.indexed else 0,
            batch_size=source.batch_size,
            seeks=not traits.indexed and self.rng.random() < 0.5,
            no_own_pace="one-shot" * traits.one_shot,
        )

    def terms(self, saved, may_skip):
        terms = super().terms(saved, may_skip)
        needs_it = saved is not None and saved[0].had is not None
        if needs_it or (not self.traits.one_shot and self.rng.random() < 0.65):
            return dataclasses.replace(terms, own_pace=True, skip=False, join="auto")
        return terms

    def produce(self):
        if not isinstance(errand := self.task, Errand):
            return super().produce()
        self.task, samples = None, self.lanes.make(errand.lane)
        cell = self.cells[errand.slot]
        cell.samples, is_end = samples, samples is None
        payload = (cell, samples, errand.lane.epoch)
        self.scheduler.made(errand, payload, last=is_end, empty=is_end or not errand.is_wanted)
        return True

    def advance(self):
        scheduler = self.scheduler
        has_changed = scheduler._changed or scheduler._task is not self.checked_task
        super().advance()
        if not has_changed:  # Releases alone can break none of these.
            return
        self.checked_task = scheduler._task
        for member in scheduler.members:
            if member.queue is None:
                continue
            most = member.queue.high + self.lanes.ahead + 1
            require(len(member.queue.entries) <= most, "a queue without bound")
            if member.reading and not member.queue.entries:
                require(scheduler.making or scheduler.has_task(), "it waits for another trainer")
        require(not any(m.terms.own_pace for m in scheduler.blockers()), "it holds others up")
        self.most_queues = max(self.most_queues, len(scheduler.pacer.queues))
        each = self.rules.slots + self.lanes.ahead + 2
        most = 2 * self.rules.slots + 2 + self.most_queues * each
        require(scheduler.window.spares.count <= most, "slots without bound")

    def kill(self, rank):
        if not (rank.job.terms.own_pace and self.traits.cuts):
            return super().kill(rank)
        self.leave(rank)
        rank.job.broken = True
        if rank.state == "reading" and rank.steps and rank.start.until:
            bits = zlib.compress(np.packbits(np.isin(range(self.source.size), rank.samples)))
            resume = Resume((rank.mark, 0), rank.start.until, (), 0, Had(bits, rank.epoch))
            self.join((resume, rank.samples, rank.newest))

    def read(self, rank, entry, attached):
        if entry.payload and rank.job.terms.own_pace:
            _, samples, rank.epoch = entry.payload
            if self.traits.cuts:
                require(list(entry.samples) == samples, "the wrong indices")
                is_full = len(samples) == self.source.batch_size
                require(is_full or entry.last or rank.start.resumed, "a short batch in mid-pass")
                self.had.update(made := [(rank.id, rank.epoch, sample) for sample in samples])
                require(all(self.had[one] == 1 for one in made), "the same random numbers twice")
            else:
                expected = self.order.batch(entry.mark[1], self.order.uncut(entry.mark[0]))
                require(samples == expected, "out of order")
            self.own_passes += entry.last
            self.own_resumes += entry.last and rank.start.resumed
        super().read(rank, entry, attached)


def samples_made(order, size, batch_size, step_times, ahead, passes=30):
    """Trainers with these step times, behind an instant producer.

    Returns the samples made, against those that the fastest used.
    """
    scheduler, batches = Scheduler(Rules(slots=8)), -(-size // batch_size)
    scheduler.ready(Traits(True, True, False, False, True, size, size, batches, batch_size))
    lanes, inboxes = Lanes(scheduler, order, ahead), [deque() for _ in step_times]
    for id in range(len(step_times)):
        scheduler.attach(id, "trainer", Terms(own_pace=True))
        scheduler.ask(id, 0)
    made, used, due = 0, [0] * len(step_times), [0.0] * len(step_times)
    while max(used) < passes * size:
        while scheduler.has_task():
            samples = lanes.make((errand := scheduler.task()).lane)
            scheduler.made(errand, samples, last=False, empty=samples is None)
            made += len(samples or ())
        for action in scheduler.advance(0):
            if isinstance(action, Deliver):
                inboxes[action.reader].extend(action.entries)
        id = due.index(min(due))
        entry, due[id] = inboxes[id].popleft(), due[id] + step_times[id]
        used[id] += len(entry.payload)
        scheduler.release(id, entry.after, 0)
        if entry.last:
            scheduler.stop(id, (entry.after, 0), True)
            scheduler.ask(id, 0)
    return made / max(used)
