"""`reuse=auto`. The source is held at a gate, so that no test depends on timing."""

import collections
import contextlib
import itertools
import sys
import threading

import pytest
from processes import eventually
from toy_producers import Counting, Numbers, ReadsAhead, column, first, running

from gensocket import Consumer, Server
from gensocket._base.errors import UsageError
from gensocket.producers.map import Map
from gensocket.producers.mix import Mix
from gensocket.producers.replay import Replay


class Gated(Numbers):
    """Makes a batch only when it is allowed to."""

    def __init__(self, allowed, **options):
        super().__init__(**options)
        self.allowed, self.begun = allowed, 0
        self.changed = threading.Condition()

    def make(self, indices, epoch):
        with self.changed:
            self.begun += 1
            self.changed.notify_all()
            assert self.changed.wait_for(lambda: self.begun <= self.allowed, 30)
        return super().make(indices, epoch)

    def allow(self, more):
        with self.changed:
            self.allowed += more
            self.changed.notify_all()

    def deliver(self, more):
        """Returns once these batches are handed over, which the start of the next one shows."""
        self.allow(more)
        with self.changed:
            assert self.changed.wait_for(lambda: self.begun > self.allowed, 30)


def auto(source, **options):
    return Replay(source=source, reuse="auto", shift=0, **options)


@contextlib.contextmanager
def reading(producer, source):
    with running(producer) as batches:
        try:
            yield lambda count: list(itertools.islice(batches, count))
        finally:
            source.allow(10**9)


def test_a_stalled_source_holds_no_batch_up_and_its_samples_are_used_evenly():
    source = Gated(1, batch_size=20)
    replay = auto(source, batch_size=8)
    with reading(replay, source) as take:
        assert replay.info()["reuse_reached"] == 0
        batches = take(100)
        assert replay.info()["reuse_reached"] == 40
    assert all(len(batch["index"].unique()) == 8 for batch in batches)
    uses = collections.Counter(column(batches, "index"))
    assert set(uses) == set(range(20)) and max(uses.values()) - min(uses.values()) <= 2


def test_new_samples_go_first_push_out_the_oldest_and_then_take_their_turn():
    source = Gated(1, batch_size=8)
    with reading(auto(source, capacity=24), source) as take:
        take(50)
        for start in range(8, 48, 8):
            source.deliver(1)
            assert column(take(1), "index") == list(range(start, start + 8))
            batches = take(30)
            assert column(batches, "index") == [value for [value] in column(batches, "value")]
            uses = collections.Counter(column(batches, "index"))
            assert set(uses) == set(range(max(start - 16, 0), start + 8))
            assert max(uses.values()) - min(uses.values()) <= 2


def test_the_source_runs_on_between_batches_but_not_without_bound():
    source = Gated(1)
    with reading(auto(source, capacity=40), source) as take:
        take(1)
        source.allow(10**9)
        eventually(lambda: source.made >= 44, "the source to make a buffer's worth")
    assert source.made == 44


@pytest.mark.parametrize("source", [Numbers, Counting])
@pytest.mark.parametrize(("most", "capacity"), [(None, 8), (None, 100), (1, 9), (3, 8), (3, 30)])
def test_an_epoch_serves_every_sample_within_max_reuse(source, most, capacity):
    replay = auto(source(size=50), max_reuse=most, capacity=capacity, batch_size=8)
    batches = first(replay)
    uses = collections.Counter(column(batches, "index"))
    assert list(uses) == list(range(50)) and max(uses.values()) <= (most or len(batches))
    assert {len(batch["index"].unique()) for batch in batches[:-1]} == {8}
    assert replay.size is None


def test_max_reuse_waits_for_the_source():
    source = Gated(1)
    with reading(auto(source, max_reuse=3), source) as take:
        assert sorted(column(take(3), "index")) == sorted([0, 1, 2, 3] * 3)
        source.allow(1)
        assert sorted(column(take(3), "index")) == sorted([4, 5, 6, 7] * 3)


def test_real_data_in_a_mix_waits_neither_for_a_generator_nor_for_its_next_epoch():
    source = Gated(2, size=8)
    mix = Mix(sources={"real": Numbers(), "made": auto(source)}, batch_size=8)
    with reading(mix, source) as take:
        batches = []
        eventually(lambda: batches.extend(take(1)) or source.begun == 3, "the second epoch")
        batches += take(50)
        assert mix.info()["source_info"]["made"]["reuse_reached"] >= 25
    pairs = list(zip(column(batches, "source"), column(batches, "index"), strict=True))
    assert [index for origin, index in pairs if origin == 0] == list(range(4 * len(batches)))
    assert {index for origin, index in pairs if origin == 1} == set(range(8))


def test_a_trainer_reads_the_reuse_reached_through_a_stage():
    source = Numbers(size=40, classes=["a"])
    with Server(Map(source=auto(source), function=dict)), Consumer() as loader:
        assert set(column(list(loader), "index")) == set(range(40))
        epochs = lambda: list(loader) and loader.info["reuse_reached"] >= 1  # noqa: E731
        eventually(epochs, "the reuse to be reported")
        assert loader.info["classes"] == ["a"]


def test_a_source_that_fails_or_runs_dry_is_not_covered_up():
    class Failing(Numbers):
        def make(self, indices, epoch):
            return super().make(indices, epoch) if indices[0] < 8 else {}["no such sample"]

    with pytest.raises(KeyError, match="no such sample"):
        first(auto(Failing()), 100_000)
    once = auto(iter(first(Numbers(size=8))), batch_size=4)
    with pytest.raises(UsageError, match="no samples in an epoch"):
        first(Mix(sources={"a": once}), 100_000)


def test_closing_stops_the_source_and_restores_the_switch_interval():
    usual, source = sys.getswitchinterval(), ReadsAhead()
    with running(auto(source)) as batches:
        next(batches)
        first(auto(Numbers()), 1)
        assert sys.getswitchinterval() < usual / 10
    assert sys.getswitchinterval() == usual
    assert (source.calls, source.open, len(source.threads)) == (1, 0, 1)
