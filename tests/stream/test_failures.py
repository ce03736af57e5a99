"""Guarantees 4 to 7: no silent end, deaths cost little, nothing is left, and all is private."""

import ctypes
import os
import signal
import stat
import threading
from pathlib import Path

import psutil
import pytest
import torch
from processes import DEADLINE, eventually, is_running, parent
from sources import (
    Numbers,
    in_thread,
    indices,
    read_passes,
    read_then_wait,
    status,
    take,
    until_waiting,
)
from torch.utils.data import DataLoader

import gensocket
from gensocket import Consumer, ProducerError, ProducerLost, Server, StreamEnded, StreamNotFound


class Failing(Numbers):
    def make(self, indices, epoch):
        if indices[0] == 40:
            raise OSError("disk on fire")
        return super().make(indices, epoch)


def read_until_error(**options):
    got = []
    with pytest.raises(ProducerError) as caught:
        for batch in Consumer(**options):
            got += indices([batch])
    return got, str(caught.value)


def test_an_exception_reaches_every_trainer_after_the_batches_before_it(processes):
    server = processes.call(gensocket.serve, Failing(shuffle=False), min_consumers=3)
    choices = [{}, {"batch_size": 4}, {"copy": False}]
    for trainer in [processes.call(read_until_error, **options) for options in choices]:
        got, message = trainer.receive()
        assert got == list(range(40))
        assert "OSError: disk on fire" in message and "in make" in message
    with pytest.raises(ProducerError, match="disk on fire"):
        server.receive()


def test_a_failed_setup_reaches_trainers_and_is_cleaned_up():
    class Broken(Numbers):
        closed = False

        def setup(self, device, seed):
            raise SystemExit("no licence")

        def close(self):
            self.closed = True

    with Server(source := Broken()) as server:
        for use in (list, len, lambda loader: loader.info, lambda _: gensocket.peek()):
            with pytest.raises(ProducerError, match="no licence"):
                use(Consumer())
        with pytest.raises(ProducerError, match="no licence"):
            server.wait(DEADLINE)
    assert source.closed


@pytest.mark.parametrize("source", [[], iter([]), Numbers(0), Numbers(5, drop_last=True)])
def test_an_empty_source_is_an_error(source):
    with Server(source), pytest.raises(ProducerError, match=r"no batches|too few"):
        list(Consumer())


@pytest.mark.parametrize("size", [20, None])
def test_a_source_that_skips_everything_is_an_error(size):
    class Skipping(Numbers):
        def make(self, indices, epoch):
            return super().make([], epoch)

    with Server(Skipping(size)), pytest.raises(ProducerError, match="skipped every sample"):
        list(Consumer(steps_per_epoch=2))


def test_a_stream_stopped_mid_pass_raises():
    with Server(Numbers(1000)), Consumer() as idle, Consumer() as loader:
        batches = iter(loader)
        next(batches)
        stopped = Server(Numbers(1000), "other")
        with Consumer("other") as other:
            others = iter(other)
            next(others)
            stopped.close()
            for reading in (others, other):
                with pytest.raises(StreamEnded, match="stopped"):
                    list(reading)
        assert len(list(batches)) == len(idle) - 1


def fork_unseen():
    """Fork as C code would, so that the child keeps every socket open."""
    if ctypes.PyDLL(None).fork() == 0:
        ctypes.PyDLL(None).pause()


def lack_pidfds(monkeypatch):
    """As an old kernel does, which has no call of that number."""
    monkeypatch.setattr("gensocket._base.linux._SYS_PIDFD_OPEN", -1)


def serve_with_children(pidfd):
    if not pidfd:
        lack_pidfds(pytest.MonkeyPatch())
    with Server(DataLoader(range(10_000), 8, num_workers=2)):
        parent().receive()
        fork_unseen()
        parent().send()
        parent().receive()


@pytest.mark.parametrize("pidfd", [True, False])
def test_a_killed_producer_raises_even_if_its_children_keep_its_sockets(
    processes, monkeypatch, pidfd
):
    if not pidfd:
        lack_pidfds(monkeypatch)
    server = processes.call(serve_with_children, pidfd)
    batches = iter(Consumer())
    kept = next(batches)
    server.send()
    server.receive()
    server.signal(signal.SIGKILL)
    with pytest.raises(ProducerLost):
        list(batches)
    assert kept.tolist() == list(range(8))


def memfds(pid="self"):
    links = [path.readlink() for path in Path(f"/proc/{pid}/fd").iterdir() if path.is_symlink()]
    return (Path(f"/proc/{pid}/maps").read_text() + str(links)).count("memfd:gensocket")


def count_after_kill():
    with Consumer() as loader:
        batches = iter(loader)
        take(batches, 20)
        parent().send(memfds())
        parent().receive()
        with pytest.raises(ProducerLost):
            list(batches)
    return memfds()


def serve_and_fork():
    with Server(Numbers(1000), slots=4):
        parent().receive()
        # A fork in the middle of a write would keep that one slot.
        eventually(lambda: status()["trainers"][0]["lag"] == 4)
        if os.fork() == 0:  # As a DataLoader worker would, it outlives its parent for a while.
            parent().send(os.getpid())
            signal.pause()
        signal.pause()


def test_nothing_outlives_a_killed_server_and_its_name_is_free(processes):
    server = processes.call(serve_and_fork)
    trainer = processes.call(count_after_kill)
    assert trainer.receive() > 0
    with pytest.raises(gensocket.GensocketError, match="already running"):
        Server(Numbers())
    server.send()
    worker = server.receive()
    server.signal(signal.SIGKILL)
    eventually(lambda: not is_running(server.pid))
    trainer.send()
    assert trainer.receive() == 0
    assert is_running(worker) and memfds(worker) == 0
    with Server(Numbers()):
        assert sorted(read_passes()[0]) == list(range(100))


def serve_twenty_times():
    def once():
        with Server(Numbers()), Consumer() as loader:
            list(loader)
        return len(os.listdir("/proc/self/fd")), threading.active_count(), memfds()

    return [once() for _ in range(20)]


def test_closing_leaves_no_files_threads_or_memory(processes, stream_dir):
    counts = processes.call(serve_twenty_times).receive()
    assert counts[-1] == (counts[0][0], 1, 0)
    assert os.listdir(stream_dir) == []


def hold_with_child():
    batches = iter(Consumer())
    next(batches)
    fork_unseen()
    parent().send()
    parent().receive()


@pytest.mark.parametrize("pidfd", [True, False])
def test_a_killed_trainer_lets_the_others_go_on(processes, monkeypatch, pidfd):
    if not pidfd:
        lack_pidfds(monkeypatch)
    with Server(Numbers(1000), min_consumers=2):
        victim = processes.call(hold_with_child)
        survivor = processes.call(read_passes, 2)
        victim.receive()
        until_waiting()
        victim.signal(signal.SIGKILL)
        assert [sorted(samples) for samples in survivor.receive()] == [list(range(1000))] * 2


def test_a_stopped_trainer_is_waited_for_by_name(processes, monkeypatch, caplog):
    monkeypatch.setattr("gensocket._base.waits._FIRST_REPORT", 2.5)
    with Server(Numbers(1000), min_consumers=2):
        slow = processes.call(read_then_wait, 3, grace=0)
        fast = in_thread(read_passes)
        slow.receive()
        slow.signal(signal.SIGSTOP)
        eventually(lambda: f"(pid {slow.pid}), which is inside a pass" in caplog.text)
        eventually(lambda: str(slow.pid) in status()["bottleneck"])
        slow.signal(signal.SIGCONT)
        slow.send()
        assert [slow.receive()] == fast()


def test_a_slow_producer_is_not_a_dead_one(monkeypatch, caplog):
    monkeypatch.setattr("gensocket._base.waits._FIRST_REPORT", 2.5)
    go = threading.Event()

    class Slow(Numbers):
        def make(self, indices, epoch):
            assert go.wait(DEADLINE)
            return super().make(indices, epoch)

    with Server(Slow(), max_stall=0.1):
        trainer = in_thread(read_passes, connect_timeout=0.1)
        eventually(lambda: "s for the producer" in caplog.text)
        assert status()["bottleneck"] == "producer"
        go.set()
        assert sorted(trainer()[0]) == list(range(100))


def test_a_missing_stream_lists_the_running_ones():
    with Server(Numbers()), pytest.raises(StreamNotFound, match=r"'cifar'.*'default'.*name=cifar"):
        Consumer("cifar", connect_timeout=0.05)


def test_a_pool_that_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr("gensocket._memory.pool.available_bytes", lambda: 2**22)
    with Server([torch.zeros(2**18)]), pytest.raises(ProducerError, match="fewer slots"):
        list(Consumer())


def test_no_port_opens_and_the_folder_is_private(processes, stream_dir, monkeypatch):
    monkeypatch.setenv("GENSOCKET_DIR", folder := f"{stream_dir}/new")
    server = processes.call(gensocket.serve, Numbers())
    trainer = processes.call(read_then_wait, 1)
    trainer.receive()
    assert [psutil.Process(p.pid).net_connections("inet") for p in (server, trainer)] == [[], []]
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700


def test_a_folder_that_others_can_reach_is_refused(stream_dir, monkeypatch):
    os.chmod(stream_dir, 0o755)
    for use in (lambda: Server(Numbers()), Consumer):
        with pytest.raises(gensocket.GensocketError, match="chmod 700"):
            use()
    os.chmod(stream_dir, 0o700)
    monkeypatch.setattr(os, "getuid", lambda uid=os.getuid(): uid + 1)  # noqa: B008
    with pytest.raises(gensocket.GensocketError, match="not a folder of your own"):
        Consumer()


def test_a_peer_of_another_user_is_refused_at_the_door(monkeypatch):
    with Server(Numbers()):
        monkeypatch.setattr(
            "gensocket._wire.address.struct.unpack", lambda *_: (1, os.getuid() + 1, 0)
        )
        with pytest.raises(gensocket.GensocketError, match="another user"):
            Consumer()
