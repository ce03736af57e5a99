"""The pure scheduler with trainers at their own pace."""

import numpy as np
import pytest
from histories import Violation
from own_pace_histories import OwnPaceHistory, samples_made

from gensocket import Producer
from gensocket._schedule import courses
from gensocket._schedule.pacer import Pacer
from gensocket._schedule.window import Spares
from gensocket._source.order import Order


def test_random_histories_keep_every_rule():
    counts = []
    for seed in range(500):
        try:
            history = OwnPaceHistory(seed).run()
        except Violation as violation:
            pytest.fail(f"OwnPaceHistory({seed}): {violation}")
        counts.append((history.own_passes, history.own_resumes, history.cut_passes))
    assert (np.sum(counts, axis=0) > (2000, 50, 50)).all(), "the histories have gone tame"


_begin = courses.Shuffled.begin


def _by_lack_alone(self, queue, entry):
    return len(entry.samples) == self._count(queue) and queue.lacking[entry.samples].all()


def _forget_had(self, queue, mark, resume):
    _begin(self, queue, mark, None)


BREAKAGES = {
    "queues hold no slots": (Spares, "swap", lambda _, slot: slot, "slot reused"),
    "slots never come back": (Spares, "drop", lambda *_: None, "slots without bound"),
    "any batch fits": (courses.InOrder, "fits", lambda *_: True, "gap|order|bound|dead|waits"),
    "old batches fit": (courses.Endless, "fits", lambda *_: True, "repeated|gap"),
    "epochs repeat": (courses.Shuffled, "fits", _by_lack_alone, "same random numbers"),
    "a resume forgets": (courses.Shuffled, "begin", _forget_had, "repeated"),
    "the hungry are not fed": (Pacer, "wanted", lambda *_, **__: [], "waits for another"),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_breaking_a_rule_is_noticed(monkeypatch, name):
    owner, attribute, broken, symptom = BREAKAGES[name]
    monkeypatch.setattr(owner, attribute, broken)
    with pytest.raises(Violation, match=symptom):
        for seed in range(500):
            OwnPaceHistory(seed).run()


@pytest.mark.parametrize("ahead", [0, 8])
@pytest.mark.parametrize(
    ("step_times", "most"), [((1, 1, 1), 1.02), ((1, 2, 10), 1.15), (range(1, 9), 1.4)]
)
def test_slower_trainers_cost_few_extra_samples(step_times, most, ahead):
    source = Producer()
    source.size, source.batch_size, source.shuffle = 1610, 16, True
    assert 1 <= samples_made(Order(source, 0), 1610, 16, step_times, ahead, passes=12) <= most
