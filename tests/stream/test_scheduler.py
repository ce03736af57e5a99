"""The pure scheduler: its invariants over random histories, and what sharing costs."""

import heapq
from collections import Counter

import pytest
from histories import History, Job, Source, Violation

from gensocket._schedule.any_order import Lacking
from gensocket._schedule.group import Group
from gensocket._schedule.jobs import ReadOptions
from gensocket._schedule.scheduler import Rules, Scheduler
from gensocket._schedule.slots import Slots


def test_random_histories_keep_every_rule():
    counts = Counter()
    for seed in (*range(300), 615):
        try:
            counts += History(seed).run().counts
        except Violation as violation:
            pytest.fail(f"History({seed}): {violation}")
    kinds = ("fixed passes", "other passes", "resumes", "merges", "dropped")
    assert all(counts[kind] > 10 for kind in kinds), "the histories have gone tame"


BREAKAGES = {
    "slots are not held": (Slots, "hold", lambda self, batch: None, "slot reused|deadlock"),
    "dropped ranks' slots are overwritten": (Slots, "spoil", lambda *_: None, "slot reused"),
    "any batch fits": (Lacking, "fits", lambda s, b: len(b.samples) == s.count, "repeated|grew"),
    "any group will do": (Group, "has", lambda *_: True, "gap|lone|repeat|short|deadlock"),
    "nothing is let go": (Group, "trim", lambda *_: None, "grew"),
    "the dead keep their place": (Scheduler, "detach", lambda *_: None, "deadlock|already"),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_breaking_a_rule_is_noticed(monkeypatch, name):
    owner, attribute, broken, symptom = BREAKAGES[name]
    monkeypatch.setattr(owner, attribute, broken)
    with pytest.raises(Violation, match=symptom):
        for seed in range(300):
            History(seed).run()


def cost(starts, step_times, on_lag, fixed=False, depth=1, size=3200, until=1500):
    """Batches made for each that the fastest job read, with a source that is never late."""
    history = History(0)
    history.source = Source("shuffled", size, 32, depth, seeded=fixed)
    history.spec, history.rules = history.source.spec, Rules(slots=8)
    history.serve()
    turns = [(start, id) for id, start in enumerate(starts)]
    jobs = [Job([id], ReadOptions(on_lag=on_lag), fixed) for id in range(len(starts))]
    while turns[0][0] < until:
        now, id = heapq.heappop(turns)
        if jobs[id] not in history.jobs:
            history.attach(jobs[id])
            history.jobs.append(jobs[id])
        had = history.counts[jobs[id]]
        for _ in range(3):
            if history.counts[jobs[id]] == had:
                history.step(jobs[id], id, may_break=False)
                history.advance()
            while history.scheduler.task or history.scheduler.hungry():
                history.produce()
                history.advance()
        heapq.heappush(turns, (now + step_times[id], id))
    return history.source.made / max(history.counts[job] for job in jobs)


@pytest.mark.parametrize("depth", [1, 16])
def test_in_any_order_latecomers_and_slow_jobs_cost_next_to_nothing(depth):
    assert cost([0, 20, 55, 130], [1] * 4, "wait", depth=depth) < 1.1
    assert cost([0, 0, 0], [1, 2, 10], "own_pace", depth=depth) < 1.1


def test_in_fixed_order_a_group_waits_for_one_behind_and_they_merge():
    assert cost([0, 40], [1, 1], "wait", fixed=True) < 1.05
    assert cost([0, 40], [1, 1], "own_pace", fixed=True) > 1.9


def made_in_step(seed, kind, lead, first, second, pairs):
    """Batches made for two jobs that one loop reads in turn, once the first has had `lead`.

    The producer works at random moments, so it may be far ahead or only just in time.
    """
    history = History(seed)
    history.source = Source(kind, 400, 4, 1, seeded=True)
    history.spec, history.rules = history.source.spec, Rules(slots=8, epochs=1)
    history.serve()
    eagerness = history.rng.choice([0.1, 0.5, 0.8, 0.95])
    for job in [first] * lead + [first, second] * pairs:
        if job not in history.jobs:
            history.attach(job)
            history.jobs.append(job)
        had = history.counts[job]
        while history.counts[job] == had:
            if history.rng.random() < eagerness:
                history.produce()
            else:
                history.step(job, job.ids[0], may_break=False)
            history.advance()
    return history.source.made


@pytest.mark.parametrize("kind", ["in order", "shuffled"])
@pytest.mark.parametrize("lead", [3, 6])
def test_a_job_just_behind_costs_only_what_it_missed_however_the_producer_is_timed(kind, lead):
    for seed in range(20):
        jobs = [Job([id], ReadOptions(on_lag="own_pace"), False) for id in range(2)]
        assert made_in_step(seed, kind, lead, *jobs, pairs=100 - lead) <= 100 + lead + 1, seed


def test_a_latecomer_in_any_order_takes_the_others_batches_however_the_producer_is_timed():
    for seed in range(20):
        jobs = Job([0], ReadOptions(), True), Job([1], ReadOptions(order="any"), False)
        assert made_in_step(seed, "shuffled", 50, *jobs, pairs=40) <= 90 + 8, seed
