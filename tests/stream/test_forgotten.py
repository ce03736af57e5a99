"""Consumers that were not closed."""

import pytest
from sources import Numbers, in_thread, indices, take

from gensocket import Consumer, ConsumerDropped, Server
from gensocket._schedule.members import Dismiss, Terms
from gensocket._schedule.scheduler import Rules, Scheduler
from gensocket._schedule.window import Traits

ALL = list(range(200))


def test_trials_do_not_wait_for_the_grace_of_earlier_ones():
    def trials():
        loaders = [Consumer(grace=3600) for _ in range(4)]
        return [sorted(indices(loader)) for loader in [*loaders, loaders[0]]]

    with Server(Numbers(200)):
        assert in_thread(trials)() == [ALL] * 5


def test_a_pass_kept_alive_is_dropped_and_told_so():
    def trials():
        take(kept := iter(Consumer()), 2)
        return kept, sorted(indices(Consumer()))

    with Server(Numbers(200)):
        kept, found = in_thread(trials)()
        assert found == ALL
        with pytest.raises(ConsumerDropped, match="left inside a pass"):
            list(kept)


@pytest.mark.parametrize(("thread", "dropped"), [(1, [0]), (2, [])])
def test_another_threads_pass_is_waited_for(thread, dropped):
    scheduler = Scheduler(Rules(slots=1))
    scheduler.ready(Traits())
    for id, own in enumerate([thread, 1]):
        scheduler.attach(id, "trainer", Terms())
        scheduler.ask(id, 0, thread=own)
    scheduler.made(scheduler.task(), None, last=False)
    scheduler.advance(0)
    scheduler.release(1, (0, 1), 0, waiting=True, thread=1)
    scheduler.tick(1000)
    assert [a.reader for a in scheduler.advance(0) if isinstance(a, Dismiss)] == dropped
