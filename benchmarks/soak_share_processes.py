"""The runs and ranks of benchmarks.soak_share. Each checks every batch and every pass."""

import itertools
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import DataLoader

import gensocket
from benchmarks.soak_processes import SIZE, WIDTH, Job, Stamped, check_pass, checked_indices, hush

LEAVE, WAITS = "leave", "waits"
"""Files in a job's folder: a request to end, and the longest wait for a batch in each pass."""


class Samples(data.Dataset[Any]):
    def __len__(self) -> int:
        return SIZE

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"index": index, "stamp": torch.full((WIDTH // 8,), index)}


class Shuffled(data.IterableDataset[Any]):
    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(Samples().__getitem__, torch.randperm(SIZE).tolist())


def _weighted(rows: int) -> DataLoader[Any]:
    sampler = data.WeightedRandomSampler([1.0] * SIZE, SIZE, replacement=False)
    return DataLoader(Samples(), 32, sampler=sampler)


SOURCES: dict[str, Callable[[int], Any]] = {
    "shuffled": lambda rows: DataLoader(Samples(), rows, shuffle=True, num_workers=2),
    "in-order": lambda rows: DataLoader(Samples(), rows, num_workers=1),
    "own-sampler": _weighted,
    "iterable": lambda rows: DataLoader(Shuffled(), 32),
    "producer": lambda rows: Stamped(),
}
"""By the stream's name. They are given a batch size, for those that share whatever it is."""


def run(job: Job, rank: int) -> None:
    """A script that never calls `close`."""
    rng = random.Random(job.seed)
    pause = rng.choice([0.002, 0.004, 0.008])
    with job.reporting(rank):
        source = SOURCES[str(job.stream)](rng.choice([32, 32, 24, 50]))
        sizes = [len(step) for step in torch.arange(SIZE).split(source.batch_size)]
        loader = gensocket.share(source, name=str(job.stream))
        while True:
            steps, longest, asked = [], 0.0, time.monotonic()
            for batch in loader:
                longest = max(longest, time.monotonic() - asked)
                steps.append(checked_indices(batch))
                if (job.folder / LEAVE).exists():
                    return
                time.sleep(rng.random() * pause)
                asked = time.monotonic()
            longest = max(longest, time.monotonic() - asked)
            check_pass([steps], whole=True)
            check_steps(steps, sizes)
            if job.stream == "in-order" and list(itertools.chain(*steps)) != list(range(SIZE)):
                raise AssertionError("a pass was out of order")
            with open(job.folder / WAITS, "a") as waits:
                print(longest, file=waits)
            job.note("passes")


def run_rank(job: Job, rank: int, interface: str = "lo") -> None:
    """A rank that meets the other in each step. If that one is gone, a ConnectionError ends it."""
    hush("run's seed")
    rng = random.Random(job.seed)  # The same in every rank.
    pause, rows = rng.choice([0.002, 0.008]) * (1 + rank), rng.choice([16, 16, 24])
    with job.reporting(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        store = f"file://{job.folder}/store"
        dist.init_process_group("gloo", store, rank=rank, world_size=job.ranks)
        sampler: Any = data.DistributedSampler(Samples(), seed=rng.randrange(2))
        plain = DataLoader(Samples(), rows, sampler=sampler, num_workers=1)
        sizes = list(map(len, plain.batch_sampler or ()))
        loader = gensocket.share(plain, name=str(job.stream))
        for epoch in itertools.count(rng.choice([0, 0, 5])):
            loader.sampler.set_epoch(epoch)
            steps = []
            for batch in loader:
                steps.append(checked_indices(batch))
                time.sleep(rng.random() * pause)
                leaves = torch.tensor(int((job.folder / LEAVE).exists()))
                _all_reduce(leaves)
                if leaves:
                    dist.destroy_process_group()
                    return
            check_steps(steps, sizes)
            seen = torch.tensor(list(itertools.chain(*steps))).bincount(minlength=SIZE)
            _all_reduce(seen)
            if not seen.all():
                raise AssertionError(f"no rank had samples {(seen == 0).nonzero().tolist()}")
            if rank == 0:
                job.note("passes")


def check_steps(steps: list[list[int]], sizes: list[int]) -> None:
    if (found := list(map(len, steps))) != sizes:
        raise AssertionError(f"a pass had steps of {found}, where alone it has {sizes}")


def _all_reduce(tensor: torch.Tensor) -> None:
    try:
        dist.all_reduce(tensor)
    except RuntimeError as error:
        raise ConnectionError("the other rank is gone") from error


def job_across(folder: Path, seed: int) -> Job:
    return Job("across", 2, "own_pace", seed, folder, folder / "checkpoint")


if __name__ == "__main__":  # A rank in a network namespace.
    torch.set_num_threads(1)
    run_rank(job_across(Path(sys.argv[1]), int(sys.argv[2])), int(sys.argv[3]), "wire")
