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
def test_a_late_joiner_resumes_with_its_cut(steps):
    with Server(Numbers(200), slots=2), Consumer() as early, Consumer() as late:
        batches = iter(early)
        take(batches, 7)
        joined = iter(late)
        next(joined)
        early.close()
        list(joined), list(late)
        joined = iter(late)
        before = indices(take(joined, steps))
        state = late.state_dict()
        expected = [indices(joined), indices(late)]
    assert state["cuts"] and sorted(before + expected[0]) == list(range(200))
    with Server(Numbers(200)), restored(state) as loader:
        assert [indices(loader), indices(loader)] == expected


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


def test_beside_a_trainer_elsewhere_it_warns_and_gets_a_whole_pass(caplog):
    state = saved_after(Numbers(400), 30)
    with Server(Numbers(400), slots=2), Consumer(grace=0) as other, restored(state) as loader:
        batches = iter(other)
        head = take(batches, 3)
        resumed = iter(loader)
        first = take(resumed, 1)
        rest = in_thread(indices, batches)
        assert sorted(indices(first) + indices(resumed)) == list(range(400))
        assert sorted(indices(head) + rest()) == list(range(400))
    assert "other trainers are elsewhere" in caplog.text


@pytest.mark.parametrize(
    ("before", "after", "seed", "why"),
    [
        (Numbers(), Numbers(), 1, "another source"),
        (Numbers(), Numbers(batch_size=10), 0, "another source"),
        (*[[as_batch([n]) for n in range(100)]] * 2, 0, "cannot seek"),
    ],
)
def test_where_it_cannot_resume_it_warns_and_starts_afresh(caplog, before, after, seed, why):
    state = saved_after(before, 3)
    with Server(after, seed=seed), restored(state) as loader:
        assert sorted(indices(loader)) == list(range(100))
    assert why in caplog.text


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


@pytest.mark.parametrize("stays", [True, False])
def test_a_resume_far_ahead_waits_for_a_bystander_and_says_why(caplog, stays):
    state = saved_after(Numbers(None), 100)
    with (
        Server(source := Numbers(None)),
        Consumer() as bystander,
        restored(state, grace=0) as loader,
    ):
        batches = iter(bystander)
        seen = take(batches, 3)
        resumed = in_thread(take, loader, 2)
        until_waiting()
        seen += take(batches, 120 if stays else 20)
        bystander.close()
        assert indices(seen) == list(range(8 * len(seen)))
        assert indices(resumed()) == list(range(800, 816))
    assert ((0, 400) in source.made) == stays
    assert "to its place at batch 100, since a jump would take samples from" in caplog.text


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
        ({**VERSION_1, "version": 3}, "Upgrade gensocket"),
        ({**VERSION_1, "batch": -1}, r"not what Consumer.state_dict"),
        ({"model": 1}, r"not what Consumer.state_dict"),
        (None, r"not what Consumer.state_dict"),
    ],
)
def test_a_bad_state_is_refused(state, words):
    with Server(Numbers()), pytest.raises(gensocket.GensocketError, match=words):
        restored(state)
