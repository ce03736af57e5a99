"""The CUDA stream of a source that runs on a thread of its own."""

import threading
from contextlib import closing

import pytest
import torch
from toy_producers import Numbers, column, first

from gensocket.producers._stages.thread import Arrivals, Buffered
from gensocket.producers.replay import Replay
from gensocket.producers.shuffle import Shuffle

CUDA = torch.device("cuda")


def read(source, device, keep, ahead=0):
    with closing(Buffered(source, 1000, None)) as stage:
        stage.setup(device, 0)
        assert not Arrivals(stage, 0, lambda samples: keep(samples) or [], ahead).take()


@pytest.mark.parametrize("ahead", [0, 8])
def test_the_reader_waits_for_its_own_batch_and_no_later_one(monkeypatch, ahead):
    class Stream:
        """`queued` is its own work, and `follows` the work that it has waited for."""

        device = torch.device("cpu")

        def __init__(self, device=None):
            self.queued, self.follows, self.finished = [], set(), []

        def record_event(self):
            return tuple(self.queued)

        def wait_event(self, event):
            self.follows.update(event)

        def wait_stream(self, other):
            self.wait_event(other.record_event())

        def synchronize(self):
            self.finished = list(self.queued)

    class Source(Numbers):
        def setup(self, device, seed):
            self.stream = torch.cuda.current_stream()
            assert self.stream.follows == {"the caller's"}

        def make(self, indices, epoch):
            torch.cuda.current_stream().queued.append(indices[0])
            return super().make(indices, epoch)

        def close(self):
            assert self.stream.finished == [0, 4, 8]

    default, local, kept = Stream(), threading.local(), []
    default.queued.append("the caller's")
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: setattr(local, "stream", stream))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: getattr(local, "stream", default))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *pair: kept.append(pair))
    source = Source(size=12)
    numbers = iter(range(3))

    def keep(samples):
        assert default.follows == set(range(0, 4 * next(numbers) + 1, 4))
        if ahead:  # Such a reader never waits, on the host or on the GPU.
            assert default.follows <= set(source.stream.finished)
        held = {id(tensor) for tensor, stream in kept if stream is default}
        assert held >= set(map(id, samples.columns.values()))

    read(source, torch.device("cuda", 0), keep, ahead)
    assert default.queued == ["the caller's"] and default.follows == {0, 4, 8}


@pytest.mark.parametrize("stage", [Replay, Shuffle])
def test_a_source_on_the_cpu_starts_no_cuda(processes, stage):
    assert processes.call(read_on_the_cpu, stage).receive() == list(range(12))


def read_on_the_cpu(stage):
    torch.cuda.Stream = torch.cuda.set_device = torch._C._cuda_init = None
    return sorted(set(column(first(stage(source=Numbers(size=12)), device=CUDA), "index")))


class Late(Numbers):
    """Its values are wrong until a long kernel has ended."""

    def make(self, indices, epoch):
        right = super().make(indices, epoch)["index"].cuda()
        self.stream = torch.cuda.current_stream()
        index = torch.full_like(right, -1)
        torch.cuda._sleep(50_000_000)
        return {"index": index.copy_(right)}


def replay_a_late_source(started, options):
    if started:
        torch.cuda.init()
    source = Late(size=32)
    batches = first(Replay(source=source, shift=0, **options), device=CUDA)
    return sorted(column(batches, "index")), source.stream != torch.cuda.current_stream()


@pytest.mark.cuda
@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("options", [{"reuse": 1}, {"reuse": "auto", "max_reuse": 1}])
def test_replay_reads_a_late_source_whole(processes, started, options):
    found = processes.call(replay_a_late_source, started, options).receive()
    assert found == (list(range(32)), True)


@pytest.mark.cuda
def test_a_late_reader_keeps_its_batch():
    copies = []

    def keep(samples):
        torch.cuda._sleep(300_000_000)
        copies.append(samples.batch()["index"].clone())

    read(Late(size=32), CUDA, keep)
    assert torch.cat(copies).tolist() == list(range(32))
