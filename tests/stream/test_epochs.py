"""Guarantee 2: whole epochs, whoever else joins or leaves."""

import itertools
import os

import pytest
import torch
from processes import DEADLINE, eventually
from sources import Numbers, in_thread, indices, read_passes, status, take, until_waiting
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

import gensocket
from gensocket import Consumer, Server, StreamEnded


def whole(size):
    return list(range(size))


def test_trainers_of_any_batch_size_get_the_same_whole_epochs(processes):
    source, sizes = Numbers(1024 + 5, 32), [None, 5, 16, 48, 700, 5000]
    with Server(source, epochs=3, min_consumers=len(sizes), slots=3) as server:
        trainers = [processes.call(read_passes, 3, batch_size=size) for size in sizes]
        results = [trainer.receive() for trainer in trainers]
        assert server.wait(DEADLINE)
    assert all(result == results[0] for result in results)
    assert all(sorted(epoch) == whole(1029) for epoch in results[0])
    assert len({tuple(epoch) for epoch in results[0]}) == 3
    assert len(source.made) == 3 * 1029


def test_32_trainers(processes):
    with Server(Numbers(500), min_consumers=32):
        trainers = [processes.call(read_passes, 2, batch_size=3 + n) for n in range(32)]
        results = [trainer.receive() for trainer in trainers]
    assert all(result == results[0] for result in results)
    assert sorted(results[0][1]) == whole(500)


class Logged(Dataset):
    """Writes down each `__getitem__`, from whichever process."""

    def __init__(self, size, path):
        self.size, self.path = size, path

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        with open(self.path, "a") as file:
            file.write(f"{index} {os.getpid()}\n")
        return index


def collate(samples):
    index = torch.tensor(samples)
    return {"index": index, "data": index[:, None].float()}


@pytest.mark.parametrize(("workers", "drop_last"), [(0, False), (2, False), (2, True)])
def test_a_late_joiner_starts_at_once_and_costs_no_second_load(tmp_path, workers, drop_last):
    log = tmp_path / "loads"
    source = DataLoader(
        Logged(403, log), 8, True, num_workers=workers, collate_fn=collate, drop_last=drop_last
    )
    size = 400 if drop_last else 403
    with Server(source, epochs=2, slots=4) as server, Consumer() as early, Consumer() as late:
        first = iter(early)
        head = take(first, 20)
        joined = iter(late)
        late_head = take(joined, 1)  # The early trainer stands still, so no wait would end.
        rest = in_thread(lambda: [indices(head) + indices(first), indices(early)])
        passes = [indices(late_head) + indices(joined), indices(late), *rest()]
        assert server.wait(DEADLINE)
    assert all(len(set(samples)) == len(samples) == size for samples in passes)
    loads = [line.split() for line in log.read_text().splitlines()]
    # Two epochs, and what the late one reads after the first has finished.
    assert 2 * size < len(loads) <= 2 * size + (24 + 4 * workers) * 8
    assert ({int(pid) for _, pid in loads} == {os.getpid()}) == (workers == 0)


@pytest.mark.parametrize(
    ("source", "server", "options"),
    [
        (Numbers(shuffle=False), {}, {}),
        (Numbers(), {"late_join": False}, {}),
        (Numbers(), {}, {"join": "epoch"}),
        ([collate(whole(100)[at : at + 8]) for at in range(0, 100, 8)], {}, {}),
    ],
    ids=["ordered", "no-cuts", "epoch", "list"],
)
def test_other_joiners_wait_for_the_next_epoch(source, server, options):
    with Server(source, slots=2, **server), Consumer() as early:
        batches = iter(early)
        head = take(batches, 5)
        late = in_thread(read_passes, **options)
        until_waiting()
        assert sorted(indices(head) + indices(batches)) == whole(100)
        assert [indices(early)] == late()


def test_join_now_takes_a_short_first_pass():
    with Server(Numbers(shuffle=False), slots=2), Consumer() as early:
        batches = iter(early)
        take(batches, 5)
        late = in_thread(read_passes, 2, join="now")
        until_waiting()
        indices(batches), indices(early)
        first, second = late()
    assert first in (whole(100)[32:], whole(100)[40:]) and second == whole(100)


@pytest.mark.parametrize("shuffle", [True, False])
def test_break_starts_a_new_pass_and_costs_no_epoch(shuffle):
    source = Numbers(8000, shuffle=shuffle)
    with Server(source, epochs=1) as server, Consumer(batch_size=3) as loader:
        iter(loader)
        firsts = [indices([next(iter(loader))]) for _ in range(3)]
        assert (firsts[0] == firsts[1]) != shuffle
        assert sorted(indices(loader)) == whole(8000)
        assert server.wait(DEADLINE)
        with pytest.raises(StreamEnded):
            next(iter(loader))
    assert len(source.made) < 8400, "abandoned epochs were made to their end"


def test_a_trainer_that_has_had_its_epochs_is_told_so_while_others_read_on():
    with Server(Numbers(), epochs=1) as server, Consumer() as first, Consumer() as second:
        assert sorted(indices(first)) == whole(100)
        with pytest.raises(StreamEnded, match="1 passes"):
            list(first)
        assert sorted(indices(second)) == whole(100)
        assert server.wait(DEADLINE)


def test_a_newer_pass_ends_the_older_one_loudly():
    with Server(Numbers()), Consumer() as loader:
        older = iter(loader)
        next(older)
        assert sorted(indices(loader)) == whole(100)
        with pytest.raises(gensocket.GensocketError, match="newer pass"):
            next(older)


def one_shot(count):
    return (collate([2 * n, 2 * n + 1]) for n in itertools.islice(itertools.count(), count))


def test_a_one_shot_iterator_has_one_whole_epoch():
    with Server(one_shot(30)) as server, Consumer() as loader:
        next(iter(loader))
        assert indices(loader) == whole(60)
        assert server.wait(DEADLINE)
        with pytest.raises(StreamEnded):
            list(loader)


def test_a_longer_look_at_a_generator_is_never_repeated():
    with Server(one_shot(None)), Consumer() as loader:
        assert [index for _ in range(3) for index in indices(take(loader, 2))] == whole(12)


def test_a_late_joiner_of_a_one_shot_iterator_gets_no_short_epoch():
    with Server(one_shot(30), slots=2), Consumer() as early, Consumer() as late:
        batches = iter(early)
        take(batches, 10)
        joined = iter(late)
        next(joined)
        rest = in_thread(list, batches)
        with pytest.raises(StreamEnded, match="one-shot"):
            list(joined)
        assert len(rest()) == 20


@pytest.mark.parametrize("source", [lambda: Numbers(None), lambda: one_shot(None)])
def test_an_endless_stream_is_cut_into_passes_that_follow_on(source):
    with Server(source(), epochs=3) as server, Consumer(batch_size=3, steps_per_epoch=5) as loader:
        assert len(loader) == 5
        assert [index for _ in range(3) for index in indices(loader)] == whole(45)
        assert server.wait(DEADLINE)


def test_an_endless_stream_gives_an_endless_pass_with_no_len():
    with Server(Numbers(None)), Consumer() as loader:
        assert indices(take(loader, 300)) == whole(2400)
        assert indices(take(loader, 1)) == whole(2408)[2400:]
        with pytest.raises(TypeError, match="steps_per_epoch"):
            len(loader)


def test_the_pool_fills_and_then_the_producer_idles():
    source = Numbers(1000)
    with Server(source, slots=5), Consumer() as loader:
        assert loader.info["fields"]["data"] == {"dtype": "float32", "shape": [8, 16]}
        assert (loader.info["size"], loader.info["seed"], len(loader)) == (1000, 0, 125)
        eventually(lambda: status()["samples_made"] == 40)
        assert len(source.made) == 40
        assert indices(take(loader, 1)) == [index for _, index in source.made[:8]]


class Noisy(Dataset):
    def __len__(self):
        return 37

    def __getitem__(self, index):
        in_worker = torch.utils.data.get_worker_info() is not None
        return torch.tensor([index, torch.rand(()) if in_worker else 0.5])


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "num_workers": 2, "drop_last": True},
        {"shuffle": True, "num_workers": 2, "persistent_workers": True},
        {"num_workers": 1},
    ],
    ids=str,
)
def test_training_through_a_consumer_gives_the_same_weights_bit_for_bit(options):
    def loader():
        return DataLoader(Noisy(), 8, generator=torch.Generator().manual_seed(5), **options)

    def train(batches):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            for batch in batches:
                optimizer.zero_grad()
                (model(batch) - batch[:, :1]).square().mean().backward()
                optimizer.step()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    direct = train(loader())
    with Server(loader()), Consumer() as consumer:
        assert torch.equal(train(consumer), direct)


def test_a_sampler_keeps_its_own_order():
    def loader():
        sampler = WeightedRandomSampler(
            [1, 5, 1, 9], 21, generator=torch.Generator().manual_seed(1)
        )
        return DataLoader(range(4), 4, sampler=sampler, collate_fn=collate)

    direct = loader()
    with Server(loader(), rows_are_samples=True), Consumer(batch_size=5) as consumer:
        assert len(consumer) == 5
        assert [indices(consumer) for _ in range(3)] == [indices(direct) for _ in range(3)]


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"sampler": WeightedRandomSampler([1] * 20, 20)}, {}]
)
def test_a_server_leaves_the_global_generator_alone(options):
    source = DataLoader(TensorDataset(torch.arange(20)), 4, **options)
    before = torch.get_rng_state()
    with Server(source), Consumer() as loader:
        assert [len(list(loader)) for _ in range(3)] == [5, 5, 5]
    assert torch.equal(torch.get_rng_state(), before)
