"""Replicas on a Ray that the command starts, and what is refused before Ray starts."""

import contextlib
import ipaddress
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from cluster_producers import Noise, ReadsAhead, assert_same, expected, noise, serve_on_ray
from learners import command as mirror
from learners import is_whole, steps
from processes import DEADLINE, eventually, is_running

import gensocket
from gensocket._base.errors import UsageError
from gensocket._cli.serve import serve_config
from gensocket._cluster.replica import Recipe, Replica
from gensocket._cluster.settings import Settings
from gensocket._memory import flat
from gensocket.status import streams


def ray_processes(command):
    found = psutil.Process(command.pid).children(recursive=True)
    assert {"raylet", "gcs_server"} <= {process.name() for process in found}
    return found


def ray_folder(started):
    words = [
        word for process in started if process.name() == "raylet" for word in process.cmdline()
    ]
    return Path(next(word for word in words if word.startswith("--temp_dir=")).partition("=")[2])


def running_replicas(count):
    replicas = (streams()[0]["cluster"] or {"replicas": []})["replicas"]
    return sum(replica["state"] == "running" for replica in replicas) == count and replicas


def test_published_weights_reach_every_replica(processes):
    serve_on_ray(processes, *mirror(size=120, max_staleness=2), "cluster.replicas=2")
    eventually(lambda: running_replicas(2), "two replicas")
    with gensocket.Consumer() as loader:
        got = list(steps(loader))
    with gensocket.Consumer() as loader:
        got += steps(loader, publishes=3)
    assert all(is_whole(batch) and latest - batch["version"][0] <= 2 for batch, latest in got)
    assert sorted(torch.cat([batch["index"] for batch, _ in got[30:]])) == list(range(120))
    assert all(replica["batches"] > 3 for replica in running_replicas(2))


def test_three_replicas_give_one_producers_stream_though_two_die(processes, tmp_path):
    notes = tmp_path / "notes"
    wanted = expected(Noise(size=242), epochs=2, seed=5)
    # One dies with a batch half made. Another is killed from outside.
    doomed = wanted[0][40]["index"][0].item()
    keys = noise(tmp_path, size=242, notes=notes, die_at=doomed)
    command = serve_on_ray(processes, *keys, "cluster.replicas=3", "seed=5")
    replicas = eventually(lambda: running_replicas(3), "three replicas")

    # With no one reading, work stops at the pool and the batches on their way.
    eventually(lambda: len(notes.read_text().splitlines()) >= 8, "a full pool")
    assert len(notes.read_text().splitlines()) <= 8 + 3 * 3
    with gensocket.Consumer() as loader:
        assert loader.info["classes"] == ["a", "b"]
        assert len(loader) == 61
        assert_same(list(loader), wanted[0])
        assert Path(f"{notes}.died").exists()
        batches = iter(loader)
        second = [next(batches) for _ in range(10)]
        os.kill(next(r["pid"] for r in replicas if is_running(r["pid"])), signal.SIGKILL)
        assert_same(second + list(batches), wanted[1])

        def replaced():
            now = running_replicas(3)
            return now and sum(replica["restarts"] for replica in now) == 2 and now

        replicas = eventually(replaced, "both replacements")
        assert all(replica["batches"] for replica in replicas)
        started = ray_processes(command)
        folder = ray_folder(started)
        for process in [psutil.Process(command.pid), *started]:
            with contextlib.suppress(psutil.NoSuchProcess):
                for address in (c.laddr for c in process.net_connections()):
                    assert ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback
        raylet = next(process for process in started if process.name() == "raylet")
        assert raylet.environ()["RAY_AUTH_MODE"] == "token"
        assert not any(
            "dashboard.py" in " ".join(p.cmdline()) for p in started if is_running(p.pid)
        )

        os.killpg(command.pid, signal.SIGINT)  # As a terminal does.
        assert "Stopped." in command.succeeds()
        assert "Traceback" not in command.output
        with pytest.raises(gensocket.StreamEnded):
            list(loader)
    assert [process for process in started if is_running(process.pid)] == []
    assert not folder.exists()
    assert all(Path(f"{notes}.closed-{replica['pid']}").exists() for replica in replicas)


def test_one_replica_gives_the_same_stream_and_dies_with_a_killed_command(processes, tmp_path):
    wanted = expected(Noise(size=242), epochs=1, seed=5)[0]
    keys = noise(tmp_path, size=242, notes=tmp_path / "notes", die_at=wanted[40]["index"][0].item())
    with gensocket.Server(Noise(size=242), "plain", seed=5), gensocket.Consumer("plain") as plain:
        batches = iter(plain)
        begun = [next(batches) for _ in range(20)]
        state = plain.state_dict()
    command = serve_on_ray(processes, *keys, "seed=5")
    with gensocket.Consumer() as loader:
        loader.load_state_dict(state)  # A run that began without a cluster goes on with one.
        assert_same(begun + list(loader), wanted)
        eventually(lambda: [r["restarts"] for r in running_replicas(1) or ()] == [1], "a restart")
        assert loader.info["skipped"] == 2, "the dead replica's count is lost"
        started = ray_processes(command)
        folder = ray_folder(started)
        command.process.kill()
        with pytest.raises(gensocket.ProducerLost):
            list(loader)
    eventually(lambda: not any(is_running(process.pid) for process in started), "Ray to exit")
    shutil.rmtree(folder)


def test_a_replica_lets_its_producer_read_ahead_and_blames_the_right_batch(tmp_path):
    go = tmp_path / "go"
    replica = Replica()
    recipe = Recipe(pickle.dumps(ReadsAhead(go)), os.getcwd(), [], 0, None)
    assert replica.setup(recipe, on_gpu=False).failure is None
    jobs = [([0], 0), ([-1], 0), ([2], 0), ([3], 1)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        answers = []
        for job in jobs:
            answers.append(pool.submit(replica.make, *job, 0, 0, None))
            eventually(lambda: len(replica._jobs) == len(answers))
        go.touch()
        first, failed, third, fourth = (answer.result(DEADLINE) for answer in answers)
    replica.close()
    assert flat.unflatten(first[0])["together"] == 3
    assert "KeyError: 'minus one'" in failed[1].failure
    assert flat.unflatten(third[0])["index"].tolist() == [2]
    assert flat.unflatten(fourth[0])["epoch"] == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_flat_batch_keeps_dtypes_strides_and_structure(device, recwarn):
    images = torch.rand(2, 3, 4, 5).bfloat16().contiguous(memory_format=torch.channels_last)
    data, start = flat.flatten({"x": (images.to(device), None), "names": ["é", b"\0"]})
    data.flags.writeable = False  # As it is in Ray's store.
    batch = flat.unflatten((data, start))
    assert torch.equal(batch["x"][0], images)
    assert batch["x"][0].stride() == images.stride()
    assert (batch["x"][1], batch["names"]) == (None, ["é", b"\0"])
    assert not recwarn
    with pytest.raises(UsageError, match=r"batch\['lock'\]"):
        flat.flatten({"lock": threading.Lock()})


@pytest.mark.parametrize(
    ("keys", "gpus", "count", "share"),
    [
        ({}, 0, 1, 0),
        ({}, 4, 4, 1),
        ({"replicas": 5}, 2, 5, 0.3333),
        ({"gpus": 0.4}, 2, 4, 0.4),
        ({"gpus": 2}, 5, 2, 2),
        ({"gpus": 0}, 4, 1, 0),
    ],
)
def test_replicas_fill_the_gpus(keys, gpus, count, share):
    assert (Settings(**keys).count(gpus), Settings(**keys).gpu_share(gpus)) == (count, share)


def refusal(producer, cluster):
    with pytest.raises(UsageError) as raised:
        serve_config(
            {"producer": {"_target_": f"cluster_producers.{producer}"}, "cluster": cluster}
        )
    return str(raised.value)


def refusals(folder):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert f"Cannot join the Ray cluster at {address}" in refusal("Noise", {"address": address})
    assert "InOrder cannot be split over replicas" in refusal("InOrder", {})
    assert "HoldsALock cannot be sent to replicas" in refusal("HoldsALock", {})
    assert "needs more than this machine" in refusal("Noise", {"replicas": 99, "gpus": 1})
    for key, value in [
        ("replicas", 0),
        ("replicas", 1.5),
        ("cpus", -1),
        ("gpus", 1.5),
        ("prefetch", 0),
        ("max_lead", None),
        ("timeout", 0),
        ("address", "ray://127.0.0.1:10001"),
        ("address", 6379),
    ]:
        assert f"cluster.{key} must be" in refusal("Noise", {key: value})
    assert "Its keys are address" in refusal("Noise", {"replica": 2})
    source = {"_target_": "cluster_producers.Noise"}
    record = {"_target_": "gensocket.producers.record.Record", "source": source, "path": folder}
    with pytest.raises(UsageError, match="A recorder cannot be split"):
        serve_config({"producer": record, "cluster": {"replicas": 2}})


def test_mistakes_are_refused_before_any_replica_starts(processes, tmp_path):
    processes.call(refusals, str(tmp_path / "recording")).receive()


def without_ray():
    sys.modules["ray"] = None
    return refusal("Noise", {})


def test_without_ray_the_install_command_is_named(processes):
    assert 'pip install ".[ray]"' in processes.call(without_ray).receive()
