"""Saving and restoring a consumer."""

import json

import pytest
import torch
from sources import Numbers, in_thread, indices, take, until_waiting
from torch.utils.data import DataLoader

import gensocket
from gensocket import Consumer, Server


def as_batch(samples):
    return {"index": torch.tensor(samples), "data": torch.tensor(samples)[:, None]}


SOURCES = {
    "producer": Numbers,
    "sequential": lambda: [as_batch(list(range(at, at + 8))) for at in range(0, 96, 8)],
    "ordered": lambda: Numbers(shuffle=False),
    "dataloader": lambda: DataLoader(range(100), 8, True, collate_fn=as_batch),
    "seeded": lambda: DataLoader(
        range(100), 8, True, collate_fn=as_batch, generator=torch.Generator().manual_seed(4)
    ),
}


def restored(state, **options):
    loader = Consumer(**options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize(("batch_size", "steps"), [(None, 5), (7, 3), (7, 15), (30, 1)])
def test_a_restarted_job_goes_on_exactly(caplog, source, batch_size, steps):
    with Server(source(), rows_are_samples=True), Consumer(batch_size=batch_size) as loader:
        list(loader)
        batches = iter(loader)
        take(batches, steps)
        state = loader.state_dict()
        expected = list(filter(None, [indices(batches), indices(loader), indices(loader)]))
    with Server(source(), rows_are_samples=True), restored(state, batch_size=batch_size) as loader:
        assert loader.state_dict() == state
        assert [indices(loader) for _ in expected] == expected
    assert not caplog.records


@pytest.mark.parametrize("steps", [3, 18, 22])
def test_a_late_joiner_resumes_with_what_it_lacks(steps):
    with Server(Numbers(200), slots=2), Consumer() as early, Consumer(batch_size=7) as late:
        take(batches := iter(early), 7)
        before = indices(take(late, steps))
        state = late.state_dict()
        batches.close()
    with Server(Numbers(200)), restored(state) as loader:
        assert sorted(before + indices(loader)) == sorted(indices(loader)) == list(range(200))


def test_all_the_ranks_and_trainers_of_a_job_resume_together(caplog):
    with Server(Numbers()), Consumer(batch_size=6) as loader:
        batches = iter(loader)
        take(batches, 3)
        state, rest = loader.state_dict(), indices(batches)
    with Server(Numbers(), min_consumers=2):
        loaders = [restored(state, batch_size=3, shard=(rank, 2)) for rank in range(2)]
        results = [in_thread(indices, loader) for loader in (*loaders, restored(state))]
        assert [result() for result in results] == [rest[::2], rest[1::2], rest]
    assert not caplog.records


def saved_after(source, steps, **options):
    with Server(source), Consumer(**options) as loader:
        take(loader, steps)
        return loader.state_dict()


@pytest.mark.parametrize("seed", [None, 0])
def test_beside_a_trainer_elsewhere_it_gets_just_what_it_lacks(seed):
    with Server(Numbers(400), seed=seed), Consumer() as loader:
        had, state = indices(take(loader, 30)), loader.state_dict()
    with Server(Numbers(400), seed=seed, slots=2), Consumer(grace=0) as other:
        head = take(batches := iter(other), 3)
        assert sorted(had + indices(restored(state))) == list(range(400))
        assert sorted(indices(head) + indices(batches)) == list(range(400))


def listed(first):
    return [as_batch([n]) for n in range(first, first + 100)]


def loaded(first):
    return DataLoader(range(first, first + 100), 8, True, collate_fn=as_batch)


@pytest.mark.parametrize(
    ("before", "after", "seed", "why"),
    [
        (Numbers(), Numbers(), 1, "another source, size, order or seed"),
        (Numbers(), Numbers(batch_size=10), None, "batch size was 8, and is 10"),
        (loaded(0), loaded(1000), None, "its data has changed"),
        (listed(0), listed(1), None, "gave other batches"),
        (listed(0), [*listed(0)[:2], as_batch(list(range(98)))], None, "gave other batches"),
    ],
)
def test_a_resume_that_cannot_be_exact_is_an_error(before, after, seed, why):
    state = saved_after(before, 5)
    with Server(after, seed=seed), pytest.raises(gensocket.GensocketError, match=why):
        list(restored(state))


def test_changed_data_is_accepted_on_request_and_random_data_is_no_change():
    class Noisy(Numbers):
        def make(self, indices, epoch):
            return super().make(indices, epoch) | {"noise": torch.rand(len(indices))}

    state = saved_after(loaded(0), 5)
    with Server(loaded(1000)):
        assert len(indices(restored(state | {"checksums": None}))) == 60
    state = saved_after(Noisy(), 5)
    with Server(Noisy()):
        assert len(indices(restored(state))) == 60


def test_a_source_that_fails_while_a_state_is_checked_says_so():
    def once(samples):
        assert samples not in seen, "made twice"
        seen.append(samples)
        return as_batch([sample + 1 for sample in samples])

    state, seen = saved_after(loaded(0), 5), []
    failure = pytest.raises(gensocket.ProducerError, match="made twice")
    with Server(DataLoader(range(100), 8, True, collate_fn=once)), failure:
        list(restored(state))


def test_a_generator_is_wound_on_but_cannot_go_back():
    state = saved_after(iter(listed(0)), 20)
    with Server(iter(listed(0))):
        assert indices(take(restored(state), 30)) == list(range(20, 50))
        with pytest.raises(gensocket.GensocketError, match="has passed that place"):
            list(restored(state))


class Counting(gensocket.Producer):
    endless = True

    def batches(self, epoch):
        for start in range(0, 10**9, 8):
            yield as_batch(list(range(start, start + 8)))


@pytest.mark.parametrize("company", [False, True])
@pytest.mark.parametrize(
    ("before", "after"), [(Numbers(None), Numbers(None, 13)), (Counting(), Counting())]
)
def test_an_endless_stream_never_repeats_for_a_resumed_trainer(before, after, company):
    state = saved_after(before, 101, batch_size=5)
    with Server(after), Consumer() as other, restored(state, batch_size=5) as loader:
        if company:
            batches = iter(other)
            next(batches)
            in_thread(take, batches, 1000)
        assert indices(take(loader, 4)) == list(range(505, 525))


def test_a_resume_far_ahead_waits_for_no_one_and_moves_no_one():
    state = saved_after(Numbers(None), 100)
    with Server(source := Numbers(None)), Consumer() as bystander, restored(state) as loader:
        seen = take(batches := iter(bystander), 3)
        assert indices(take(loader, 2)) == list(range(800, 816))
        assert indices(seen + take(batches, 20)) == list(range(184))
    assert (0, 400) not in source.made


@pytest.mark.parametrize("source", [lambda: Numbers(None), Counting])
def test_trainers_that_resume_together_each_get_their_own_place(source):
    states = [saved_after(source(), steps) for steps in (60, 20)]
    with Server(source(), min_consumers=2), restored(states[0]) as ahead:
        later = in_thread(take, ahead, 1)
        until_waiting()
        with restored(states[1]) as behind:
            assert indices(take(behind, 1)) == list(range(160, 168))
        assert indices(later()) == list(range(480, 488))


VERSION_1 = {
    "version": 1,
    "stream": "9d10890016ffe511",
    "run": "8c2525b50ca0d3bb",
    "producer_batch_size": 4,
    "epoch": 2,
    "batch": 3,
    "offset": 1,
    "until": [3, 2],
    "cuts": [[1, [2]]],
    "steps": 1,
    "passes": 2,
    "lists": {},
}


def test_a_version_1_state_still_resumes(caplog):
    with Server(Numbers(20, 4)), restored(VERSION_1, batch_size=5) as loader:
        assert indices(loader) == [14, 3, 12, 17, 11, 1, 8, 13, 2, 16, 6, 19, 9, 7, 4]
    assert not caplog.records


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({**VERSION_1, "version": 4}, "Upgrade gensocket"),
        ({**VERSION_1, "batch": -1}, r"not what Consumer.state_dict"),
        ({"model": 1}, r"not what Consumer.state_dict"),
        (None, r"not what Consumer.state_dict"),
    ],
)
def test_a_bad_state_is_refused(state, words):
    with Server(Numbers()), pytest.raises(gensocket.GensocketError, match=words):
        restored(state)
