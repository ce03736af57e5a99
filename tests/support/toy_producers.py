"""Small producers, and ways to read one without a server, for the tests of the stages."""

import collections
import contextlib
import itertools
import threading

import torch

from gensocket import Producer
from gensocket.kit import epoch_batches

CPU = torch.device("cpu")


class Numbers(Producer):
    """Indexed. A sample's value is its index."""

    def __init__(self, size=None, batch_size=4, shuffle=False, classes=None):
        self.size, self.batch_size, self.shuffle, self.classes = size, batch_size, shuffle, classes
        self.made = 0
        self.threads = set()

    def setup(self, device, seed):
        self.threads.add(threading.get_ident())

    def make(self, indices, epoch):
        self.threads.add(threading.get_ident())
        self.made += len(indices)
        index = torch.tensor(indices, dtype=torch.int64)
        return {"value": index[:, None].float(), "index": index, "epoch": index * 0 + epoch}

    def info(self):
        return {"classes": self.classes} if self.classes else {}


class Skipping(Numbers):
    """Leaves out every third sample."""

    skipped = 0

    def make(self, indices, epoch):
        kept = [index for index in indices if index % 3 != 1]
        self.skipped += len(indices) - len(kept)
        return super().make(kept, epoch)

    def info(self):
        return {**super().info(), "skipped": self.skipped}


class ReadsAhead(Numbers):
    """Takes two requests more than it has answered."""

    calls = open = 0

    def make_many(self, requests, epoch):
        self.calls += 1
        self.open += 1
        self.requested, waiting = [], collections.deque()
        try:
            for indices in requests:
                self.requested.append(indices)
                waiting.append(indices)
                if len(waiting) > 2:
                    yield self.make(waiting.popleft(), epoch)
            for indices in waiting:
                yield self.make(indices, epoch)
        finally:
            self.open -= 1


class Counting(Producer):
    """Sequential. It makes every batch in the same memory."""

    def __init__(self, size=None, batch_size=4):
        self.size, self.batch_size, self.endless = size, batch_size, size is None

    def batches(self, epoch):
        memory = torch.empty(self.batch_size, dtype=torch.int64)
        numbers = itertools.islice(itertools.count(), self.size)
        while chunk := list(itertools.islice(numbers, self.batch_size)):
            index = memory[: len(chunk)].copy_(torch.tensor(chunk))
            yield {"value": index[:, None].float(), "index": index, "epoch": index * 0 + epoch}


@contextlib.contextmanager
def running(producer, epoch=0, seed=0, device=CPU):
    """An epoch's batches, with the producer set up before and closed after."""
    with contextlib.closing(producer):
        producer.setup(device, seed)
        with contextlib.closing(epoch_batches(producer, seed, epoch)) as batches:
            yield batches


def first(producer, count=None, **options):
    """The first `count` batches, or a whole epoch."""
    with running(producer, **options) as batches:
        return list(itertools.islice(batches, count))


def column(batches, key):
    return torch.cat([batch[key] for batch in batches]).tolist()
