"""The runs of benchmarks.soak_share. Each compares every pass with its plain DataLoader's."""

import random
import signal
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

import gensocket
from benchmarks.soak_processes import Job
from gensocket.status import shared_loaders

LEAVE, WAITS, TAKEN = "leave", "waits", "taken"
"""Files in a job's folder: a request to end, each pass's longest wait, and the part taken."""
_SIZE, _ROWS = 256, 8


class Samples(data.Dataset[Any]):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return _SIZE

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.seconds)
        return torch.rand(8192) + index + random.random()


class Shuffled(Samples, data.IterableDataset[Any]):
    def __iter__(self) -> Iterator[torch.Tensor]:
        return map(self.__getitem__, torch.randperm(_SIZE).tolist())


SOURCES: dict[str, dict[str, Any]] = {
    "shuffled": {"shuffle": True, "num_workers": 2},
    "in-order": {"num_workers": 1},
    "own-sampler": {"sampler": data.WeightedRandomSampler([1.0] * _SIZE, _SIZE)},
    "own-collate": {"shuffle": True, "num_workers": 1, "collate_fn": torch.stack},
    "iterable": {"num_workers": 1},
}


def _loader(name: str, seconds: float) -> data.DataLoader[Any]:
    dataset = Shuffled(seconds) if name == "iterable" else Samples(seconds)
    return data.DataLoader(dataset, _ROWS, **SOURCES[name])


def _pass(loader: Any) -> Iterator[torch.Tensor]:
    """All passes are alike, so that a run which has just started meets the others."""
    random.seed(0)
    torch.manual_seed(0)
    yield from loader
    yield torch.rand(1) + random.random()


def run(job: Job, rank: int) -> None:
    rng, resumed = random.Random(job.seed), [0.0]
    signal.signal(signal.SIGCONT, lambda *_: resumed.append(time.monotonic()))
    with job.reporting(rank):
        expected = list(_pass(_loader(str(job.stream), 0)))
        loader = gensocket.share(_loader(str(job.stream), 0.001))
        while not (job.folder / LEAVE).exists():
            longest, asked = 0.0, time.monotonic()
            for batch, right in zip(_pass(loader), expected, strict=True):
                longest = max(longest, time.monotonic() - max(asked, resumed[-1]))
                if not torch.equal(batch, right):
                    raise AssertionError("a batch was not the plain DataLoader's")
                time.sleep(rng.random() * 0.004)
                asked = time.monotonic()
            took = max(one["took"] for one in shared_loaders())
            for name, figure in ((WAITS, longest), (TAKEN, took)):
                with open(job.folder / name, "a") as file:
                    print(figure, file=file)
            job.note("passes")
