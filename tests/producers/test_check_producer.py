import contextlib
import itertools
import socket
import subprocess
import threading

import pytest
import torch
from toy_producers import Counting, Numbers, ReadsAhead, Skipping

from gensocket import Producer, testing
from gensocket._base.errors import UsageError
from gensocket.testing import check_producer


class Unseeded(Numbers):
    def make(self, indices, epoch):
        return torch.rand(len(indices))


class UnseededInLaterEpochs(Counting):
    def batches(self, epoch):
        yield torch.rand(self.size) * epoch


class OneGeneratorForAll(Numbers):
    def setup(self, device, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def make(self, indices, epoch):
        return torch.rand(len(indices), generator=self.generator)


class Sorts(Numbers):
    def make(self, indices, epoch):
        return super().make(sorted(indices), epoch)


class Rounds(Numbers):
    def make(self, indices, epoch):
        return {"value": torch.tensor(indices) + 1e-5 * len(indices)}


class LabelsByBatchSize(Numbers):
    def make(self, indices, epoch):
        return {"label": torch.tensor(indices) + len(indices)}


class IgnoresCount(Numbers):
    def make(self, indices, epoch):
        return torch.zeros(self.batch_size)


class SkipsSilently(Skipping):
    def info(self):
        return {}


class OverstatesIndices(Numbers):
    def make(self, indices, epoch):
        return torch.arange(self.size - 1)[indices]


class Yields(Producer):
    def __init__(self, count, size=None, endless=False, batch=None):
        self.count, self.size, self.endless = count, size, endless
        self.batch = torch.zeros(2) if batch is None else batch

    def batches(self, epoch):
        return itertools.repeat(self.batch, self.count)


class OneEpochOnly(Producer):
    def setup(self, device, seed):
        self.rest = iter([torch.zeros(2)])

    def batches(self, epoch):
        return self.rest


class ListsRequests(Numbers):
    def make_many(self, requests, epoch):
        return iter([self.make(indices, epoch) for indices in requests])


class ObjectInInfo(Numbers):
    def info(self):
        return {"device": torch.device("cpu")}


class CloseNeedsSetup(Numbers):
    def setup(self, device, seed):
        self.model = object()

    def close(self):
        del self.model


@pytest.mark.parametrize(
    "factory",
    [
        Numbers,
        ReadsAhead,
        Counting,
        lambda: Numbers(size=1),
        lambda: Numbers(size=10, shuffle=True),
        lambda: Skipping(size=10),
        lambda: Counting(size=10),
        lambda: Yields(3),
        lambda: Yields(3, batch={"loss": torch.tensor([float("nan")]).bfloat16(), "name": None}),
    ],
)
def test_sound_producers_pass(factory):
    check_producer(factory)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (Unseeded, "same seed must give the same batches"),
        (lambda: UnseededInLaterEpochs(size=4), "same seed must give the same batches"),
        (OneGeneratorForAll, "same sample in reverse order"),
        (Sorts, "same sample in reverse order"),
        (Rounds, r"in smaller batches, but batch\['value'\] differs by up to 3e-05"),
        (IgnoresCount, "one sample per index"),
        (SkipsSilently, "one sample per index"),
        (lambda: OverstatesIndices(size=100), "size is 100, but .* raised IndexError"),
        (lambda: OverstatesIndices(size=6), "size is 6, but .* raised IndexError"),
        (lambda: Yields(5, size=11), "size is 11, but an epoch has 10 samples"),
        (lambda: Yields(5, size=9), "size is 9, but an epoch has more"),
        (lambda: Yields(2, endless=True), "endless is set"),
        (lambda: Yields(1, batch={"when": object()}), r"batch\['when'\] is a builtins.object"),
        (lambda: Yields(0), "epoch 0 must have a batch"),
        (OneEpochOnly, "epoch 1 must have a batch"),
        (ListsRequests, "must not read all of its requests"),
        (lambda: Numbers(batch_size=0), "batch_size must be"),
        (ObjectInInfo, "plain data"),
        (CloseNeedsSetup, r"close\(\) must work when setup\(\) did not finish"),
        (lambda same=Numbers(): same, "new producer each time"),  # noqa: B008
        (list, "not a gensocket.Producer"),
    ],
)
def test_broken_producers_fail(factory, message):
    with pytest.raises(AssertionError, match=message):
        check_producer(factory)


def test_tolerance_covers_floats_only():
    check_producer(Rounds, tolerance=1e-4)
    with pytest.raises(AssertionError, match="label"):
        check_producer(LabelsByBatchSize, tolerance=100)


def take_thread(stack):
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)
    thread.start()
    stack.callback(thread.join)
    stack.callback(stop.set)


def take_process(stack):
    stack.callback(stack.enter_context(subprocess.Popen(["sleep", "60"])).kill)


def take_file(stack):
    stack.enter_context(open(__file__))  # noqa: SIM115


def take_socket(stack):
    stack.enter_context(socket.socket(socket.AF_UNIX))


@pytest.mark.parametrize("take", [take_thread, take_process, take_file, take_socket])
def test_what_close_leaves_is_named(take, monkeypatch):
    kind = take.__name__.removeprefix("take_")
    monkeypatch.setattr(testing, "_CLEANUP_SECONDS", 0)

    class Leaks(Numbers):
        def setup(self, device, seed):
            take(stack)

    class CleansUp(Leaks):
        def close(self):
            stack.close()

    with contextlib.ExitStack() as stack:
        check_producer(CleansUp)
        with pytest.raises(AssertionError, match=f"but left: .'{kind} "):
            check_producer(Leaks)


def test_a_renewed_connection_is_no_leak():
    class Reconnects(Numbers):
        def setup(self, device, seed):
            pool.close()
            take_socket(pool)

    with contextlib.ExitStack() as pool:
        check_producer(Reconnects)


def test_an_epoch_too_long_to_count_is_reported():
    with pytest.warns(UserWarning, match="was not counted"):
        check_producer(lambda: Numbers(size=10**9))


def test_a_producer_in_place_of_a_factory():
    with pytest.raises(UsageError, match="lambda"):
        check_producer(Numbers())


@pytest.mark.parametrize("batch", [None, {"x": torch.ones(3), "y": torch.ones(5)}])
def test_a_batch_without_rows_breaks_a_rule(batch):
    class Rowless(Producer):
        def make(self, indices, epoch):
            return batch

    with pytest.raises(AssertionError, match="one row per index"):
        check_producer(Rowless)
