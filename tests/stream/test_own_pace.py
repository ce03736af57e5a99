"""Trainers that wait for no one."""

import json
import random
import signal
import threading

import pytest
import torch
from processes import eventually
from sources import Numbers, in_thread, indices, read_passes, read_then_wait, status, take
from torch.utils.data import DataLoader, WeightedRandomSampler

import gensocket
from gensocket import Consumer, ConsumerDropped, GensocketError, ProducerError, Server
from gensocket.producers.dataset import DatasetProducer
from gensocket.producers.map import Map

ALL = list(range(203))


def own(**options):
    return Consumer(on_lag="own_pace", **options)


def rows(numbers):
    return Numbers().make(list(numbers), 0)


def padded(numbers):
    return rows(numbers) | {"tokens": torch.zeros(len(numbers), 1 + numbers[0] % 5)}


class InPlace(gensocket.Producer):
    """A sequential producer that keeps its order in itself, so two iterators would clash."""

    def __init__(self, seeded=True):
        self.items, self.seeded = list(ALL), seeded

    def batches(self, epoch):
        self.items.sort()
        (random.Random(epoch) if self.seeded else random).shuffle(self.items)
        for at in range(0, len(self.items), 8):
            yield rows(self.items[at : at + 8])


class OneQueue(Numbers):
    """Its read-ahead lies in the producer."""

    def make_many(self, requests, epoch):
        self.waiting = []
        for request in requests:
            self.waiting.append(rows(request))
            if len(self.waiting) > 2:
                yield self.waiting.pop(0)
        while self.waiting:
            yield self.waiting.pop(0)


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from ALL


def weighted(**options):
    sampler = WeightedRandomSampler(torch.ones(len(ALL)), len(ALL), replacement=False)
    return DataLoader(ALL, 8, sampler=sampler, collate_fn=rows, **options)


SOURCES = {
    "shuffled": lambda: Numbers(203),
    "in order": lambda: Numbers(203, shuffle=False),
    "padded": lambda: DataLoader(ALL, 8, shuffle=True, collate_fn=padded),
    "workers": lambda: DataLoader(
        ALL, 8, shuffle=True, collate_fn=rows, num_workers=2, persistent_workers=True
    ),
    "own sampler": weighted,
    "own sampler in a stage": lambda: Map(source=weighted(), function=dict),
    "list": lambda: [rows(ALL[at : at + 8]) for at in range(0, 203, 8)],
    "sequential": InPlace,
    "iterable": lambda: DataLoader(Counting(), 8, collate_fn=rows),
    "iterable in a worker": lambda: DataLoader(Counting(), 8, collate_fn=rows, num_workers=1),
    "iterable dataset": lambda: DatasetProducer(dataset=Counting(), batch_size=8, collate_fn=rows),
    "own read-ahead": lambda: OneQueue(203),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_pace_gets_whole_passes_beside_a_trainer_that_stands_still(kind):
    with Server(SOURCES[kind](), slots=4), Consumer() as waiter, own() as slow, own() as fast:
        waiting, slowly = iter(waiter), iter(slow)
        waited, late = take(waiting, 2), []
        for _ in range(3):
            got = []
            for step, batch in enumerate(fast):
                got.append(batch)
                late += take(slowly, step % 4 == 0)
            assert sorted(indices(got)) == ALL
        assert sorted(indices([*late, *slowly])) == sorted(indices([*waited, *waiting])) == ALL
        assert sorted(indices(slow)) == ALL


def test_a_stopped_trainer_holds_no_one_up(processes):
    with Server(Numbers(203), slots=2):
        stopped = processes.call(read_then_wait, 3, on_lag="own_pace", batch_size=5)
        stopped.receive()
        stopped.signal(signal.SIGSTOP)
        assert all(sorted(samples) == ALL for samples in read_passes(3))
        stopped.signal(signal.SIGCONT)
        stopped.send()
        assert sorted(stopped.receive()) == ALL


@pytest.mark.parametrize("shuffle", [True, False])
def test_alone_it_has_the_streams_own_order_and_nothing_is_made_twice(shuffle):
    with Server(Numbers(203, shuffle=shuffle)):
        expected = read_passes(3)
    with Server(source := Numbers(203, shuffle=shuffle), epochs=3):
        assert read_passes(3, on_lag="own_pace") == expected
    assert len(source.made) == len(set(source.made)) == 3 * 203


def test_without_late_join_its_order_does_not_depend_on_others():
    with Server(Numbers(203), late_join=False):
        expected = read_passes(2)
    with Server(Numbers(203), late_join=False), own() as first:
        got = take(batches := iter(first), 5)
        assert read_passes(2, on_lag="own_pace") == expected
        assert [indices([*got, *batches]), indices(first)] == expected


@pytest.mark.parametrize("shuffle", [True, False])
def test_trainers_a_moment_apart_share_one_pass(shuffle):
    with Server(source := Numbers(400, shuffle=shuffle), epochs=1), own() as first:
        early = take(batches := iter(first), 3)
        with own() as second:
            late = iter(second)
            pairs = list(zip(batches, late, strict=False))
            assert sorted(indices([*(b for _, b in pairs), *late])) == list(range(400))
        assert sorted(indices(early + [a for a, _ in pairs])) == list(range(400))
    assert len(source.made) <= 400 + 8 * 8


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("options", [{}, {"batch_size": 5}, {"steps_per_epoch": 7}])
def test_it_resumes_beside_others_and_on_a_new_server(shuffle, options):
    def rest(loader, had):
        got = []
        while len(had + got) < 203:
            got += indices(loader)
        return got[: 203 - len(had)]

    with Server(Numbers(203, shuffle=shuffle)), Consumer() as other:
        take(elsewhere := iter(other), 20)
        with own(**options) as loader:
            had = indices(take(batches := iter(loader), 3))
            state = json.loads(json.dumps(loader.state_dict()))
            batches.close()
        with own(**options) as loader:
            loader.load_state_dict(state)
            assert sorted(had + rest(loader, had)) == ALL
        elsewhere.close()
    with Server(Numbers(203, shuffle=shuffle)), own(**options) as loader:
        loader.load_state_dict(state)
        assert sorted(had + rest(loader, had)) == ALL


def test_a_long_state_resumes_in_either_order():
    source = Numbers(1_200_000, batch_size=100_000, width=1)
    with Server(source, slots=1):
        with own() as loader:
            had = indices(take(batches := iter(loader), 6))
            state = loader.state_dict()
            batches.close()
            loader.load_state_dict(state)
            assert len(set(had + (rest := indices(loader)))) == len(had + rest) == source.size
        with Consumer(order="fixed") as loader:
            loader.load_state_dict(state)
            assert sorted(indices(loader)) == sorted(rest)


def test_a_break_is_followed_by_a_whole_pass():
    with Server(Numbers(203)), own(copy=False) as loader, own(drop_last=True) as other:
        next(iter(loader)), next(iter(other))
        assert sorted(indices(loader)) == ALL and len(set(indices(other))) == 200


def test_ranks_share_a_pass_beside_a_faster_trainer():
    with Server(Numbers(203)), own() as faster:
        job = {"on_lag": "own_pace", "batch_size": 3, "keep_tail": True}
        ranks = [in_thread(read_passes, 2, shard=(rank, 2), **job) for rank in range(2)]
        assert all(sorted(indices(faster)) == ALL for _ in range(4))
        assert all(sorted(a + b) == ALL for a, b in zip(ranks[0](), ranks[1](), strict=True))


def test_an_endless_source_gives_fresh_samples_and_a_resume_waits_for_no_one():
    with Server(Numbers(None)), own() as loader:
        had = indices(take(iter(loader), 50))
        state = loader.state_dict()
    with Server(Numbers(None)), Consumer() as waiter, own() as loader:
        waited = take(waiting := iter(waiter), 2)
        loader.load_state_dict(state)
        had += indices(take(iter(loader), 50))
        assert had == sorted(set(had)) and indices(waited + take(waiting, 20)) == ALL[:176]


@pytest.mark.parametrize("kind", ["one-shot", "endless"])
def test_a_source_that_cannot_make_a_batch_again_is_refused(kind):
    source = InPlace()
    source.endless = True
    refusal = pytest.raises(GensocketError, match=f"{kind}.*on_lag='wait' or 'skip'")
    with Server(source if kind == "endless" else source.batches(0)), refusal:
        list(own())


def test_a_random_sequential_source_is_not_shared():
    with Server(InPlace(seeded=False), slots=2), own() as slow, own() as fast:
        got = take(batches := iter(slow), 2)
        assert sorted(indices(fast)) == sorted(indices([*got, *batches])) == ALL


def test_a_source_that_differs_late_is_an_error_and_no_wrong_pass():
    class Drifts(gensocket.Producer):
        def batches(self, epoch):
            yield from (rows([n]) for n in range(8))
            yield from (rows([n]) for n in random.sample(range(8, 60), 52))

    with Server(Drifts(), slots=4), own() as slow, own() as fast:
        pairs = zip(slowly := iter(slow), quickly := iter(fast), strict=False)
        got = [a for a, _ in take(pairs, 20)]
        list(quickly)
        with pytest.raises(ConsumerDropped, match="gave other batches"):
            got += slowly


def test_a_source_that_cannot_be_copied_refuses_the_second_trainer_alone():
    source = InPlace()
    source.lock = threading.Lock()
    with Server(source), own() as first:
        got = take(batches := iter(first), 1)
        with pytest.raises(GensocketError, match="second copy of the source"):
            list(own())
        assert sorted(indices([*got, *batches])) == ALL


def test_an_error_comes_after_the_batches_before_it():
    class Fails(Numbers):
        def make(self, indices, epoch):
            assert indices[0] < 160, "no more"
            return super().make(indices, epoch)

    got = []
    with Server(Fails(203, shuffle=False)), pytest.raises(ProducerError, match="no more"):
        for batch in own():
            got.append(batch)
    assert indices(got) == ALL[:160]


def test_info_catches_up_when_the_stream_rests():
    class Counts(Numbers):
        def info(self):
            return {"made": len(self.made)}

    with Server(source := Counts(None), slots=4), own() as loader:
        take(iter(loader), 10)
        eventually(lambda: loader.info["made"] == len(source.made) >= 12 * 8, "the latest info")


def test_status_names_it_by_its_label():
    with Server(Numbers()), own(label="resnet\x1b[2J"):
        [trainer] = status()["trainers"]
    assert trainer["on_lag"] == "own_pace"
    assert trainer["name"].startswith("resnet") and "\x1b" not in trainer["name"]
