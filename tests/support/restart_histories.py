"""Random histories in which the server is replaced, and trainers notice one by one."""

import dataclasses
import zlib
from collections import defaultdict

import numpy as np
from histories import Cell, require
from own_pace_histories import Lanes, OwnPaceHistory

from gensocket._client.state import lineage_at
from gensocket._schedule.members import Had, Resume, Start
from gensocket._schedule.scheduler import Scheduler
from gensocket._schedule.window import Entry


class RestartHistory(OwnPaceHistory):
    """Those who are inside a pass go on. A job's ranks do so apart, and then leave."""

    def __init__(self, seed):
        super().__init__(seed)
        self.lost, self.rejoining, self.scripts = set(), set(), {}
        self.rejoins = self.ranks_apart = self.went_back = 0
        self.may_restart = self.traits.indexed and not self.on_cluster

    def terms(self, saved, may_skip):
        terms = super().terms(saved, may_skip)
        if (saved is None or saved[0].had is None) and self.rng.random() < 0.5:
            return dataclasses.replace(terms, own_pace=False)
        return terms

    def pass_time(self, seconds):
        super().pass_time(seconds)
        if seconds and self.may_restart and self.rng.random() < 0.3:
            self.restart()

    def advance(self):
        placed = [m for m in self.scheduler.members if m.place] if self.rejoining else []
        before = [(member, member.started) for member in placed]
        super().advance()
        for member, started in before:  # It may lose its place to one that rejoins.
            if member.place is None or member.started > started:
                for reader in member.readers.values():
                    self.ranks[reader.id].job.lapsed.add(started)

    def restart(self):
        for job in dict.fromkeys(rank.job for rank in self.ranks.values()):
            if not self.can_go_on(job):
                for rank in job.ranks:
                    self.ranks.pop(rank.id, None)
                continue
            if len(job.ranks) > 1:
                job.goal = len(job.ranks[0].passes) + 1
            for rank in job.ranks:
                told = [entry for entry in rank.inbox if isinstance(entry, Entry)]
                rank.lineages |= {entry.mark[0]: entry.lineage for entry in told}
            # What the ledger holds: all that any rank was told of.
            if len(job.ranks) > 1 and job.ranks[0].id not in self.scripts:
                for rank in job.ranks:
                    script = [(e.mark, tuple(map(int, e.samples))) for e in rank.inbox]
                    self.scripts[rank.id] = script
                    for mate in job.ranks:
                        rank.lineages |= mate.lineages
            for rank in job.ranks:
                rank.inbox.clear()
                self.lost.add(rank.id)
        self.scheduler, self.cells = Scheduler(self.rules), defaultdict(Cell)
        self.scheduler.ready(self.traits)
        self.lanes = Lanes(self.scheduler, self.order, self.lanes.ahead)
        self.task = self.opened = None
        self.rejoining.clear()

    def can_go_on(self, job):
        return not (job.terms.skip or job.terms.steps or job.broken) and all(
            rank.state == "reading"
            and (rank.id in self.scheduler.readers or rank.id in self.lost)
            and len(rank.passes) == len(job.ranks[0].passes)
            for rank in job.ranks
        )

    def kill(self, rank):
        if rank.id not in self.scripts:
            super().kill(rank)

    def step(self, rank):
        if rank.id in self.lost:
            self.rejoin(rank)
            return True
        if rank.id in self.rejoining and not rank.inbox:
            return False
        return super().step(rank)

    def rejoin(self, rank):
        self.lost.remove(rank.id)
        self.rejoining.add(rank.id)
        terms, mark, until, had = rank.job.terms, rank.mark, rank.start.until, None
        if terms.own_pace and self.traits.cuts:
            bits = zlib.compress(np.packbits(np.isin(range(self.source.size), rank.samples)))
            had = Had(bits, rank.epoch + (not rank.samples))
        if (script := self.scripts.get(rank.id)) is not None:
            script = tuple(batch for batch in script if batch[0] >= mark)
        known = rank.lineages
        if rank.job.saved and not rank.passes and rank.start.resumed:
            known = {rank.job.saved[0].position[0][0]: rank.job.saved[0].lineage} | known
        passes = sum(done for done, _ in rank.passes)
        lineage, later = lineage_at(mark, until, known), known.get(mark[0] + 1)
        rank.borrowed = None
        self.had = type(self.had)({key: n for key, n in self.had.items() if key[0] != rank.id})
        self.scheduler.attach(rank.id, "", dataclasses.replace(terms, job=None, world_size=1))
        resume = Resume((mark, 0), until, lineage, passes, had, True, later, script)
        self.scheduler.ask(rank.id, self.now, resume)
        self.ranks_apart += script is not None

    def begin(self, rank, start: Start):
        if rank.id not in self.rejoining:
            return super().begin(rank, start)
        self.rejoining.remove(rank.id)
        require((start.position, start.until) == ((rank.mark, 0), rank.start.until), "elsewhere")
        self.rejoins += 1
        self.went_back += any(reader.kept for reader in self.scheduler.readers.values())
