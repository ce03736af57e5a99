import dataclasses

import numpy as np
import pytest
from histories import History, Violation

from gensocket import Producer
from gensocket._schedule import joining, window
from gensocket._schedule.filling import Filling
from gensocket._schedule.members import Member
from gensocket._schedule.scheduler import Scheduler
from gensocket._schedule.window import Window, extend
from gensocket._source.order import Order


def test_random_histories_keep_every_rule():
    histories = []
    for seed in range(2000):
        try:
            history = History(seed).run()
        except Violation as violation:
            pytest.fail(f"History({seed}): {violation}")
        passes = history.whole_passes, history.cut_passes, history.resumed_passes
        histories.append((*passes, history.far_resumes))
    whole, cut, resumed, far = np.sum(histories, axis=0)
    tame = whole < 10_000 or cut < 2_000 or resumed < 200 or far < 200
    assert not tame, "the histories have gone tame"


_task, _plan = Window.task, joining.plan


def _never_replace(self, cuts):
    return dataclasses.replace(_task(self, cuts), replace=False)


def _forget_floor(window, member, others):
    member.floor, member.resume = ((0, 0), 0), None
    return _plan(window, member, others)


def _jump_to_a_resume(window, member, others):
    if member.resume and joining.is_far(window, member.resume.position[0]):
        window._generation += 1
        window.head = member.resume.position[0]
    return _plan(window, member, others)


def _forget_place(window, member, others):
    member.place = None
    return _plan(window, member, others)


def _skip_under_trainers(self, mark):
    self.window.seek(mark)
    self._paused = self._ready and not self.members


def _skip_and_go_on(self, mark):
    if not self.members:
        self.window.seek(mark)


BREAKAGES = {
    "the gate stays shut": (Scheduler, "open_gate", lambda _: None, "held at the gate"),
    "a skip is ignored": (Scheduler, "skip_to", lambda *_: None, "started behind|for no one"),
    "a skip does not pause": (Scheduler, "skip_to", _skip_and_go_on, "made for no one"),
    "a skip moves trainers": (Scheduler, "skip_to", _skip_under_trainers, "slot|dead|repeat|gap"),
    "one machine ends the stream": (Scheduler, "keep_open", lambda *_: None, "closed before"),
    "slots are not held": (Member, "holds", lambda self, mark: False, "slot reused|gap"),
    "lent slots are overwritten": (Window, "task", _never_replace, "slot reused"),
    "dropped readers' slots are overwritten": (Window, "spoil", lambda *_: None, "slot reused"),
    "cuts are ignored": (window, "extend", lambda *_: (), "sample repeated|deadlock"),
    "passes start anywhere": (joining, "whole_from", lambda _, mark: mark, "sample repeated"),
    "a resume is always allowed": (joining, "_in_reach", lambda *_: True, "short|repeat|dead|gap"),
    "endless streams repeat": (joining, "plan", _forget_floor, "sample repeated"),
    "a resume moves the others": (joining, "plan", _jump_to_a_resume, "gap"),
    "a place is not kept": (joining, "plan", _forget_place, "gap between"),
    "the dead keep their place": (Scheduler, "detach", lambda *_: None, "deadlock"),
    "a job outlives its rank": (Scheduler, "_drop_job", lambda *_: None, "deadlock"),
    "unwanted batches stay": (Filling, "catch_up", lambda _: None, "deadlock"),
    "read-ahead stops early": (Filling, "is_wanted", lambda _, m: m < (3, 0), "deadlock"),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_breaking_a_rule_is_noticed(monkeypatch, name):
    owner, attribute, broken, symptom = BREAKAGES[name]
    monkeypatch.setattr(owner, attribute, broken)
    with pytest.raises(Violation, match=symptom):
        for seed in range(2000):
            History(seed).run()


def test_an_order_follows_from_its_lineage_alone():
    source = Producer()
    source.size, source.batch_size, source.shuffle = 50, 4, True
    running, lineage = Order(source, seed=3), ()
    for epoch, cuts in enumerate([(), (3,), (3,), (3, 7), (7,), (7,), (), (2,), (5,)]):
        lineage = extend(lineage, epoch, cuts)
        order = list(running.requests(epoch, 0, lineage))
        assert order == list(Order(source, seed=3).requests(epoch, 0, lineage))
        assert (order == list(Order(source, seed=3).requests(epoch))) == (not cuts)
