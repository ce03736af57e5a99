"""Awkward hosts and bad arguments. Each works or gets a clear error, and the server lives on."""

import contextlib
import multiprocessing
import os
import pickle
import random
import socket
import threading

import numpy as np
import pytest
import torch
import zmq
from processes import DEADLINE, eventually
from sources import Numbers, in_thread, indices, read_passes, status, until_waiting
from torch.utils.data import DataLoader, TensorDataset

import gensocket
from gensocket import Consumer, GensocketError, Server
from gensocket._base.limits import MAX_TRAINERS
from gensocket._schedule.jobs import ReadOptions
from gensocket._schedule.position import Had, Position
from gensocket._wire import protocol
from gensocket._wire.connection import Connection

WHOLE = [list(range(100))]


def serves():
    return [sorted(samples) for samples in read_passes()] == WHOLE


def fork_while_reading():
    got, context = [], multiprocessing.get_context("fork")
    with Consumer() as loader:
        batches = iter(loader)
        for batch in batches:
            got += indices([batch])
            if len(got) == 16:
                assert len(list(DataLoader(range(4), num_workers=2))) == 4
                errors = context.SimpleQueue()
                child = context.Process(target=misuse, args=(loader, batches, errors))
                child.start()
                child.join(DEADLINE)
                assert child.exitcode == 0
    return sorted(got), errors.get(), errors.get()


def misuse(loader, batches, errors):
    for reading in (batches, loader):
        with pytest.raises(GensocketError) as caught:
            next(iter(reading))
        errors.put(str(caught.value))
    loader.close()


def test_a_trainer_may_fork(processes):
    with Server(Numbers()):
        samples, *errors = processes.call(fork_while_reading).receive()
    assert [samples] == WHOLE and all("the process that made it" in error for error in errors)


def test_workers_start_while_the_trainer_draws_random_numbers():
    done = threading.Event()

    def draw():
        while not done.is_set():
            torch.rand(20_000), np.random.rand(20_000)

    drawing = in_thread(draw)
    try:
        with Server(DataLoader(range(4), num_workers=2), slots=2), Consumer() as loader:
            assert [len(list(loader)) for _ in range(6)] == [4] * 6
    finally:
        done.set()
    drawing()


def test_workers_start_though_forked_while_the_trainer_was_seeding(monkeypatch):
    device_lock, forked = threading.Lock(), threading.Event()

    def seed_devices(seed):
        with device_lock:
            pass

    def fork():
        if forked.is_set():
            return real_fork()
        forked.set()
        device_lock.acquire()
        if pid := real_fork():
            device_lock.release()
        return pid

    real_fork = os.fork
    monkeypatch.setattr(torch.mps, "manual_seed", seed_devices)
    monkeypatch.setattr(os, "fork", fork)
    with Server(DataLoader(range(4), num_workers=1, timeout=30)), Consumer() as loader:
        assert len(list(loader)) == 4 and forked.is_set()


def test_a_server_returns_only_after_a_setup_that_patches_the_process():
    class Loading(Numbers):
        busy = True

        def setup(self, device, seed):
            eventually(lambda: status()["state"] == "starting")
            self.busy = False

    with Server(source := Loading()):
        assert not source.busy


def test_two_consumers_in_one_thread():
    with Server(Numbers(400), slots=2), Consumer(grace=0) as first, Consumer() as second:
        ours, theirs = zip(*zip(first, second, strict=True), strict=True)
    assert sorted(indices(ours)) == sorted(indices(theirs)) == list(range(400))


def test_a_deep_folder_and_a_long_name(tmp_path, monkeypatch):
    monkeypatch.setenv("GENSOCKET_DIR", str(tmp_path.joinpath(*["a long fólder name"] * 12)))
    with Server(Numbers(), name := "é" + "n" * 70):
        assert sorted(read_passes(name=name)[0]) == WHOLE[0]


def test_the_pool_does_not_use_dev_shm():
    with Server([torch.zeros(2**23)] * 8), Consumer(copy=False) as loader:
        for batch in loader:
            with open("/proc/self/maps") as maps:
                line = next(line for line in maps if line.startswith(f"{batch.data_ptr():x}-"))
            assert "/memfd:gensocket" in line


def serve_other_version():
    protocol.VERSION += 1
    gensocket.serve(Numbers())


def test_another_protocol_version_is_named(processes):
    processes.call(serve_other_version)
    both = f"version '{protocol.VERSION + 1}', and this process speaks {protocol.VERSION}"
    for _ in range(2):
        with pytest.raises(GensocketError, match=both):
            Consumer()


def test_garbage_on_either_socket_harms_no_one(stream_dir):
    rng = random.Random(0)
    garbage = [
        b"",
        b"GET / HTTP/1.0\r\n\r\n",
        b"\x91" * 5000,
        *map(rng.randbytes, range(1, 400, 9)),
    ]
    with Server(Numbers()), Consumer() as loader, zmq.Context() as context:
        batches = iter(loader)
        got = [next(batches)]
        for data in garbage:
            for kind, path in ((socket.SOCK_SEQPACKET, "door"), (socket.SOCK_STREAM, "zmq")):
                with socket.socket(socket.AF_UNIX, kind) as raw:
                    raw.connect(f"{stream_dir}/default.{path}")
                    raw.send(data)
            with context.socket(zmq.DEALER) as stranger:
                stranger.linger = 1000
                stranger.connect(f"ipc://{stream_dir}/default.zmq")
                stranger.send_multipart([data, data])
        with contextlib.closing(Connection("default", 0)) as link:
            link._dealer.send(garbage[1])
            with pytest.raises(GensocketError, match="could not read"):
                link.request(protocol.Release(0, (0, 0), False), protocol.Report, DEADLINE)
        assert [sorted(indices(got + list(batches)))] == WHOLE


@pytest.mark.parametrize(
    "message",
    [
        protocol.Fetch(10**9, True),
        protocol.Stop(1, (10**9, -4), (-1, -1), True, (3, 3)),
        protocol.Ask(1, Position((0, 10**6)), True, 0),
        protocol.Ask(1, Position((-5, -5)), True, -1),
        protocol.Ask(1, Position((0, 1), had=Had(b"no", (10**9,))), True, 0),
        protocol.Ask(1, b"\xc1", False, 0),
        protocol.Uncut((0, -1), (9, 9), ((-4, (-1, 10**9)),)),
    ],
)
def test_well_formed_nonsense_harms_no_one(message):
    with Server(Numbers()):
        with contextlib.closing(Connection("default", 0)) as link:
            link.request(protocol.Attach("odd", ReadOptions(), 0), protocol.StreamInfo, DEADLINE)
            link.tell(message)
            with contextlib.suppress(GensocketError):
                for _ in range(5):
                    link.request(protocol.Query(), protocol.Report, DEADLINE)
        assert serves()


def test_one_trainer_too_many_is_refused(monkeypatch):
    assert MAX_TRAINERS >= 128
    monkeypatch.setattr("gensocket._server.control.MAX_TRAINERS", 3)
    with Server(Numbers()), Consumer(), Consumer(), Consumer() as third:
        with pytest.raises(GensocketError, match="3 trainers, which is the limit"):
            Consumer()
        assert [sorted(indices(third))] == WHOLE


@pytest.mark.parametrize(
    "options",
    [
        *({"batch_size": value} for value in (0, -1, 2.5, "8", True, 2**70)),
        *({"shard": value} for value in ((2, 2), (0, 0), True, "yes", (0, 1, 2))),
        *({"join": "later"}, {"on_lag": "drop"}, {"grace": -1}, {"grace": float("nan")}),
        *({"steps_per_epoch": 0}, {"device": "gpu"}, {"job": "a"}, {"connect_timeout": None}),
    ],
    ids=str,
)
def test_a_bad_consumer_option_is_named_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Consumer(**options)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        *(((Numbers(), name), {}, "cannot name a stream") for name in ("", "a/b", "..", "x" * 99)),
        *(((Numbers(),), {key: 0}, key) for key in ("epochs", "slots", "min_consumers")),
        ((Numbers(),), {"device": "cuda:99"}, "cuda"),
        ((TensorDataset(torch.zeros(3)),), {}, "Wrap it in a DataLoader"),
        ((Numbers,), {}, "Call it"),
        ((gensocket.Producer(),), {}, r"make\(self, indices, epoch\)"),
        (("data/",), {}, "Cannot serve a str"),
    ],
)
def test_a_bad_server_argument_is_named_at_once(stream_dir, arguments, options, words):
    with pytest.raises(ValueError, match=words):
        gensocket.serve(*arguments, **options)
    assert os.listdir(stream_dir) == []


def test_a_closed_or_pickled_consumer_says_so():
    with Server(Numbers()), Consumer() as loader:
        batches = iter(loader)
        next(batches)
        with pytest.raises(TypeError, match="state_dict"):
            pickle.dumps(loader)
    for reading in (batches, loader):
        with pytest.raises(GensocketError, match="is closed"):
            list(reading)


def test_closing_from_another_thread_ends_a_wait():
    with Server(Numbers(), min_consumers=2), Consumer() as loader:
        reading = in_thread(list, loader)
        until_waiting()
        loader.close()
        with pytest.raises(GensocketError, match="is closed"):
            reading()


def test_importing_is_light(processes):
    script = (
        "import gensocket, logging, sys, torch\n"
        "print({'hydra', 'omegaconf', 'diffusers', 'ray', 'PIL'} & set(sys.modules),"
        " torch.cuda.is_initialized(), logging.getLogger().handlers)\n"
        "for name in [n for n in sys.modules if n.startswith('gensocket')]: del sys.modules[name]\n"
        "sys.platform = 'darwin'\n"
        "import gensocket"
    )
    command = processes.command("-c", script)
    assert command.wait() == 1
    assert "set() False []" in command.output and "only Linux has" in command.output
