"""The generators and stages through the real command, and the code in their docs."""

import itertools
import pickle
import re
import shlex
import shutil
import signal
import subprocess
import sys

import hydra
import pytest
import torch
from processes import DEADLINE, ROOT, eventually
from toy_producers import Numbers, column, first

import gensocket
from gensocket.producers.playback import Playback
from gensocket.producers.record import Record
from gensocket.producers.shapes import Shapes
from gensocket.testing import check_producer


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def overrides(command):
    words = shlex.split(command.replace("\\\n", " "))
    assert words[:3] == ["python", "-m", "gensocket"]
    return words[3:]


def build(words):
    with hydra.initialize_config_module("gensocket.conf", version_base=None):
        config = hydra.compose("config", words)
    return hydra.utils.instantiate(config.producer, _convert_="all")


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


def test_the_commands_in_the_docs_build_picklable_producers(tmp_path, monkeypatch):
    (tmp_path / "my_code.py").write_text("def prepare(batch):\n    return batch\n")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "producer").mkdir()
    (tmp_path / "producer" / "blend.yaml").write_text(blocks("producers.md", "yaml")[0])
    commands = [overrides(block) for block in blocks("producers.md", "bash") if " -m " in block]
    assert len(commands) >= 10
    for words in commands:
        assert isinstance(pickle.loads(pickle.dumps(build(words))), gensocket.Producer)
    blend = build([f"hydra.searchpath=[file://{tmp_path}]", "producer=blend"])
    assert type(blend.sources["synthetic"].source).__name__ == "ClassDiffusion"


def test_the_docs_list_every_producer():
    listed = re.findall(r"^\| \[`(\w+)`\]", (ROOT / "docs" / "producers.md").read_text(), re.M)
    assert sorted(listed) == sorted(file.stem for file in ROOT.glob("conf/producer/*.yaml"))


def test_the_page_on_your_own_producer(processes, tmp_path, monkeypatch, capsys):
    producer, trainer, test, sequential, stage = blocks("own-producer.md", "python")
    [config] = blocks("own-producer.md", "yaml")
    serve, record = map(overrides, blocks("own-producer.md", "bash"))
    assert len((producer + config).splitlines()) + 1 < 20
    (tmp_path / "waves.py").write_text(producer)
    (tmp_path / "my_conf" / "producer").mkdir(parents=True)
    (tmp_path / "my_conf" / "producer" / "waves.yaml").write_text(config)

    for words in (serve, record):
        server = processes.serve(*words)
        names = {}
        exec(trainer, names)
        assert capsys.readouterr().out == "(16, 100)\n"
        server.process.terminate()
        server.wait()
    assert (first(Playback(path=tmp_path / "recording"))[0]["wave"] == names["batch"]["wave"]).all()

    monkeypatch.syspath_prepend(tmp_path)
    exec(test, {})
    exec(sequential, names)
    check_producer(names["Walk"])
    exec(stage, {})
