"""`gensocket.train`'s checkpoints, evaluations and logs."""

import json
import os
import pty
import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from processes import ROOT, eventually
from sweep_producers import producers_in_threads
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_train import config, in_own_folder  # noqa: F401

import gensocket
from gensocket._train import checkpoint, job
from gensocket.producers.replay import Replay
from gensocket.producers.shapes import Shapes

MORTAL = ("model._target_=sweep_producers.Mortal", "checkpoint_every=4", "batch_size=6")


def train(processes, *overrides, die=""):
    env = {"PYTHONPATH": str(ROOT / "tests/support"), "DIE": die}
    return processes.command("-m", "gensocket.train", *overrides, env=env, warm=True)


def shapes():
    """An epoch is 8 steps of 6, which end inside the producer's batches."""
    return Shapes(size=44, batch_size=8, resolution=8)


def saved(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def assert_same(folder, other):
    ours, theirs = saved(folder), saved(other)
    assert ours["steps"] == theirs["steps"]
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)


def logged(folder, tag):
    return [event.step for event in EventAccumulator(folder).Reload().Scalars(tag)]


def test_a_killed_run_resumes_to_the_same_bits_and_evaluating_changes_none(processes):
    keys = [*MORTAL, "schedule=cosine", "max_steps=100", "epochs=3"]
    scored = ["producer@validation=shapes", "validation.resolution=8", "eval_every=5"]
    with gensocket.Server(shapes(), seed=3):
        train(processes, *keys, "hydra.run.dir=whole").succeeds()
        killed = train(processes, *keys, "hydra.run.dir=out", die="step 7")
        assert (killed.wait(), saved("out")["steps"]) == (-signal.SIGKILL, 4)
        killed = train(processes, "resume=out", *scored, die="save 12")
        assert (killed.wait(), saved("out")["steps"]) == (-signal.SIGKILL, 8)  # An epoch's end.
        assert Path("out/checkpoint.pt.partial").exists()
        assert "from step 8" in train(processes, *keys, "resume=out/checkpoint.pt").succeeds()
    assert_same("out", "whole")
    assert (
        saved("out")["steps"] == 24 and saved("out")["optimizer"]["param_groups"][0]["lr"] < 0.003
    )
    results = [json.loads(Path(name, "result.json").read_text()) for name in ("out", "whole")]
    assert results[0]["train"]["loss"] == results[1]["train"]["loss"]
    lines = [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]
    scores = [line["steps"] for line in lines if "held_out" in line]
    assert scores == logged("out", "held_out/accuracy") == [5, 10, 15, 20, 24]
    assert [line["steps"] for line in lines if "loss" in line] == logged("out", "train/loss")


def test_a_sweep_resumes_each_job_where_it_was(processes):
    keys = ["-m", "hydra/launcher=basic", MORTAL[0], "max_steps=10", "checkpoint_every=4,8"]
    with gensocket.Server(shapes(), seed=3):
        assert train(processes, *keys, "hydra.sweep.dir=out", die="step 6").wait() == 1
        assert [path.parent.name for path in Path("out").glob("*/checkpoint.pt")] == ["0"]
        refused = train(processes, "resume=out")
        assert refused.wait() == 1
        advice = re.search("gensocket.train (.*)", refused.output)[1].split()
        assert "#0 Training on" in (output := train(processes, *advice).succeeds())
    assert re.findall(r"(#\d) .* from step (\d+)", output) == [("#0", "4")]
    assert saved("out/0")["steps"] == 10 and not Path("multirun").exists()
    assert Path("out/results.jsonl").read_text().count('"metric"') == 2
    assert_same("out/0", "out/1")


def run(*overrides, folder="out"):
    Path(folder).mkdir(exist_ok=True)
    return job.train(config(*overrides), Path(folder), None, checkpoint.keys_of(overrides))


def test_a_finished_run_stays_as_it_is_or_goes_further():
    with gensocket.Server(shapes(), seed=3):
        run(*MORTAL, "max_steps=9", folder="whole")
        first = run(*MORTAL, "max_steps=3")
        assert run("resume=out")["train"] == first["train"]
        run("resume=out", "max_steps=9", "device=cpu")
    assert_same("out", "whole")


def test_a_stream_that_cannot_repeat_is_resumed_all_the_same():
    for keys in (["max_steps=3"], ["resume=out", "max_steps=6"]):
        noisy = Replay(source=Shapes(resolution=8), reuse="auto", transform=torch.rand_like)
        with gensocket.Server(noisy):
            run(*keys)
    assert saved("out")["steps"] == 6


def test_a_resume_that_would_be_another_run_names_the_cause():
    def refused(words, *overrides):
        with pytest.raises(gensocket.GensocketError, match=words):
            run("resume=out", *overrides)

    with gensocket.Server(shapes(), seed=3):
        run("max_steps=2", "seed=1", "schedule=cosine")
        before = Path("out/checkpoint.pt").read_bytes()
        refused("optimizer.lr was 0.003, and is now 0.1", "optimizer.lr=0.1")
        refused("seed was 1, and is now 0", "seed=0")
        refused("schedule was made for 2", "max_steps=4")
        assert Path("out/checkpoint.pt").read_bytes() == before
        run("max_steps=2")
    with gensocket.Server(shapes(), seed=4):
        refused("another source, size, order or seed", "max_steps=4")
    torch.save({"model": {}, "steps": 2}, "out/checkpoint.pt")
    refused("has no place in a stream")
    torch.save({"loader": Path("code")}, "out/checkpoint.pt")
    refused("more than plain data")
    Path("out/checkpoint.pt").write_bytes(before[:999])
    refused("damaged")


def test_a_job_that_still_runs_is_not_resumed(processes):
    with gensocket.Server(shapes()):
        train(processes, "epochs=999999", "checkpoint_every=1", "hydra.run.dir=out")
        eventually(Path("out/checkpoint.pt").exists, "a checkpoint")
        with pytest.raises(gensocket.GensocketError, match="Another job is running"):
            run("resume=out")


def test_a_used_folder_is_resumed_from_any_directory_or_set_aside(processes):
    Path("elsewhere").mkdir()
    Path("own.py").write_text("from gensocket._train.models import cnn")
    keys = ["hydra.run.dir=out", "model._target_=own.cnn", "max_steps=3"]
    with gensocket.Server(shapes(), seed=3):
        train(processes, *keys, "resume=out").succeeds()  # As a job that may be requeued starts.
        before = {path: path.read_bytes() for path in Path("out").rglob("*.*") if path.is_file()}
        words = ("-m", "gensocket.train", "resume=../out")
        assert (
            "already finished" in processes.command(*words, cwd="elsewhere", warm=True).succeeds()
        )
    assert Path("out/train.log").read_text().count("Training on") == 2
    assert Path("out/.hydra/config.yaml").read_bytes() == before[Path("out/.hydra/config.yaml")]
    kept = {name: Path("out", name).read_bytes() for name in ("checkpoint.pt", "metrics.jsonl")}
    with gensocket.Server(shapes(), seed=3):
        assert "now in out/earlier/1" in train(processes, *keys[:2], "max_steps=1").succeeds()
    assert kept == {name: Path("out/earlier/1", name).read_bytes() for name in kept}
    assert len(list(Path("out").glob("events.*"))) == 1
    assert not list(Path("elsewhere").iterdir()) and not Path("outputs").exists()


@pytest.mark.parametrize(
    ("kill", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)]
)
def test_a_signal_saves_every_job_of_a_sweep(processes, kill, number):
    keys = ["-m", "hydra.sweep.dir=out", "hydra.launcher.n_jobs=2", "seed=0,1,2", "epochs=999999"]
    with gensocket.Server(shapes(), seed=3):
        sweep = train(processes, *keys)
        sweep.wait_for("#0 step 1:"), sweep.wait_for("#1 step 1:")
        kill(sweep.pid, number)
        assert sweep.wait() == 130, sweep.output
    assert sorted(path.parent.name for path in Path("out").glob("*/checkpoint.pt")) == ["0", "1"]
    assert f"-m seed=0,1,2 epochs=999999 resume={Path.cwd()}/out" in sweep.output


def test_a_run_that_diverges_fails_and_keeps_its_last_good_checkpoint():
    batches = [(torch.full((2, 1, 8, 8), x), torch.tensor([0, 1])) for x in (0.0, 1.0, torch.nan)]
    with gensocket.Server(batches), pytest.raises(gensocket.GensocketError, match="diverged"):
        run("model.num_classes=2", "checkpoint_every=1")
    assert saved("out")["steps"] == 2


def test_tuples_with_a_lone_last_sample_train_and_are_scored_on_dicts():
    batches = [(torch.rand(n, 3, 8, 8), torch.zeros(n).long()) for n in (2, 1)]
    scored = ["producer@validation=dataset", "validation.dataset._target_=sweep_producers.digits"]
    keys = ["model=resnet18", "model.num_classes=2", "+validation.dataset.channels=3", "epochs=2"]
    with gensocket.Server(batches), producers_in_threads():
        result = run(*scored, *keys, "+validation.dataset.named=true")
    assert (result["train"]["samples"], result["held_out"]["samples"]) == (4, 40)


def test_short_batches_can_be_dropped_and_a_schedule_needs_no_metric():
    plateau = "+schedule._target_=torch.optim.lr_scheduler.ReduceLROnPlateau"
    with gensocket.Server(shapes()):
        trained = run("epochs=1", "drop_last=true")["train"]
        assert (trained["samples"], trained["lr"]) == (40, 0.003)
        with pytest.raises(gensocket.GensocketError, match="given no metric"):
            run(plateau, "max_steps=2")


def test_a_terminal_gets_a_bar_on_each_jobs_own_line(monkeypatch):
    ours, theirs = pty.openpty()
    with open(theirs, "w") as terminal, gensocket.Server(shapes()), monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        patch.setenv("TERM", "xterm")
        job.train(config("epochs=2"), Path.cwd(), 1)
        shown = os.read(ours, 4096).decode()
    os.close(ours)
    assert re.search(r"\n\r#1: +8%\|.*\| 1/12 .*loss .*\x1b\[A", shown), shown
