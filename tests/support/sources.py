"""Sources and trainers that many tests use."""

import itertools
import threading
from concurrent.futures import Future

import torch
from processes import DEADLINE, eventually, parent

import gensocket
from gensocket.kit import as_producer
from gensocket.status import streams


class Numbers(gensocket.Producer):
    """Sample i is `index` i with a row of `data` that is all i, so a torn batch shows."""

    def __init__(self, size=100, batch_size=8, shuffle=True, width=16, drop_last=False):
        self.size, self.batch_size, self.shuffle = size, batch_size, shuffle
        self.width, self.drop_last = width, drop_last
        self.made = []

    def make(self, indices, epoch):
        self.made += [(epoch, index) for index in indices]
        index = torch.tensor(indices)
        return {"index": index, "data": index[:, None].float().repeat(1, self.width)}


def indices(batches):
    """The samples of `Numbers` batches, each checked."""
    found = []
    for batch in batches:
        assert (batch["data"] == batch["index"][:, None]).all(), "a batch is torn"
        found += batch["index"].tolist()
    return found


def take(iterator, count):
    return list(itertools.islice(iterator, count))


def read_passes(passes=1, name="default", **options):
    """A trainer. Returns the samples of each pass."""
    with gensocket.Consumer(name, **options) as loader:
        return [indices(loader) for _ in range(passes)]


def read_then_wait(count, name="default", **options):
    """A trainer that says when it has had `count` batches, and reads on when told to."""
    with gensocket.Consumer(name, **options) as loader:
        batches = iter(loader)
        first = take(batches, count)
        parent().send("holding")
        parent().receive()
        return indices(first) + indices(batches)


def in_thread(function, *arguments, **keywords):
    """Start a call, and return a function that waits for its result."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return lambda: future.result(DEADLINE)


def status(name="default"):
    return eventually(lambda: next((s for s in streams() if s["name"] == name), None), name)


def until_waiting(count=1, name="default"):
    """Until that many trainers are waiting for the stream."""
    eventually(lambda: sum(t["state"] == "waiting" for t in status(name)["trainers"]) >= count)


def declared(loader):
    """A DataLoader whose own collate function gives one row per sample."""
    producer = as_producer(loader)
    producer.rows_are_samples = True
    return producer
