"""`python -m gensocket.train`: whole sweeps as commands, and single jobs in this process."""

import contextlib
import json
import logging
import os
import random
import re
import signal

import numpy as np
import psutil
import pytest
import torch
from hydra import compose, initialize_config_module
from PIL import Image
from processes import ROOT, eventually
from sweep_producers import stop_shared_streams

import gensocket
from gensocket._cli import hydra_app
from gensocket._memory import runtime
from gensocket._train import job
from gensocket._train.held_out import NoHeldOut, held_out_config
from gensocket._train.images import ImageTask
from gensocket._train.loop import Trainer
from gensocket._train.settings import Settings
from gensocket.producers.shapes import Shapes
from gensocket.status import streams

FOUR = ("optimizer.lr=1e-2,1e-3", "model=cnn,mlp")
README = ROOT / "README.md"
CPU = torch.device("cpu")
IMAGE_MODELS = sorted(
    path.stem for path in ROOT.glob("conf/model/*.yaml") if "num_classes" in path.read_text()
)


@pytest.fixture(autouse=True)
def in_own_folder(stream_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    stop_shared_streams()


def sweep(processes, *overrides):
    arguments = ("-m", "gensocket.train", "-m", "hydra.sweep.dir=out", *overrides)
    return processes.command(*arguments, env={"PYTHONPATH": str(ROOT / "tests/support")}, warm=True)


def read(path):
    return json.loads(path.read_text())


def config(*overrides):
    with initialize_config_module("gensocket.conf", version_base="1.3"):
        return hydra_app.resolve(compose("train", list(overrides)))


def trainer(shape, *overrides):
    fields = {"image": {"shape": [2, *shape], "dtype": "float32"}}
    fields["label"] = {"shape": [2], "dtype": "int64"}
    settings = Settings(config(*overrides))
    task = ImageTask({"name": "a", "fields": fields, "classes": list("abcde")}, settings)
    return Trainer(settings, task, CPU)


def working_in(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.cwd() == str(folder):
                found.append(process.pid)
    return set(found)


def test_the_readmes_command_sweeps_four_trainers_on_one_producer(processes, tmp_path):
    before = working_in(tmp_path)
    (typed,) = re.findall(r"^python -m gensocket.train -m (.*)", README.read_text(), re.M)
    output = sweep(processes, *typed.split()).succeeds(240)
    results = [read(tmp_path / f"out/{number}/result.json") for number in range(4)]
    assert len({result["stream"] for result in results}) == 1
    assert len(re.findall(r"^#\d .* 30 .* 355 held-out samples$", output, re.M)) == 4
    for number, result in enumerate(results):
        assert result["train"]["samples"] <= result["samples_made"]
        assert result["samples_made"] <= 1.25 * result["train"]["samples"]
        assert result["metric"] == result["held_out"]["loss"]
        assert result["held_out"]["accuracy"] > 0.8
        assert read(tmp_path / f"out/{number}/info.json")["size"] == 1442
        assert torch.load(tmp_path / f"out/{number}/checkpoint.pt")["steps"] == 30
    eventually(lambda: working_in(tmp_path) <= before, "every process to end", deadline=15)


def test_the_same_sweep_runs_on_a_diffusion_stream(processes, tmp_path):
    processes.serve("producer=diffusion", "producer.steps=2", "producer.batch_size=1", "slots=1")
    output = sweep(processes, "max_steps=5", "eval_steps=0", *FOUR).succeeds(240)
    assert len(re.findall(r"^#\d .* 5 .* training data$", output, re.M)) == 4
    assert read(tmp_path / "out/3/result.json")["task"] == "rotation"
    (stream,) = streams()
    assert 5 <= stream["samples_made"] <= 1.25 * 5


@pytest.mark.parametrize("launcher", ["hydra.launcher.n_jobs=2", "hydra/launcher=basic"])
def test_crashed_jobs_cost_the_others_nothing(processes, tmp_path, launcher):
    for group, text in (("producer", "Traced"), ("model", "Fragile\nin_channels: null\nfate: no")):
        (tmp_path / "conf" / group).mkdir(parents=True)
        (tmp_path / f"conf/{group}/mine.yaml").write_text(f"_target_: sweep_producers.{text}")
    command = sweep(
        processes,
        *("producer=mine", "model=mine", "model.fate=live,kill,raise,live,${nothing}"),
        *("max_steps=20", "start_timeout=600", launcher, "--config-dir", "conf"),
    )
    assert command.wait(240) == 1
    output = command.output
    assert "#1 failed: Its process was killed by signal 9." in output
    assert r"#2 failed: ArithmeticError: a bad \x1b[31mstep" in output
    assert re.search("#4 failed: .*nothing", output)
    assert "3 of 5 jobs failed" in output
    assert "No held-out data" in output
    first, later = (torch.load(tmp_path / f"out/{n}/checkpoint.pt")["model"] for n in (0, 3))
    assert torch.equal(first["linear.weight"], later["linear.weight"])


def test_a_folder_is_evaluated_on_the_one_that_held_out_names(tmp_path):
    for split, count in (("train", 12), ("val", 3)):
        for colour in ("red", "blue"):
            (tmp_path / split / colour).mkdir(parents=True)
            for number in range(count):
                image = Image.new("RGB", (20 + count, 20), colour)  # No file is in both splits.
                image.save(tmp_path / split / colour / f"{number}.png")
    keys = ["producer=image_folder", "producer.root=train", "producer.resolution=16"]
    keys += ["+held_out.root=val", "epochs=5", "batch_size=8", "metric=accuracy"]
    result = job.train(config(*keys), tmp_path, None)
    assert (result["train"]["steps"], result["held_out"]["samples"]) == (15, 6)
    assert result["metric"] == 1


def test_a_served_list_of_tuples_needs_only_its_class_count(tmp_path, caplog):
    batches = [(torch.full((4, 1, 8, 8), 255 * n).byte(), torch.full((4,), 2 * n)) for n in (0, 1)]
    with gensocket.Server(batches), caplog.at_level(logging.INFO):
        with pytest.raises(gensocket.GensocketError, match=r"model\.num_classes"):
            job.train(config(), tmp_path, None)
        with pytest.raises(gensocket.GensocketError, match="labels from 2 to 2"):
            job.train(config("model.num_classes=2"), tmp_path, None)
        result = job.train(config("model.num_classes=3", "epochs=20"), tmp_path, None)
    assert (result["train"]["accuracy"], result["held_out"]) == (1, None)
    assert "No held-out data" in caplog.text


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("epochs=2", "endless"),
        ("data_seed=3", "running with seed 0"),
        ("max_steps=0", "max_steps must"),
        ("metric=explained", "metric must"),
        ("layer=x", "layer is for task=sae"),
        ("model=transformer", "wants vocab_size"),
        ("task=distill", "Use producer=teacher"),
        ("task=sae", "Use producer=activations"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("model._target_=no.such", "Cannot import no.such"),
        ("+held_out.root=val", "held_out is set, but no data is held out"),
        ("kl=reverse", "kl is for task=distill"),
        ("schedule=cosine", "Set max_steps"),
        ("checkpoint_every=0", "checkpoint_every must"),
        ("eval_every=5", "eval_every is set.*producer@validation"),
        ("eval_every=5 eval_steps=0", "eval_steps is 0"),
        ("validation=dataset", "producer@validation=dataset"),
        ("resume=nowhere", "no checkpoint.pt in .*nowhere"),
        ("producer=shapes publish_every=1", "takes no learner"),
        ("producer=chat publish_every=1", "follow=true"),
        ("producer=chat producer.follow=true", "Set publish_every"),
        ("device=tpu", "device must"),
        ("producer=shapes name=other", "only one"),
    ],
)
def test_a_mistake_names_its_fix(tmp_path, override, words):
    with gensocket.Server(Shapes()), pytest.raises(gensocket.GensocketError, match=words):
        job.train(config(*override.split()), tmp_path, None)


def test_an_interrupted_run_is_no_success_and_an_unread_key_is_named(processes):
    with gensocket.Server([torch.rand(2, 3, 8, 8)]):
        run = processes.command(
            "-m", "gensocket.train", "max_steps=1000000000", "+lr=0.5", warm=True
        )
        run.wait_for("Training on stream")
        run.process.send_signal(signal.SIGINT)
        assert run.wait() == 130
    assert "does not read lr" in run.output and re.search(
        "Saved step .* resume=/.*outputs", run.output
    )


def test_a_stream_without_images_is_refused(tmp_path):
    with (
        gensocket.Server([{"tokens": torch.zeros(2, 5)}]),
        pytest.raises(gensocket.GensocketError, match=r"needs images.*tokens \[2, 5\]"),
    ):
        job.train(config(), tmp_path, None)


@pytest.mark.parametrize("model", IMAGE_MODELS)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 32, 32), (3, 224, 224)], ids=str)
def test_every_model_takes_a_step_at_every_size(model, shape):
    learner = trainer(shape, f"model={model}", "optimizer=sgd")
    before = next(learner.model.parameters()).clone()
    list(learner.fit([{"image": torch.rand(2, *shape), "label": torch.tensor([0, 4])}]))
    assert not torch.equal(before, next(learner.model.parameters()))


def test_rotation_is_learned_from_images_alone():
    def skies():
        return {"image": torch.linspace(1, 0, 12)[:, None] + torch.rand(16, 3, 12, 20)}

    learner = trainer((3, 12, 20), "task=rotation")
    list(learner.fit([skies() for _ in range(30)]))
    assert learner.evaluate([skies() for _ in range(4)])["accuracy"] > 0.9


def held_out(*overrides):
    given = config(*overrides)
    return held_out_config(given["producer"], given["held_out"], False, given["validation"])


def test_every_source_is_held_out_with_no_replay_or_augmentation():
    found = held_out(
        *("producer=mix", "producer@producer.sources.synthetic=replay", "+held_out.batch_size=5"),
        *("producer@producer.sources.real=image_folder", "producer.sources.real.root=a"),
        *("+held_out.sources.real.root=b", "+held_out.sources.synthetic.resolution=8"),
    )
    real, synthetic = found["sources"].values()
    assert (found["batch_size"], real["root"], real["augment"]) == (5, "b", False)
    test = config("producer=shapes", "producer.split=test", "producer.resolution=8")
    assert synthetic == test["producer"]


FOLDER = "producer=image_folder producer.root=photos"
OWN = "producer=dataset +producer.dataset.root=photos"
FOLDERS = "producer=mix " + " ".join(
    f"producer@producer.sources.{name}=image_folder producer.sources.{name}.root=photos/{root}"
    for name, root in (("real", "a"), ("synthetic", "b"))
)


@pytest.mark.parametrize(
    ("overrides", "split", "refusal"),
    [
        (f"{OWN} +held_out.batch_size=3 +held_out.dataset.download=true", "test", None),
        (f"{OWN} +held_out.dataset.root=photos/a", "test", None),
        (f"{OWN} +held_out.dataset.fold=2", "test", None),
        (f"{OWN} +held_out.dataset.fold=2 +held_out.split=train", "train", None),
        (f"{OWN} +held_out.dataset.root=other", "train", None),
        (
            f"{OWN} producer.split='train[:90%]' +held_out.split='train[-10%:]'",
            "train[-10%:]",
            None,
        ),
        (f"{OWN} +held_out.split='val+train[:10]'", None, "trains on split="),
        (f"{OWN} +producer.dataset.train=false", None, "trains on split=test"),
        ("producer=shapes producer.split=test", None, r"held_out\.split=val"),
        (f"{FOLDER} producer.classes=[a] +held_out.root=photos/b", None, None),
        (f"{FOLDER} +held_out.resolution=8", None, r"held_out\.root="),
        (f"{FOLDER} +held_out.root=photos/b", None, "1 of the held-out files"),
        (f"{FOLDER} +held_out.root=.", None, "2 of the held-out files"),
        (f"{FOLDER} +held_out.root=links", None, "links/x.png"),
        ("producer=text producer.path=photos +held_out.path=photos/a/x.png", None, "1 of the"),
        (f"{FOLDERS} +held_out.sources.real.root=c", None, r"held_out\.sources\.synthetic\.root"),
        (f"{FOLDERS} +held_out.sources.real.root=c +held_out.weights.synthetic=0", None, None),
        (f"{FOLDERS} +held_out.sources.real.root=photos/b", None, r"sources\.real\.root"),
    ],
)
def test_held_out_data_never_overlaps_what_is_trained_on(overrides, split, refusal, tmp_path):
    for folder in ("photos/a", "photos/b", "links"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "photos/a/x.png").touch(), (tmp_path / "photos/b/x.png").touch()
    (tmp_path / "links/x.png").symlink_to(tmp_path / "photos/a/x.png")
    with pytest.raises(NoHeldOut, match=refusal) if refusal else contextlib.nullcontext():
        assert held_out(*overrides.split()).get("split") == split


def test_the_seed_fixes_every_generator():
    def draws(seed):
        trainer((3, 8, 8), f"seed={seed}")
        return {random.random(), np.random.rand(), torch.rand(()).item()}

    assert draws(2**40) == draws(2**40) and not draws(1) & draws(2)


def test_held_out_data_goes_through_the_users_function():
    def around(source):
        mapped = {"_target_": "gensocket.producers.map.Map", "names": ["a"], "source": source}
        return {"_target_": "gensocket.kit.Stage", "source": mapped}

    found = held_out_config(around(config("producer=replay")["producer"]), {}, on_outputs=False)
    assert found == around(config("producer=shapes", "producer.split=test")["producer"])


def test_auto_deals_jobs_out_over_the_gpus(monkeypatch):
    monkeypatch.setattr(runtime, "uuids", lambda: ("a", "b", "c"))
    assert [job.choose_device("auto", number).index for number in range(5)] == [0, 1, 2, 0, 1]


@pytest.mark.cuda
def test_a_sweep_trains_on_the_gpus_from_one_producer(processes, tmp_path):
    sweep(processes, "producer=shapes", "data_device=cuda", "max_steps=30", *FOUR).succeeds(240)
    results = [read(tmp_path / f"out/{number}/result.json") for number in range(4)]
    count = torch.cuda.device_count()
    assert [result["device"] for result in results] == [f"cuda:{n % count}" for n in range(4)]
    assert len({result["stream"] for result in results}) == 1
