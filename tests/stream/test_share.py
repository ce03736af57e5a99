import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from processes import ROOT, eventually, is_running, parent
from sweep_producers import starts, stop_shared_streams

import gensocket
from gensocket._memory import runtime
from gensocket._share.launch import StreamConfig
from gensocket.status import streams

TRACED = {"_target_": "sweep_producers.Traced"}


@pytest.fixture(autouse=True)
def in_own_folder(stream_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    stop_shared_streams()


def _job(folder, config, **options):
    os.chdir(folder)
    parent().send("ready")
    parent().receive()
    with gensocket.share(config, steps_per_epoch=6, **options) as loader:
        return loader.info["pid"], torch.cat([batch["index"] for batch in loader]).tolist()


def start_together(processes, count, config, **options):
    jobs = [processes.call(_job, Path.cwd(), config, **options) for _ in range(count)]
    for job in jobs:
        job.receive()
    for job in jobs:
        job.send()
    return jobs


def test_waves_of_jobs_get_one_producer_and_the_same_data(processes, tmp_path):
    for _ in range(2):
        jobs = start_together(processes, 3, TRACED, min_consumers=3)
        results = [job.receive() for job in jobs]
        (pid,) = starts(tmp_path)
        assert results == [(pid, list(range(48)))] * 3
        for job in jobs:
            job.wait()


def test_with_reconnect_a_dead_producer_is_started_again(tmp_path):
    with gensocket.share(TRACED, steps_per_epoch=12, fields=["index"], reconnect=60) as loader:
        batches = iter(loader)
        first = next(batches)
        os.kill(loader.info["pid"], signal.SIGKILL)
        batches = [first, *batches]
    assert list(first) == ["index"]
    assert torch.cat([batch["index"] for batch in batches]).tolist() == list(range(96))
    assert len(starts(tmp_path)) == 2


def test_a_run_never_gets_a_producer_of_older_code(tmp_path):
    def first_value(value):
        (tmp_path / "values.py").write_text(f"VALUE = {value}")
        with gensocket.share({"_target_": "mine.Mine"}) as loader:
            return next(iter(loader)), loader.info["name"]

    (tmp_path / "mine.py").write_text(
        "import gensocket\nclass Mine(gensocket.Producer):\n"
        "    def batches(self, epoch):\n        import values\n        yield values.VALUE"
    )
    (old, _), (new, name) = first_value(1), first_value(22)
    with gensocket.share({"_target_": "mine.Mine"}) as loader:
        assert (old, new, loader.info["name"]) == (1, 22, name)


def test_a_job_that_races_the_exit_starts_the_producer_again(tmp_path):
    with gensocket.share(TRACED) as loader:
        old = loader.info["pid"]
    os.kill(old, signal.SIGTERM)
    eventually(lambda: all(status["state"] == "unreachable" for status in streams()))
    with gensocket.share(TRACED) as loader:
        assert next(iter(loader))["index"][0] == 0
        assert starts(tmp_path) == [old, loader.info["pid"]]
    eventually(lambda: not is_running(old))


@pytest.mark.parametrize(
    ("fail", "count", "words"),
    [
        ("raise in __init__", 3, "the weights are missing"),
        ("raise in setup", 3, "the weights are missing"),
        ("die in __init__", 1, "out of memory"),
        ("die in setup", 1, "out of memory"),
    ],
)
def test_start_up_errors_reach_every_job(processes, fail, count, words):
    for job in start_together(processes, count, TRACED | {"fail": fail}):
        with pytest.raises(gensocket.ProducerError, match=words):
            job.receive()


def test_the_name_follows_all_that_decides_the_data(tmp_path, monkeypatch):
    config = TRACED | {"extra": {"size": 3, "root": "data"}}
    name = StreamConfig(config, 0, None).name
    written_otherwise = OmegaConf.create(
        {"n": 3, "producer": {"extra": {"root": Path("data"), "size": "${n}"}, **TRACED}}
    )
    assert StreamConfig(written_otherwise.producer, 0, None).name == name
    assert (
        StreamConfig(config, 0, torch.device("cpu")).name
        == StreamConfig(config, 0, "cpu").name
        == name
    )

    others = [StreamConfig(config, 1, None), StreamConfig(TRACED, 0, None)]
    others.append(StreamConfig(config, 0, None, late_join=False))
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "any_gpu", lambda: True)
        others.append(StreamConfig(config, 0, None))
    others.append(StreamConfig(TRACED | {"extra": {"size": "3", "root": "data"}}, 0, None))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/another/python")
        others.append(StreamConfig(config, 0, None))
    monkeypatch.chdir(tmp_path.parent)
    others.append(StreamConfig(config, 0, None))
    assert len({name, *(other.name for other in others)}) == 1 + len(others)


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ({"producer": TRACED}, {}, "Pass cfg.producer"),
        (gensocket.Producer(), {}, "makes no batches"),
        (TRACED | {"extra": [torch.ones(1)]}, {}, "config.extra.0 is a Tensor"),
        ({"_target_": "__main__.Mine"}, {}, "my_script.Mine"),
        (OmegaConf.create(TRACED | {"extra": "???"}), {}, "extra has no value"),
        (TRACED, {"seed": 0.5}, "seed must"),
        (TRACED, {"late_join": "no"}, "late_join must"),
        (TRACED, {"min_consumers": 0}, "min_consumers must"),
        (TRACED, {"join": "later"}, "join must"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(tmp_path, config, options, words):
    with pytest.raises(gensocket.GensocketError, match=words):
        gensocket.share(config, **options)
    assert starts(tmp_path) == []


APP = """
import json, hydra, gensocket

@hydra.main(config_path=".", config_name="app", version_base="1.3")
def main(cfg):
    loader = gensocket.share(cfg.producer, min_consumers=cfg.together, start_timeout=600, grace=600)
    seen = []
    for batch in loader:
        seen += batch["index"].tolist()
        if cfg.job == 1:
            raise RuntimeError("job 1 fails")
        if len(seen) == 160:
            break
    with open("seen.json", "w") as file:
        json.dump({"seen": seen, **loader.info}, file)

main()
"""


@pytest.mark.parametrize(
    "launcher",
    [["hydra/launcher=joblib", "hydra.launcher.n_jobs=3"], ["together=3"]],
    ids=["more jobs than workers", "sequential"],
)
def test_each_job_of_a_users_sweep_sees_the_same_data(processes, tmp_path, launcher, monkeypatch):
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "app.yaml").write_text(json.dumps({"producer": TRACED, "job": 0, "together": None}))
    sweep = processes.command(
        *("app.py", "-m", "job=range(5)", "hydra.job.chdir=true", "hydra.sweep.dir=out", *launcher),
        env={"PYTHONPATH": str(ROOT / "tests/support")},
    )
    assert sweep.wait() == 1
    assert "job 1 fails" in sweep.output
    (pid,) = starts(tmp_path)
    for job in (0, 2, 3, 4):
        result = json.loads((tmp_path / f"out/{job}/seen.json").read_text())
        assert result["seen"] == list(range(160))
        assert (result["pid"], result["threads"]) == (pid, None)


def test_the_example_app_starts_a_stream_for_each_producer_config(processes):
    app = ROOT / "examples/hydra_app/app.py"
    keys = ["+n=0,1", "producer.batch_size=4,8", "steps=3", "hydra.launcher.n_jobs=2"]
    output = processes.command(app, "-m", *keys).succeeds()
    assert sorted(re.findall(r"batch of sample (\d+)", output)) == ["16", "16", "8", "8"]
    assert output.count("Starting stream") == 2
    assert "start_timeout" not in output
