"""The generators and stages through the real command."""

import itertools
import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from processes import DEADLINE, eventually
from toy_producers import Numbers, column, first

import gensocket
from gensocket.producers.playback import Playback
from gensocket.producers.record import Record
from gensocket.producers.shapes import Shapes


def read(count=None):
    with gensocket.Consumer() as loader:
        return list(itertools.islice(loader, count)), loader.info


def trained_loss(inputs, labels):
    """How far a few steps on one batch bring the loss, as a share of where it began."""
    model = torch.nn.Linear(inputs[0].numel(), 8)
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(inputs.flatten(1)), labels))
        losses[-1].backward()
        optimizer.step()
    return losses[-1] / losses[0]


def test_shapes(processes):
    processes.serve("producer=shapes", "producer.size=100", "seed=3")
    batches, info = processes.call(read).receive()
    expected = first(Shapes(size=100), seed=3)
    assert all(a["image"].equal(b["image"]) for a, b in zip(batches, expected, strict=True))
    assert info["classes"] == Shapes().info()["classes"]


def test_mix(processes):
    processes.serve("producer=mix", "producer.weights.real=3", "producer.sources.real.size=48")
    batches, info = processes.call(read, 2).receive()
    assert info["sources"] == ["real", "synthetic"]
    for batch in batches:
        assert sorted(batch["index"][batch["source"] == 0].tolist()) == list(range(48))


def test_replay_around_record_stops_cleanly(processes, tmp_path):
    server = processes.serve(
        "producer=replay", "producer@producer.source=record", "producer.source.source.size=100"
    )
    batches, _ = processes.call(read).receive()
    assert sorted(column(batches, "index")) == sorted([*range(100)] * 4)
    server.process.send_signal(signal.SIGINT)
    server.wait()
    assert "Traceback" not in server.output
    assert sorted(column(first(Playback(path=tmp_path / "recording")), "index")) == [*range(100)]


def test_language_model(processes):
    processes.serve("producer=language_model", "producer.length=4", "producer.text=true")
    [batch], info = processes.call(read, 1).receive()
    assert (batch["input_ids"].shape, len(batch["text"])) == ((16, 4), 16)
    assert info["vocab_size"] == 50257


def test_encode_around_mix_around_replay(processes):
    processes.serve(
        *("producer=encode", "producer.resolution=28", "producer.batch_size=16"),
        *("producer@producer.source=mix", "producer@producer.source.sources.synthetic=replay"),
        "producer.source.weights.real=3",
    )
    batches, info = processes.call(read, 3).receive()
    assert [batch["source"].bincount().tolist() for batch in batches] == [[12, 4]] * 3
    assert (info["sources"], batches[0]["features"].shape) == (["real", "synthetic"], (16, 384))
    assert trained_loss(batches[0]["features"], batches[0]["label"]) < 0.5


def test_a_killed_recorder_plays_back(processes, tmp_path):
    server = processes.serve("producer=record", "producer.shard_mb=2", "seed=5")
    trainer = processes.call(read_until_lost)
    eventually((tmp_path / "recording" / "shard-000003.safetensors").exists)
    server.process.send_signal(signal.SIGKILL)
    assert trainer.receive() == "ProducerLost"
    shards = len(list(tmp_path.glob("recording/shard-*")))

    processes.serve("producer=playback")
    batches, info = processes.call(read).receive()
    assert len(batches) == 3 * shards
    for played, made in zip(batches, first(Shapes(), len(batches), seed=5), strict=True):
        assert played["image"].equal(made["image"])
    assert info["recording"]["config"]["producer"]["source"]["resolution"] == 32
    assert (info["recording"]["seed"], info["recording"]["complete"]) == (5, False)


def read_until_lost():
    try:
        for _ in gensocket.Consumer():
            pass
    except gensocket.GensocketError as error:
        return type(error).__name__


def test_a_server_records_each_sample_once(tmp_path):
    record = Record(source=Numbers(size=50, shuffle=True), path=tmp_path)
    with gensocket.Server(record), gensocket.Consumer() as loader:
        next(iter(loader))
        for _ in range(2):
            assert sorted(column(list(loader), "index")) == list(range(50))
    assert sorted(column(first(Playback(path=tmp_path)), "index")) == list(range(50))


FILL_THE_DISK = """
import shutil, gensocket
from gensocket.producers.record import Record
from gensocket.producers.shapes import Shapes
try:
    with gensocket.Server(Record(source=Shapes(batch_size=8), path="disk/kept", shard_mb=0.25)):
        for _ in gensocket.Consumer():
            pass
except gensocket.GensocketError as error:
    print(type(error).__name__, error)
shutil.copytree("disk/kept", "kept")
"""


def test_a_disk_that_fills_up(tmp_path):
    (tmp_path / "disk").mkdir()
    small_disk = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=1m x disk && "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.call([*small_disk, "true"], cwd=tmp_path):
        pytest.skip("cannot mount a small disk in a private namespace")
    output = subprocess.check_output(
        [*small_disk, sys.executable, "-c", FILL_THE_DISK],
        cwd=tmp_path,
        text=True,
        timeout=DEADLINE,
    )
    assert re.match(r"ProducerError .*No space left on device. Its 72 samples", output, re.S)
    assert column(first(Playback(path=tmp_path / "kept")), "index") == list(range(72))
