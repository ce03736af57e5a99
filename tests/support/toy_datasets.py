"""Small datasets for the tests of producer=dataset. They are importable by name, for Hydra."""

import itertools
import os
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset


def draws():
    """One number from each global generator."""
    numbers = [random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()]
    return torch.tensor(numbers, dtype=torch.float64)


def augment(sample):
    return {**sample, "augmented": draws()}


class Noisy(Dataset):
    def __init__(self, size=22):
        self.built = draws()
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"index": index, "drawn": draws(), "built": self.built, "name": f"n{index}"}


class NoisyStream(IterableDataset):
    """It does not shard itself, so a DataLoader would repeat it once per worker."""

    def __init__(self, size=22):
        self.size = size

    def __iter__(self):
        for index in itertools.islice(itertools.count(), self.size):
            yield {"index": index, "drawn": draws()}


class Calls(Dataset):
    def __init__(self, function, size=100):
        self.function, self.size = function, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


class Pids(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return os.getpid()
