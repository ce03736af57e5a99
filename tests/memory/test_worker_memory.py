"""A user's DataLoader, whose workers the server lets collate into reused memory."""

import multiprocessing
import random
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import eventually
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from gensocket import Consumer, ProducerError, Server
from gensocket.kit import as_producer, epoch_batches

WIDTH = 2**17


class Large(Dataset):
    def __init__(self, grows=False):
        self.grows = grows

    def __len__(self):
        return 61

    def __getitem__(self, index):
        width = WIDTH * (1 + self.grows * (index // 4 % 5))
        return {
            "pair": (torch.full((width,), index), torch.full((width,), -index)),
            "array": np.full((2, width), index, np.float32),
            "small": torch.tensor([index]),
            "name": f"sample {index}",
        }


class Uneven(IterableDataset):
    """One worker runs out at once, so the other is given all of the read-ahead."""

    def __iter__(self):
        count = 60 * torch.utils.data.get_worker_info().id
        return (Large()[index] for index in range(count))


def assert_same(ours, theirs):
    for got, expected in zip(ours, theirs, strict=True):
        assert got.pop("name") == expected.pop("name")
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Large(), {"prefetch_factor": 1}),
        (Large(), {"persistent_workers": True}),
        (Large(), {"sampler": range(60, 0, -1)}),
        (Large(), {"multiprocessing_context": "forkserver", "persistent_workers": True}),
        (Large(grows=True), {}),
        (Uneven(), {}),
    ],
    ids=["short read-ahead", "persistent", "sampler", "not forked", "growing", "iterable"],
)
def test_batches_are_the_loaders_own(dataset, options):
    loader = DataLoader(dataset, 4, num_workers=2, **options)
    with Server(loader, slots=2), Consumer() as consumer:
        next(iter(consumer))
        assert_same(consumer, loader)
    assert loader.collate_fn is default_collate


@pytest.mark.parametrize("prefetch", [1, 3])
@pytest.mark.parametrize("kept_every", [1, 5, 99])
def test_memory_is_reused_but_not_under_a_batch_that_is_kept(prefetch, kept_every):
    direct, kept, addresses = list(DataLoader(Large(), 4)), [], set()
    loader = DataLoader(Large(), 4, num_workers=2, prefetch_factor=prefetch)
    with closing(as_producer(loader)) as producer:
        producer.setup(torch.device("cpu"), 0)
        for number, batch in enumerate(epoch_batches(producer, 0, 0)):
            addresses.add(batch["pair"][0].data_ptr())
            kept += [batch["pair"][1][:, 7:]] * (number % kept_every == 0)
    expected = [batch["pair"][1][:, 7:] for batch in direct[::kept_every]]
    torch.testing.assert_close(kept, expected, rtol=0, atol=0)
    assert kept_every < 99 or len(addresses) <= 2 * (prefetch + 2) + 1


class Draws(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        info = torch.utils.data.get_worker_info()
        about = info.id, info.num_workers, info.seed, info.dataset.offset
        image = torch.rand(3, 2, 3).permute(2, 0, 1)
        return index, random.random(), np.random.rand(), image, *about


def set_offset(worker):
    torch.utils.data.get_worker_info().dataset.offset = worker + random.random()


def transposed(samples):
    return [column.transpose(0, -1) for column in default_collate(samples)]


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "batch_size": None},
        {"sampler": [3, 1, 2, 5, 0], "persistent_workers": True},
        {"collate_fn": transposed},
    ],
    ids=["shuffled", "unbatched", "sampler", "collate"],
)
def test_a_worker_is_as_one_of_torchs(options):
    def loader():
        generator = torch.Generator().manual_seed(3)
        given = {"batch_size": 2, "num_workers": 2, "worker_init_fn": set_offset, **options}
        return DataLoader(Draws(), generator=generator, **given)

    direct = loader()
    with closing(as_producer(loader())) as producer:
        producer.setup(torch.device("cpu"), 0)
        for epoch in range(2):
            served = list(epoch_batches(producer, 0, epoch))
            torch.testing.assert_close(served, list(direct), rtol=0, atol=0, check_stride=True)


def test_samples_of_unequal_size_get_torchs_error_and_the_workers_end():
    before = set(multiprocessing.active_children())
    loader = DataLoader(Large(grows=True), 8, num_workers=1)
    with Server(loader), pytest.raises(ProducerError, match="each tensor to be equal size"):
        list(Consumer())
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("collate_fn", [None, lambda samples: default_collate(samples)])
def test_no_worker_uses_dev_shm(monkeypatch, collate_fn):
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", None)
    with Server(DataLoader(Large(), 4, num_workers=1, collate_fn=collate_fn)), Consumer() as loader:
        assert_same(loader, DataLoader(Large(), 4))


def test_no_buffer_outlives_the_server():
    def buffers():
        return Path("/proc/self/maps").read_bytes().count(b"memfd:gensocket")

    before = buffers()
    with Server(DataLoader(Large(), 4, num_workers=2), slots=2), Consumer() as consumer:
        next(iter(consumer))
        assert buffers() > before + 3
    eventually(lambda: buffers() <= before, "the buffers to go", 10)
