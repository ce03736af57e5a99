"""Which stage `status` charges, while each in turn is held inside its own code."""

import copy
import pickle
import queue

import pytest
from processes import DEADLINE, eventually
from sources import Numbers, indices, status, take

from gensocket import Consumer, Producer, Server
from gensocket import status as command
from gensocket._cluster.totals import mean_time, summed
from gensocket._source.iterators import timers
from gensocket.kit import Stage
from gensocket.producers.cache import Cache
from gensocket.producers.map import Map
from gensocket.producers.mix import Mix
from gensocket.producers.replay import Replay


class Hold:
    """Blocks from its second call until it is let go."""

    def __init__(self):
        self.tokens = queue.SimpleQueue()
        self.tokens.put(None)
        self.is_open = False

    def __call__(self, value=None):
        if not self.is_open:
            self.tokens.get(timeout=DEADLINE)
        return value

    def open(self):
        self.is_open = True
        self.tokens.put(None)


class Held(Numbers):
    def __init__(self, hold=lambda: None):
        super().__init__()
        self.hold = hold

    def make(self, indices, epoch):
        self.hold()
        return super().make(indices, epoch)


class Transforms(Stage):
    def transform(self, batch):
        return batch


class CallsItsSource(Producer):
    def __init__(self, source):
        self.source = source

    def make(self, indices, epoch):
        return self.source.make(indices, epoch)


def generate(hold):
    while True:
        yield hold(Numbers().make([1, 2], 0))


class HandsOver(Producer):
    def __init__(self, hold):
        self.hold = hold

    def batches(self, epoch):
        return generate(self.hold)


def same(source):
    return Map(source=source, function=dict)


CASES = {
    "the source": (lambda hold: Transforms(same(Held(hold))), 2, "Held"),
    "one of two maps": (lambda hold: same(Map(source=Held(), function=hold)), 1, "Map"),
    "a plain wrapper": (lambda hold: CallsItsSource(Held(hold)), 0, "CallsItsSource"),
    "one of two alike": (lambda hold: Mix(sources={"a": Held(), "b": Held(hold)}), 2, "b: Held"),
    "a generator": (lambda h: Mix(sources={"a": Held(), "b": generate(h)}), 2, "b: generator"),
    "another's iterator": (HandsOver, 0, "HandsOver"),
    "that in a stage": (lambda hold: same(HandsOver(hold)), 1, "HandsOver"),
}


def shares_once(condition, name="default"):
    return eventually(lambda: (time := status(name)["time"]) and condition(time) and time)


@pytest.mark.parametrize("case", CASES)
def test_the_stage_that_takes_the_time_is_charged(case):
    build, number, name = CASES[case]
    with Server(build(hold := Hold())):
        try:
            time = shares_once(lambda time: time["stages"][number]["waiting"] > 0.7)
        finally:
            hold.open()
    assert time["stages"][number]["name"] == name
    ours = sum(stage["working"] + stage["waiting"] for stage in time["stages"])
    assert ours + time["server"] + time["idle"] == pytest.approx(1, abs=0.01)


def test_computing_is_told_from_waiting():
    def spin():
        while not hold.is_open:
            pass

    hold = Hold()
    with Server(same(Held(spin))):
        try:
            time = shares_once(lambda time: time["stages"][1]["working"] > 0.02)
        finally:
            hold.open()
    assert time["stages"][0]["working"] + time["stages"][0]["waiting"] < 0.5


def test_a_background_thread_is_told_apart_and_so_is_another_server():
    with Server(Replay(source=Held(hold := Hold()), shift=0)), Server(Held(), "other"):
        try:
            shares_once(lambda time: time["stages"][1]["background"] > 0.7)
            time = shares_once(lambda time: time["stages"][0]["waiting"] > 0.7)
            other = shares_once(lambda time: time["idle"] > 0.7, "other")
            text = command._render(status())
        finally:
            hold.open()
    assert time["stages"][1]["working"] == other["stages"][0]["background"] == 0
    assert "\n  Replay " in text and "\n    Held " in text and "(idle)" in text


def test_the_producer_is_left_as_it_was():
    source = Transforms(Numbers())
    with Server(source):
        shares_once(lambda time: time["idle"] > 0.7)
        assert vars(source.source).keys() == vars(Numbers()).keys()
        for twin in (copy.deepcopy(source), pickle.loads(pickle.dumps(source))):
            assert type(twin) is Transforms and indices(twin.make_many([[3]], 0)) == [3]
    assert id(source) not in timers


def test_hits_and_reuse_are_shown_for_each_source_of_a_mix(tmp_path):
    cached = Cache(source=Numbers(16), path=tmp_path, version="1", freeze=True)
    replayed = Replay(source=Numbers(16), reuse=3, shift=0)
    mix = Mix(sources={"real": cached, "\x1b[2J": replayed}, batch_size=8)
    with Server(mix), Consumer() as loader:
        batches = iter(loader)
        eventually(lambda: take(batches, 4) and status()["caches"][0]["hits"] > 99)
        found = status()
    (cache,), (replay,) = found["caches"], found["replays"]
    assert (cache["source"], cache["misses"]) == ("real", 16) and 2 < replay["reuse"] <= 3
    text = command._render(found | {"transport": "cuda-ipc"})
    assert f"cache of 'real': {cache['hits']:,} hits, 16 misses" in text
    assert "replay of" in text and "\x1b" not in text and "CUDA_LAUNCH_BLOCKING" in text


def test_replicas_counts_are_summed_and_their_times_averaged():
    def info(n):
        return {"skipped": n, "size": n, "source_info": {"a": {"cache_hits": n, "cache_misses": 1}}}

    def time(x):
        stage = {"name": "A", "depth": 0, "working": x, "waiting": 0, "background": 2 * x}
        return {"stages": [stage], "server": 0, "idle": 1 - x}

    sources = {"a": {"cache_hits": 7, "cache_misses": 2}}
    assert summed(info(2), [{}, info(5)]) == {"skipped": 7, "size": 2, "source_info": sources}
    assert mean_time([time(0.25), time(0.75)]) == time(0.5)
