"""No worker outlives its server."""

import contextlib
import ctypes
import math
import multiprocessing
import os
import signal
import threading

import pytest
import torch
from processes import eventually, is_running, parent
from sources import in_thread, read_passes
from torch.utils.data import DataLoader

import gensocket
from gensocket import Consumer, Server
from gensocket.kit import Workers, as_producer, fork_worker
from gensocket.producers.shuffle import Shuffle


class Pids:
    """Each sample is the process that loaded it."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return os.getpid()


class OwnLoader(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def in_a_generator(*arguments, **options):
    yield from DataLoader(*arguments, **options)


def in_a_stages_thread(*arguments, **options):
    return Shuffle(source=in_a_generator(*arguments, **options), capacity=2, batch_size=1)


def serve_and_name_a_worker(kind, method):
    with Server(kind(Pids(), num_workers=1, multiprocessing_context=method)), Consumer() as loader:
        batches = iter(loader)
        parent().send(int(next(batches)))
        signal.pause()


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *((kind, None) for kind in (DataLoader, OwnLoader, in_a_generator, in_a_stages_thread)),
        (DataLoader, "forkserver"),
    ],
)
def test_a_worker_that_cannot_run_still_ends_with_a_killed_server(processes, kind, method):
    server = processes.call(serve_and_name_a_worker, kind, method)
    worker = server.receive()
    os.kill(worker, signal.SIGSTOP)
    server.signal(signal.SIGKILL)
    eventually(lambda: not is_running(worker), deadline=30)


def test_a_trainers_own_loader_is_left_as_it_is():
    own = DataLoader(range(2), num_workers=1)
    with Server([torch.zeros(2)]):
        assert len(list(own)) == 2
    assert own.multiprocessing_context is None


def fork_from_a_thread():
    def work():
        parent().send(os.getpid())
        ctypes.PyDLL(None).pause()  # It keeps the GIL.

    thread = threading.Thread(target=fork_worker, args=(work,))
    thread.start()
    thread.join()
    parent().receive()
    eventually(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
    parent().send()
    signal.pause()


def test_a_worker_ends_with_its_parent_and_not_with_the_thread_that_forked(processes):
    server = processes.call(fork_from_a_thread)
    worker = server.receive()
    server.send()
    server.receive()
    assert is_running(worker)
    server.signal(signal.SIGKILL)
    eventually(lambda: not is_running(worker), deadline=30)


def read_until_stopped():
    with contextlib.suppress(gensocket.GensocketError):
        read_passes()


def serve_until_the_second_worker_starts(number):
    """That worker gets its turn only after the signal. A traceback keeps the first's iterator."""
    server, workers = os.getpid(), []
    gate, opener = multiprocessing.Pipe(duplex=False)

    def start_late():
        opener.close()
        parent().send(os.getpid())
        if len(workers) == 2:
            os.kill(server, number)
            gate.poll(None)

    os.register_at_fork(before=lambda: workers.append(0), after_in_child=start_late)
    in_thread(read_until_stopped)
    with pytest.raises(SystemExit) as _kept:
        gensocket.serve(DataLoader(torch.arange(8), num_workers=2))
    opener.close()
    signal.pause()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_server_that_is_stopped_as_a_worker_starts_leaves_none(processes, number):
    server = processes.call(serve_until_the_second_worker_starts, number)
    workers = server.receive(), server.receive()
    eventually(lambda: not any(map(is_running, workers)), deadline=30)
    assert number == signal.SIGKILL or is_running(server.pid)


def close_in_a_fork():
    with contextlib.closing(Workers(os, 1)) as workers:
        pid = workers.call("getpid")
        if not (child := os.fork()):
            try:
                workers.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return workers.call("getpid") == pid


def test_a_fork_that_cleans_up_leaves_its_parents_workers_alone(processes):
    assert processes.call(close_in_a_fork).receive()


def test_a_loaders_worker_finishes_its_sample_when_a_pass_is_left(tmp_path):
    class Caching(Pids):
        def __getitem__(self, index):
            with open(tmp_path / str(index), "w") as file:
                file.write(str(sum(range(index * 10**6))))
            return index

    with contextlib.closing(as_producer(DataLoader(Caching(), num_workers=1))) as producer:
        producer.setup(torch.device("cpu"), 0)
        with contextlib.closing(producer.make_many([[0], [9]], 0)) as batches:
            next(batches)
            eventually((tmp_path / "9").exists)
    assert int((tmp_path / "9").read_text()) == math.comb(9 * 10**6, 2)
