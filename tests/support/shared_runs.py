"""Scripts that read a loader with and without `share`, and digests of all that they saw."""

import hashlib
import os
import random
import time
from dataclasses import dataclass

import numpy as np
import torch
from processes import parent
from torch.utils import data

import gensocket

SIZE = 48


def load():
    """Stands for decoding a sample, which is slow enough to be worth sharing, and is counted."""
    time.sleep(0.002)
    with open(f"{os.environ['TALLIES']}/{os.getpgrp()}", "ab") as file:
        file.write(b".")


def noise():
    return [torch.rand(()).item(), random.random(), np.random.rand()]


class Noisy(data.Dataset):
    scale = 1

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        load()
        return {"image": torch.rand(3, 64, 64) * self.scale, "index": index, "noise": noise()}


class Still(Noisy):
    def __getitem__(self, index):
        load()
        return torch.arange(4096.0).view(64, 64).T * index * self.scale, str(index)


class OwnGenerator(Noisy):
    def __init__(self):
        self.generator = np.random.default_rng(5)

    def __getitem__(self, index):
        load()
        return self.generator.random(3) * self.scale


class Counting(Noisy):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index) | {"late": self.calls // 20}


class CachesDraws(Noisy):
    def __init__(self):
        self.kept = dict.fromkeys(range(99, 340))  # It becomes a long one.

    def __getitem__(self, index):
        load()
        return (
            self.kept.setdefault(index % 30 + 400 * random.randrange(3), random.random())
            * self.scale
        )


class Remembers(Noisy):
    def __init__(self):
        self.recent = [0]

    def __getitem__(self, index):
        self.recent.append(index)
        return super().__getitem__(index) | {"other": self.recent.pop(0)}


class Buffered(data.IterableDataset):
    """What it gives depends on what it drew, and on its settings, some samples ago."""

    scale = 1

    def __iter__(self):
        waiting = []
        for index in range(SIZE + 3):
            load()
            waiting.append([index * self.scale, *noise()])
            if len(waiting) > 4:
                yield torch.tensor(waiting.pop(random.randrange(5)))


DATASETS = [Noisy, Still, OwnGenerator, Counting, CachesDraws, Remembers, Buffered]


def mix_up(samples):
    return data.default_collate(samples), random.random()


@dataclass
class Script:
    dataset: type = Noisy
    sampler: str = "shuffled"
    batch_size: int | None = 4
    workers: int = 0
    persistent: bool = False
    generator: bool = False
    collate: object = None
    global_seed: int = 0
    passes: tuple = (None, None)
    """After how many batches each is left."""
    changes_at: int | None = None
    pause: float = 0

    def loader(self):
        dataset, options = self.dataset(), {}
        if self.dataset is not Buffered:
            options = {
                "in order": {},
                "shuffled": {"shuffle": True},
                "weighted": {"sampler": data.WeightedRandomSampler(range(1, SIZE + 1), SIZE)},
                "rank": {"sampler": data.DistributedSampler(dataset, 2, 1)},
            }[self.sampler]
        return data.DataLoader(
            dataset,
            self.batch_size,
            num_workers=self.workers,
            persistent_workers=self.persistent and self.workers > 0,
            generator=torch.Generator().manual_seed(1) if self.generator else None,
            collate_fn=self.collate if self.batch_size else None,
            **options,
        )

    def batches(self, share):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(self.global_seed)
        loader = self.loader() if share is None else gensocket.share(self.loader(), **share)
        yield "ready"
        for epoch, last in enumerate(self.passes):
            if self.sampler == "rank" and self.dataset is not Buffered:
                loader.sampler.set_epoch(epoch)
            for step, batch in enumerate(loader):
                yield batch
                time.sleep(self.pause)
                if step == self.changes_at:
                    loader.dataset.scale += 1
                if step == last:
                    break
            yield noise()


def digest(value):
    if isinstance(value, torch.Tensor):
        value = value.dtype, value.shape, value.stride(), value.numpy().tobytes()
    elif isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        value = type(value), [digest(item) for item in items]
    return hashlib.sha1(repr(value).encode()).hexdigest()


def _read(script, share, folder, halt_at):
    os.environ["TALLIES"], seen = str(folder), []
    for step, batch in enumerate(script.batches(share)):
        if step == 0:
            parent().send()
            parent().receive()
        seen.append(digest(batch))
        if halt_at is not None and step == halt_at[0]:
            os.killpg(0, halt_at[1])
    return seen


class Runs:
    def __init__(self, processes, folder):
        self._processes, self._folder = processes, folder

    def start(self, *runs):
        """Each is a script, the options of `share` or `None`, and perhaps a step and a signal."""
        children = [
            self._processes.call(_read, script, share, self._folder, halt or None)
            for script, share, *halt in runs
        ]
        for child in children:
            child.receive()
        for child in children:
            child.send()
        return children

    def alone(self, script, share=None):
        return self.start((script, share))[0].receive()

    def loads(self, *children):
        return sum((self._folder / str(child.pid)).stat().st_size for child in children)
