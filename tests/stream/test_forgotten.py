"""Consumers that were not closed."""

import pytest
from sources import Numbers, in_thread, indices, take

from gensocket import Consumer, ConsumerDropped, Server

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

    with Server(Numbers(200), seed=0):
        kept, found = in_thread(trials)()
        assert found == ALL
        with pytest.raises(ConsumerDropped, match="left inside a pass"):
            list(kept)
