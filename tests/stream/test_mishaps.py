"""A stream outlasts cleaners, crowds and onlookers, and no mishap is a silent hang."""

import logging
import os
import pickle
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from processes import DEADLINE, eventually, parent
from sources import Numbers, in_thread, indices, read_passes, status
from torch.utils.data import DataLoader

import gensocket
from gensocket import Consumer, GensocketError, ProducerError, Server
from gensocket._client.slots import Slots
from gensocket.producers._recording.reader import Reader
from gensocket.producers.record import Record


@pytest.mark.parametrize("lost", ["folder", "door", "zmq", "lock"])
def test_deleted_files_come_back(stream_dir, monkeypatch, caplog, lost):
    monkeypatch.setattr("gensocket._server.control._ADDRESS_CHECK", 0.2)
    with Server(Numbers(16)), Consumer() as early:
        assert sorted(indices(early)) == list(range(16))
        if lost == "folder":
            shutil.rmtree(Path(stream_dir).rename(f"{stream_dir}-old"))
        else:
            Path(stream_dir, f"default.{lost}").unlink()
        eventually(lambda: "are back" in caplog.text)
        assert sorted(indices(early)) == list(range(16))
        early.close()
        assert sorted(read_passes()[0]) == list(range(16))
        with pytest.raises(GensocketError, match="already running"):
            Server(Numbers())
    assert not os.listdir(stream_dir)


def test_a_deleted_lock_does_not_free_the_name(stream_dir):
    with Server(Numbers()):
        Path(stream_dir, "default.lock").unlink()
        with pytest.raises(GensocketError, match="already running"):
            Server(Numbers())


def test_a_server_leaves_the_files_of_one_that_took_its_name(stream_dir, monkeypatch):
    monkeypatch.setattr("gensocket._server.control._ADDRESS_CHECK", DEADLINE)
    with Server(Numbers(8)) as first:
        shutil.rmtree(stream_dir)
        with Server(Numbers(16)):
            first.close()
            assert len(read_passes(connect_timeout=1)[0]) == 16


def serve_with_few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))
    gensocket.serve(Numbers(16))


def test_a_trainer_too_many_is_refused_and_the_rest_go_on(processes):
    processes.call(serve_with_few_files)
    crowd = [Consumer()]
    with pytest.raises(GensocketError, match=r"limit of 80 open files.*ulimit -n"):
        while len(crowd) < 80:
            crowd.append(Consumer(on_lag="skip"))
    assert sorted(indices(crowd[0])) == list(range(16))
    for loader in crowd:
        loader.close()


def test_trainers_read_on_while_a_peek_is_copied(monkeypatch):
    copying, done, views = threading.Event(), threading.Event(), Slots.views

    def slow(slots, record):
        if not copying.is_set():
            copying.set()
            assert done.wait(DEADLINE)
        return views(slots, record)

    monkeypatch.setattr(Slots, "views", slow)
    with Server(Numbers(320, shuffle=False)):
        eventually(lambda: status()["samples_made"] == 64)
        peeked = in_thread(gensocket.peek, n=12)
        assert copying.wait(DEADLINE)
        try:
            assert read_passes() == [list(range(320))]
        finally:
            done.set()
        assert indices([peeked()]) == list(range(52, 64))


def test_a_trainer_that_reads_nothing_for_long_misses_no_reply():
    class Wordy(Numbers):
        def info(self):  # Some are too long for the door, and the others soon fill it.
            return {"made": len(self.made), "text": "x" * (20_000 << len(self.made) // 8 % 2)}

    with Server(Wordy(8)) as server, Consumer() as idle, Consumer() as silent:
        read_passes(60)
        assert idle.info["text"] and sorted(indices(idle)) == list(range(8))
        assert idle.info["made"] >= 60 * 8
        server.close()
        with pytest.raises(gensocket.StreamEnded, match="was stopped"):
            list(silent)


@pytest.mark.parametrize("wait", ["greeting", "block", "batch"])
def test_a_wait_for_a_suspended_server_is_logged(processes, monkeypatch, caplog, wait):
    monkeypatch.setattr("gensocket._wire.connection._PROBE_AFTER", 0.2)
    monkeypatch.setattr("gensocket._wire.connection._MUTE_AFTER", 0.4)
    server = processes.call(gensocket.serve, Numbers(64))
    eventually(lambda: status()["samples_made"] == 64)
    with Consumer() as loader:
        batches = iter(loader)
        if wait == "block":
            next(batches)
        server.signal(signal.SIGSTOP)
        eventually(lambda: ") T " in Path(f"/proc/{server.pid}/stat").read_text())
        caplog.clear()
        waited = in_thread(lambda: Consumer().close() if wait == "greeting" else next(batches))
        eventually(lambda: "If it is suspended" in caplog.text)
        server.signal(signal.SIGCONT)
        waited()


def test_a_slow_producer_is_not_called_suspended(monkeypatch, caplog):
    monkeypatch.setattr("gensocket._wire.connection._PROBE_AFTER", 0.1)
    monkeypatch.setattr("gensocket._wire.connection._MUTE_AFTER", 1.0)

    def slow():
        threading.Event().wait(1.6)
        yield torch.zeros(1)

    with Server(slow()), Consumer() as loader:
        assert len(list(loader)) == 1
    assert "suspended" not in caplog.text


def test_a_batch_that_a_worker_cannot_send_is_an_error():
    source = DataLoader(range(4), 2, num_workers=1, collate_fn=lambda rows: (row for row in rows))
    with Server(source), Consumer() as loader, pytest.raises(ProducerError, match="plain data"):
        list(loader)


def test_a_loaders_timeout_holds():
    source = DataLoader(range(4), num_workers=1, collate_fn=lambda _: time.sleep(2), timeout=0.1)
    with Server(source), Consumer() as loader, pytest.raises(ProducerError, match="timed out"):
        list(loader)


def serve_with_a_signal_in_the_fork(number):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    lock, pid, fork, forking, released = logging._lock, os.getpid(), os.fork, [], []

    class Lock:
        """The lock that the fork hooks of `logging` hold. The signal lands as they let go."""

        acquire = __enter__ = lock.acquire
        __exit__, _at_fork_reinit = lock.__exit__, lock._at_fork_reinit

        def release(self):
            if forking and os.getpid() == pid:
                signal.raise_signal(forking.pop())
                released.append(True)
            lock.release()

    logging._lock = Lock()
    os.fork = lambda: forking.append(number) or fork()
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        gensocket.serve(DataLoader(range(64), 4, num_workers=1))
    parent().send(len(released))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_waits_for_a_fork_and_then_stops_the_server(processes, number):
    server = processes.call(serve_with_a_signal_in_the_fork, number)
    assert server.receive() == 1
    assert server.wait() == 0


@pytest.mark.parametrize("command", ["", ".train", ".tune", ".status", ".doctor"])
def test_ctrl_c_while_torch_is_imported_ends_a_command_quietly(processes, command):
    started = processes.command("-m", f"gensocket{command}")
    eventually(lambda: "libtorch" in Path(f"/proc/{started.pid}/maps").read_text())
    started.process.send_signal(signal.SIGINT)
    assert (started.wait(), started.output) == (-signal.SIGINT, "")


def test_a_restarted_recorder_takes_up_its_own_recording_and_no_other(tmp_path):
    def record():
        return Record(source=Numbers(16, 4), path=tmp_path / "rec", shard_mb=1e-6)

    recipe, cpu = pickle.dumps(record()), torch.device("cpu")
    for requests in ([[0, 1, 2, 3], [4, 5, 6, 7]], [[6, 7, 8, 9], range(10, 14), [14, 15]], [[0]]):
        replica = pickle.loads(recipe)
        replica.setup(cpu, 0)
        list(replica.make_many(map(list, requests), 0))
    reader = Reader(tmp_path / "rec")
    assert indices(map(reader.batch, range(len(reader.counts)))) == list(range(16))
    assert reader.manifest["complete"]
    with pytest.raises(GensocketError, match="never overwrites"):
        record().setup(cpu, 0)
