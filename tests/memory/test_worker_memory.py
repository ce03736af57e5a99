"""A user's DataLoader, whose workers the server lets collate into reused memory."""

import multiprocessing
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import eventually
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from gensocket import Consumer, ProducerError, Server
from gensocket._source import collate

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


class WithPid(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.zeros(WIDTH), os.getpid()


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
def test_memory_is_reused_but_not_under_the_batch_in_hand(prefetch):
    loader = DataLoader(Large(), 4, num_workers=2, prefetch_factor=prefetch)
    collate.reuse_memory(loader)
    collated, stack = multiprocessing.Value("i"), loader.collate_fn

    class Counting(type(stack)):
        def __call__(self, samples):
            batch = super().__call__(samples)
            with collated.get_lock():
                collated.value += 1
            return batch

    stack.__class__ = Counting
    direct, addresses = iter(DataLoader(Large(), 4)), set()
    for number, batch in enumerate(collate.batches(loader)):
        ahead = min(16, number + 1 + 2 * prefetch)
        eventually(lambda ahead=ahead: collated.value == ahead, "the workers to read ahead")
        assert_same([dict(batch)], [next(direct)])
        addresses.add(batch["pair"][0].data_ptr())
    assert len(addresses) == 2 * (prefetch + 1)


def test_samples_of_unequal_size_get_torchs_error_and_the_workers_end():
    before = set(multiprocessing.active_children())
    loader = DataLoader(Large(grows=True), 8, num_workers=1)
    with Server(loader), pytest.raises(ProducerError, match="each tensor to be equal size"):
        list(Consumer())
    assert set(multiprocessing.active_children()) <= before


def files_left_by_workers_that_share_by_name():
    torch.multiprocessing.set_sharing_strategy("file_system")
    loader = DataLoader(WithPid(), 4, num_workers=2)
    with Server(loader, epochs=2), Consumer() as consumer:
        pids = {pid for _ in range(2) for _, pids in consumer for pid in pids.tolist()}
    files = [file for pid in pids for file in Path("/dev/shm").glob(f"torch_{pid}_*")]
    return len(pids), [file.name for file in files if file.stat().st_size >= WIDTH]


def test_the_file_system_strategy_leaks_nothing(processes):
    assert processes.call(files_left_by_workers_that_share_by_name).receive() == (4, [])


def test_no_buffer_outlives_the_server():
    def buffers():
        return Path("/proc/self/maps").read_bytes().count(b"memfd:gensocket")

    before = buffers()
    with Server(DataLoader(Large(), 4, num_workers=2), slots=2), Consumer() as consumer:
        next(iter(consumer))
        assert buffers() > before + 3
    eventually(lambda: buffers() <= before, "the buffers to go", 10)
