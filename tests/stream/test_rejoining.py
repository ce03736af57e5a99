"""The pure scheduler with trainers that come from an earlier server."""

import numpy as np
import pytest
from histories import Violation
from restart_histories import RestartHistory

from gensocket._schedule import courses, rejoining


def test_random_histories_keep_every_rule():
    counts = []
    for seed in range(200):
        try:
            history = RestartHistory(seed).run()
        except Violation as violation:
            pytest.fail(f"RestartHistory({seed}): {violation}")
        counts.append((history.rejoins, history.ranks_apart, history.went_back))
    assert (np.sum(counts, axis=0) > (400, 200, 30)).all(), "the histories have gone tame"


def _keep_nothing(window, mark, lineages, others):
    window.seek(mark)
    window.lineages |= lineages


BREAKAGES = {
    "told batches are not kept": (rejoining, "_move", _keep_nothing, "slot reused"),
    "any orders agree": (rejoining, "_agree", lambda *_: True, "repeated|disagree"),
    "ranks go their own ways": (courses.Shuffled, "_follow_script", lambda *_: None, "disagree"),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_breaking_a_rule_is_noticed(monkeypatch, name):
    owner, attribute, broken, symptom = BREAKAGES[name]
    monkeypatch.setattr(owner, attribute, broken)
    with pytest.raises(Violation, match=symptom):
        for seed in range(200):
            RestartHistory(seed).run()
