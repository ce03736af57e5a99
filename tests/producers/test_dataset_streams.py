"""producer=dataset behind a real server, and the examples in docs/datasets.md."""

import io
import os
import re
import shlex
import signal
import sys
import tarfile
from contextlib import closing

import psutil
import pytest
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from PIL import Image
from processes import ROOT, eventually, is_running, parent
from toy_datasets import Noisy, Pids, draws

import gensocket
from gensocket.kit import epoch_batches
from gensocket.producers.dataset import DatasetProducer

PAGE = (ROOT / "docs/datasets.md").read_text("utf-8")


def test_the_command_serves_digits_and_stops_quietly_on_ctrl_c(processes):
    server = processes.serve("producer=dataset", "producer.num_workers=2")
    with gensocket.Consumer() as loader:
        workers = [child.pid for child in psutil.Process(server.pid).children()]
        for _ in range(2):
            assert sorted(torch.cat([b["index"] for b in loader]).tolist()) == list(range(1442))
        assert [child.pid for child in psutil.Process(server.pid).children()] == workers
    os.killpg(server.pid, signal.SIGINT)  # A terminal signals the whole group.
    server.wait()
    assert "Traceback" not in server.output and "died" not in server.output
    assert len(workers) == 2 and not any(map(is_running, workers))


def serve_pids():
    gensocket.serve(DatasetProducer(dataset=Pids, batch_size=8, num_workers=2))


def test_workers_go_when_the_server_is_killed(processes):
    server = processes.call(serve_pids)
    with gensocket.Consumer() as loader:
        workers = set(torch.cat(list(loader)).tolist())
    assert len(workers) == 2 and all(map(is_running, workers))
    server.kill()
    eventually(lambda: not any(map(is_running, workers)), "the workers to end", deadline=20)


def forget_to_close():
    producer = DatasetProducer(dataset=Pids, num_workers=1)
    producer.setup(torch.device("cpu"), 0)
    parent().producer = producer
    return producer.make([0], 0).item()


def test_a_producer_left_open_does_not_hold_up_the_exit(processes):
    child = processes.call(forget_to_close)
    worker = child.receive()
    assert child.wait() == 0 and not is_running(worker)


def test_a_server_inside_a_trainer_leaves_its_generator_alone():
    torch.manual_seed(3)
    producer = DatasetProducer(dataset=Noisy, batch_size=2)
    with gensocket.Server(producer), gensocket.Consumer() as loader:
        seen = [draws()[2] for _ in range(3) for _ in loader]
    torch.manual_seed(3)
    assert len(seen) == 33 and seen == [draws()[2] for _ in seen]


@pytest.fixture
def documented(tmp_path, monkeypatch):
    """Runs the page's one command that holds `word`, beside the page's `my_data.py`."""
    (tmp_path / "my_data.py").write_text(re.findall(r"```python\n(.*?)```", PAGE, re.S)[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def run(word, *extra):
        (line,) = [line for line in PAGE.replace("\\\n", "").splitlines() if word in line]
        with initialize_config_module("gensocket.conf", version_base=None):
            config = compose("config", [*shlex.split(line)[3:], *extra])
        with closing(instantiate(config.producer, _convert_="all")) as producer:
            producer.setup(torch.device("cpu"), 0)
            (batch,) = epoch_batches(producer, 0, 0)
            return batch, producer

    yield run
    sys.modules.pop("my_data", None)


@pytest.mark.parametrize("streaming", [False, True])
def test_hugging_face_table(documented, tmp_path, streaming):
    (tmp_path / "reviews.csv").write_text("text,stars\ngood,5\nbad,1\nfine,3\n")
    extra = [f"+producer.dataset.streaming={streaming}", "producer.num_workers=2"]
    batch, producer = documented("reviews.csv", *extra)
    rows = sorted(zip(batch["stars"].tolist(), batch["text"], strict=True))
    assert rows == [(1, "bad"), (3, "fine"), (5, "good")]
    assert producer.indexed != streaming


def test_hugging_face_images(documented, tmp_path):
    for colour in ("black", "white"):
        (tmp_path / "photos" / colour).mkdir(parents=True)
        Image.new("RGB", (50, 40), colour).save(tmp_path / "photos" / colour / "a.png")
    batch, producer = documented("path=imagefolder")
    assert batch["image"].shape == (2, 3, 32, 32)
    assert batch["image"].mean((1, 2, 3)).tolist() == batch["label"].tolist()
    assert producer.info() == {"classes": ["black", "white"]}


def test_webdataset(documented, tmp_path):
    (tmp_path / "shards").mkdir()
    for shard in range(3):
        with tarfile.open(tmp_path / f"shards/train-{shard}.tar", "w") as tar:
            for number in (2 * shard, 2 * shard + 1):
                jpeg = io.BytesIO()
                Image.new("L", (50, 40), 40 * number).save(jpeg, "JPEG")
                for kind, data in (("jpg", jpeg.getvalue()), ("cls", b"%d" % number)):
                    member = tarfile.TarInfo(f"{number}.{kind}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    batch, _ = documented("my_data.shards")
    assert batch["label"].tolist() == list(range(6))
    assert torch.allclose(batch["image"].mean((1, 2, 3)), batch["label"] * 40 / 255, atol=0.01)
