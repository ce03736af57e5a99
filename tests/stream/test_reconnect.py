"""Trainers that outlive their server."""

import random
import signal
import threading

import pytest
import torch
from processes import parent
from sources import Numbers, declared, in_thread, indices, take
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

import gensocket
from gensocket import Consumer, GensocketError, ProducerError, ProducerLost, Server, StreamEnded
from gensocket._schedule.scheduler import Scheduler

ALL = list(range(203))


def rows(numbers):
    return Numbers().make(list(numbers), 0)


class Sequential(gensocket.Producer):
    def __init__(self, seeded=True):
        self.seeded = seeded

    def batches(self, epoch):
        order = (random.Random(epoch) if self.seeded else random).sample(ALL, len(ALL))
        return (rows(order[at : at + 8]) for at in range(0, len(order), 8))


def sampled(sampler):
    return declared(DataLoader(ALL, 8, sampler=sampler, collate_fn=rows))


SOURCES = {
    "shuffled": lambda: Numbers(203),
    "in order": lambda: Numbers(203, shuffle=False),
    "set_epoch": lambda: sampled(DistributedSampler(ALL, 1, 0)),
    "weighted": lambda: sampled(WeightedRandomSampler(torch.ones(203), 203, replacement=False)),
    "sequential": Sequential,
}


@pytest.fixture
def restart():
    """Stops the server, if there is one, and serves that source."""
    servers = []

    def serve(source, **options):
        if servers:
            servers.pop().close()
        if source is not None:
            servers.append(Server(source, **options))

    yield serve
    serve(None)


def trainer(**options):
    return Consumer(reconnect=20, **options)


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize(
    "options",
    [{"copy": False}, {"batch_size": 5}, {"on_lag": "own_pace", "batch_size": 11}],
    ids=str,
)
def test_every_pass_is_whole(restart, kind, options):
    restart(SOURCES[kind]())
    with trainer(**options) as loader:
        for restarts in ({1, 12}, set(), {7}, {3}):
            found = []
            for step, batch in enumerate(loader):
                if step in restarts:
                    restart(SOURCES[kind]())
                found += indices([batch])
            assert sorted(found) == ALL
            if restarts == {7}:
                restart(SOURCES[kind]())
        assert loader.state_dict()["passes"] == 4


@pytest.mark.parametrize("kind", ["shuffled", "set_epoch", "sequential"])
def test_a_late_trainer_keeps_the_others_batches(restart, kind):
    restart(SOURCES[kind](), min_consumers=2, seed=0)
    with trainer() as early, trainer() as late:
        one, other = iter(early), iter(late)
        started = in_thread(take, one, 5)
        theirs, ours = indices(take(other, 2)), indices(started())
        restart(SOURCES[kind](), seed=0)
        ours += indices(take(one, 19))
        rest = in_thread(lambda: indices(other) + indices(late))
        theirs_too = in_thread(lambda: indices(one) + indices(early))
        assert ours + theirs_too() == theirs + rest()


def test_trainers_epochs_apart_get_their_samplers_orders_back(restart):
    restart(SOURCES["weighted"]())
    with trainer(on_lag="own_pace") as fast, trainer(on_lag="own_pace") as slow:
        theirs = indices(take(other := iter(slow), 15))
        assert [sorted(indices(fast)) for _ in range(3)] == [ALL] * 3
        ours = indices(take(one := iter(fast), 3))
        restart(SOURCES["weighted"]())
        assert sorted(ours + indices(one)) == sorted(theirs + indices(other)) == ALL


def test_a_late_joiners_pass_is_finished(restart):
    restart(Numbers(203))
    with trainer() as first, trainer() as joiner:
        one = iter(first)
        ours = indices(take(one, 12))
        theirs = indices(take(other := iter(joiner), 2))
        restart(Numbers(203))
        ours += indices(one)
        following = indices(take(one := iter(first), 16))
        rest = in_thread(indices, other)
        assert sorted(following + indices(one)) == sorted(ours) == ALL
        first.close()
        assert sorted(theirs + rest()) == ALL


@pytest.mark.parametrize("on_lag", ["wait", "own_pace"])
@pytest.mark.parametrize("kind", ["shuffled", "sequential", "endless"])
def test_passes_of_some_steps_follow_on(restart, kind, on_lag):
    source = SOURCES.get(kind, lambda: Numbers(None, shuffle=False))
    restart(source())
    with trainer(steps_per_epoch=13, batch_size=7, on_lag=on_lag) as loader:
        found = indices(loader)
        restart(source())
        found += indices(take(batches := iter(loader), 3))
        restart(source())
        found += indices(batches) + indices(loader)
    assert len(found) == 3 * 13 * 7
    assert sorted(found[:203]) == ALL


@pytest.mark.parametrize("on_lag", ["wait", "own_pace"])
@pytest.mark.parametrize("kind", ["shuffled", "in order", "sequential"])
def test_a_rank_goes_on_while_the_other_is_busy(restart, kind, on_lag):
    restart(SOURCES[kind]())
    options = {"job": "j", "batch_size": 3, "keep_tail": True, "on_lag": on_lag}
    with trainer(shard=(0, 2), **options) as left, trainer(shard=(1, 2), **options) as right:
        one, other = iter(left), iter(right)
        started = in_thread(take, one, 5)
        found = indices(take(other, 2) + started())
        restart(SOURCES[kind]())
        found += indices(take(one, 16))
        rest = in_thread(indices, other)
        assert sorted(found + indices(one) + rest()) == ALL
        second = in_thread(indices, left)
        assert sorted(indices(right) + second()) == ALL


def test_a_job_that_a_sequential_source_has_passed_keeps_its_epochs(restart):
    def both():
        other = in_thread(indices, right)
        return sorted(indices(left) + other())

    restart(Sequential())
    options = {"job": "j", "keep_tail": True}
    with trainer(shard=(0, 2), **options) as left, trainer(shard=(1, 2), **options) as right:
        assert both() == ALL
        restart(Sequential())
        with Consumer(steps_per_epoch=1000) as ahead:
            take(batches := iter(ahead), 70)
            assert both() == both() == ALL
            batches.close()
        assert left.state_dict()["epoch"] == 3


def test_a_skipping_trainer_gets_no_sample_twice(restart):
    restart(Numbers(203))
    with trainer(on_lag="skip") as loader:
        found = indices(take(batches := iter(loader), 4))
        restart(Numbers(203))
        found += indices(batches)
        assert len(set(found)) == len(found) == len(ALL) - loader.missed


def serve_numbers():
    gensocket.serve(Numbers(203))


class StoppedAtTheEnd(Numbers):
    def make_many(self, requests, epoch):
        yield from super().make_many(requests, epoch)
        if threading.current_thread() is threading.main_thread():  # Only under `serve`.
            parent().receive()
            signal.raise_signal(signal.SIGTERM)


def test_a_server_that_is_stopped_as_it_looks_past_the_last_batch(processes, restart):
    first = processes.call(gensocket.serve, StoppedAtTheEnd(24, shuffle=False), slots=1)
    with trainer() as loader:
        had = take(batches := iter(loader), 2)
        first.send()
        rest = in_thread(list, batches)
        first.wait()
        restart(StoppedAtTheEnd(24, shuffle=False))
        assert sorted(indices(had + rest())) == list(range(24))


def serve_and_stop_inside_the_scheduler():
    made = Scheduler.made

    def cut_short(scheduler, batch):
        made(scheduler, batch)
        if batch.id[1] == 3:
            signal.raise_signal(signal.SIGTERM)

    Scheduler.made = cut_short
    gensocket.serve(Numbers(shuffle=False), slots=1)


def test_nothing_is_announced_after_a_signal_has_cut_into_the_scheduler(processes):
    processes.call(serve_and_stop_inside_the_scheduler)
    had = []
    with Consumer() as loader, pytest.raises(StreamEnded):
        had.extend(iter(loader))
    assert indices(had) == list(range(24))


def test_the_hook_replaces_a_killed_server(processes, restart):
    class Reviving(Consumer):
        _revive = staticmethod(lambda: restart(Numbers(203)))

    server = processes.call(serve_numbers)
    with Reviving(reconnect=20, on_lag="own_pace") as loader:
        found = indices(take(batches := iter(loader), 4))
        server.kill()
        assert sorted(found + indices(batches)) == ALL


@pytest.mark.parametrize(
    ("before", "after", "error", "text"),
    [
        (Numbers(203), Numbers(200), GensocketError, "other data: its size was 203, and is 200"),
        (Numbers(203), Numbers(203, shuffle=False), GensocketError, "other data"),
        (Sequential(False), Sequential(False), ProducerLost, "other batches"),
        (sampled(ALL[:8] + ALL[:7:-1]), sampled(ALL), ProducerLost, "other batches"),
        (sampled(ALL[::-1]), sampled(ALL), GensocketError, "first batch has other values"),
        (Numbers(203), None, ProducerLost, "no other came within 0.3 s"),
    ],
)
def test_a_pass_that_cannot_be_finished_raises(restart, before, after, error, text):
    restart(before)
    with Consumer(reconnect=0.3) as loader:
        take(batches := iter(loader), 4)
        restart(after)
        with pytest.raises(error, match=text):
            list(batches)


def test_a_server_that_finished_or_failed_is_not_waited_for(restart):
    restart(Numbers(16), epochs=1)
    with Consumer(reconnect=600) as loader:
        list(loader)
        with pytest.raises(StreamEnded):
            in_thread(list, loader)()
    restart(1 / 0 for _ in ALL)
    with Consumer(reconnect=600) as loader, pytest.raises(ProducerError):
        in_thread(list, loader)()


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="reconnect"):
        Consumer(reconnect=-1)
    with pytest.raises(ValueError, match="Use on_lag='own_pace'"):
        Consumer(reconnect=1, on_lag="skip", shard=(0, 2))
