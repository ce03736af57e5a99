"""Shared loaders in distributed jobs, against what the same job gets without sharing."""

import collections
import itertools
import os
import socket

import pytest
import torch
from processes import parent
from torch.utils.data import DataLoader, Dataset, DistributedSampler, WeightedRandomSampler

import gensocket


class Numbers(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, os.getpid()


def indices(loader):
    return [batch[0].tolist() for batch in loader]


def sizes(batches):
    return [len(batch) for batch in batches]


def joined(passes):
    return [index for batches in passes for batch in batches for index in batch]


@pytest.mark.parametrize(("shuffle", "drop_last"), [*itertools.product([False, True], repeat=2)])
def test_ranks_of_a_distributed_sampler_take_its_steps_and_samples(shuffle, drop_last):
    data, epochs, expected = Numbers(23), collections.defaultdict(list), []
    for rank in range(3):
        sampler = DistributedSampler(data, 3, rank, shuffle, drop_last=drop_last)
        plain = DataLoader(data, 3, sampler=sampler)
        with gensocket.share(plain, name="train") as loader:
            for epoch in range(2):
                loader.sampler.set_epoch(epoch)
                epochs[epoch].append(indices(loader))
        expected.append(indices(plain))
    for passes in epochs.values():
        assert [*map(sizes, passes)] == [*map(sizes, expected)]
        assert len(set(joined(passes))) == len(set(joined(expected)))
        assert shuffle or passes == expected
    if shuffle:
        assert epochs[0] != epochs[1]
        assert set(joined(epochs[0] + epochs[1])) == set(range(23))


def prepared(loader, rank, **options):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, num_processes=2, process_index=rank, **options)


@pytest.mark.parametrize("size", [3, 16, 18, 20, 23])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"even_batches": False}, {"split_batches": True}, {"drop_last": True}],
    ids=str,
)
def test_accelerates_ranks_take_its_steps_and_samples(size, shuffle, options):
    options, ours, theirs = dict(options), [], []
    drop_last = options.pop("drop_last", False)
    for rank in range(2):
        order = torch.Generator().manual_seed(0)
        plain = DataLoader(Numbers(size), 4, shuffle, drop_last=drop_last, generator=order)
        with gensocket.share(plain, name="train") as loader:
            batches = list(prepared(loader, rank, **options))
        assert all(os.getpid() not in batch[1] for batch in batches)
        ours.append(indices(batches))
        theirs.append(indices(prepared(plain, rank, **options)))
    assert [*map(sizes, ours)] == [*map(sizes, theirs)]
    assert shuffle or ours == theirs
    # As gather_for_metrics does: rank after rank in each step, less the padding at the end.
    gathered = joined([filter(None, step) for step in itertools.zip_longest(*ours)])[:size]
    assert len(set(gathered)) == len(set(joined(theirs)))


@pytest.mark.parametrize("kind", ["shuffled", "in order", "weighted"])
def test_skip_first_batches_gives_the_rest_of_the_epoch(kind):
    from accelerate import skip_first_batches

    def start():
        sampler = WeightedRandomSampler([1] * 30, 30) if kind == "weighted" else None
        plain = DataLoader(Numbers(30), 4, shuffle=kind == "shuffled", sampler=sampler)
        torch.manual_seed(0)
        return gensocket.share(prepared(plain, 1), name="train")

    whole = indices(loader := start())
    loader.close()
    rest = skip_first_batches(loader := start(), 2)
    assert (len(rest), indices(rest)) == (2, whole[2:])
    assert sizes(indices(loader)) == sizes(whole)
    loader.close()


def start_job(processes, function, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return [processes.call(_as_rank, rank, port, function, *arguments) for rank in range(2)]


def _as_rank(rank, port, function, *arguments):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({key: str(value) for key, value in ranks.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(ACCELERATE_USE_CPU="true")
    return function(*arguments)


def _accelerate(on_lag):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    loader = gensocket.share(DataLoader(Numbers(45), 4, True), name="train", on_lag=on_lag)
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), loader)
    steps, seen, hosts = 0, [], set()
    for epoch in range(2):
        for number, (index, host) in enumerate(loader):
            with accelerator.accumulate(model):
                steps += accelerator.sync_gradients
            seen += accelerator.gather_for_metrics(index).tolist()
            hosts |= set(host.tolist())
            if (epoch, number) == (0, 1):
                parent().send(hosts)
                parent().receive()
    return steps, sorted(seen[:45]), sorted(seen[45:])


def test_a_job_goes_on_while_another_stands_still_and_that_one_then_ends_too(processes):
    first = start_job(processes, _accelerate, None)
    hosts = [rank.receive() for rank in first]
    second = start_job(processes, _accelerate, None)
    assert [rank.receive() for rank in second] == hosts
    for job in (first, second):
        for rank in job:
            rank.send()
        assert [rank.receive() for rank in job] == [(4, list(range(45)), list(range(45)))] * 2


def _lightning(folder):
    import lightning

    seen = collections.defaultdict(list)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            seen[self.current_epoch].append(batch)
            return self.weight.sum()

        def validation_step(self, batch):
            seen["val", self.trainer.sanity_checking, self.current_epoch].append(batch)

        def val_dataloader(self):
            return gensocket.share(DataLoader(Numbers(14), 3), name="val")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    loader = gensocket.share(DataLoader(Numbers(22), 4, shuffle=True), name="train")
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, default_root_dir=folder, **quiet
    )
    trainer.fit(Model(), loader)
    assert all(os.getpid() not in batch[1] for batches in seen.values() for batch in batches)
    return {key: indices(batches) for key, batches in seen.items()}


def test_lightning_adds_its_sampler_and_the_loader_is_still_shared(processes, tmp_path):
    first, second = (rank.receive() for rank in start_job(processes, _lightning, tmp_path))
    for epoch in range(2):
        assert sizes(first[epoch]) == sizes(second[epoch]) == [4, 4, 3]
        assert sorted(joined([first[epoch], second[epoch]])) == list(range(22))
        assert second["val", False, epoch] == [[1, 3, 5], [7, 9, 11], [13]]
    assert first[0] != first[1]


def _unsharded():
    torch.manual_seed(5)
    return indices(gensocket.share(DataLoader(Numbers(20), 4, True), name="train", on_lag="wait"))


def test_ranks_that_read_the_same_batches_alone_still_do(processes):
    first, second = (rank.receive() for rank in start_job(processes, _unsharded))
    assert first == second
    assert sorted(joined([first])) == list(range(20)) != joined([first])
