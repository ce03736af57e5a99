"""Solvers as tables: equal to diffusers' own, replayed from graphs, and fitted to a model."""

import json
import logging
import re
import shlex

import diffusers
import pytest
import tiny_pipelines as tiny
import torch
from omegaconf import OmegaConf
from processes import ROOT
from tiny_pipelines import ready

from gensocket._base.errors import UsageError
from gensocket._cli.tune import tune_config
from gensocket.producers._diffusion import graph
from gensocket.producers._diffusion.few_step import FewStepScheduler
from gensocket.producers._diffusion.sampler import step_through
from gensocket.producers._diffusion.table import (
    SHIPPED,
    Guesser,
    TableSolver,
    read_fitted,
    tabulate,
)
from gensocket.producers.class_diffusion import ClassDiffusion
from gensocket.producers.diffusion import Diffusion

REAL = "google/ddpm-cifar10-32"


def save_smooth(folder, **options):
    pipeline = tiny.ddpm(**options)
    torch.nn.init.zeros_(pipeline.unet.time_embedding.linear_2.weight)  # Random ones are jagged.
    pipeline.save_pretrained(folder)
    return folder


def tune(model, out, producer="diffusion", keys=None, **changes):
    config = OmegaConf.to_container(OmegaConf.load(ROOT / "conf/tune.yaml"), resolve=False)
    node = OmegaConf.to_container(OmegaConf.load(ROOT / f"conf/producer/{producer}.yaml"))
    small = {"tables": [2, 4], "samples": 4, "test_samples": 4, "fine_steps": 16, "device": "cpu"}
    node = {**node, "model": str(model), **(keys or {})}
    tune_config({**config, **small, "producer": node, "out": str(out), **changes})
    return out


def images(producer):
    return ready(producer).make(list(range(8)), 0)["image"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_smooth(tmp_path_factory.mktemp("smooth"))


@pytest.fixture(scope="module")
def solver(model, tmp_path_factory):
    return tune(model, tmp_path_factory.mktemp("solver") / "solver.json")


@pytest.mark.parametrize("steps", [1, 3, 10])
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (FewStepScheduler, {"thresholding": True}),
        (FewStepScheduler, {}),
        (diffusers.UniPCMultistepScheduler, {"use_karras_sigmas": True, "solver_order": 3}),
        (diffusers.DPMSolverMultistepScheduler, {"use_karras_sigmas": True}),
    ],
)
def test_a_table_gives_what_its_scheduler_does(cls, options, prediction, steps):
    def network(states, times):
        return (states * 0.9 + times.view(-1, 1, 1, 1) / 9000).tanh()

    scheduler = cls(prediction_type=prediction, **options)
    noise = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    solver = TableSolver(tabulate(scheduler, steps), Guesser(scheduler.config), tiny.CPU)
    expected = step_through(scheduler, steps, network, noise)
    ours = solver.state(-1, solver.trajectory(network, noise))
    torch.testing.assert_close(ours, expected, atol=1e-4 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize(
    "scheduler",
    [
        diffusers.DDIMScheduler(),
        diffusers.DPMSolverMultistepScheduler(algorithm_type="sde-dpmsolver++"),
        diffusers.UniPCMultistepScheduler(thresholding=True, sample_max_value=2.0),
    ],
)
def test_a_scheduler_that_is_not_linear_in_clamped_guesses_has_no_table(scheduler):
    assert tabulate(scheduler, 5) is None


def test_any_number_of_rows_replays_from_a_graph(monkeypatch):
    replayed, memory = [], torch.empty(16, 2)

    class Graph:
        """Reads the tensors that it was captured with, and writes to memory that all share."""

        def __init__(self, function, inputs):
            self.function, self.inputs, self.output = function, inputs, memory[: len(inputs[0])]

        def replay(self):
            replayed.append(len(self.output))
            self.output.copy_(self.function(*self.inputs))

    def capture(function, inputs):
        return [(one, one.output) for one in (Graph(function, values) for values in inputs)]

    def function(rows, labels):
        return rows * 2 + labels[:, None]

    monkeypatch.setattr(graph, "_capture", capture)
    replay = graph.graphed(function, [torch.zeros(16, 2), torch.zeros(16)])
    cases = [(torch.rand(count, 2), torch.rand(count)) for count in (16, 8, 5, 1, 35)]
    results = [replay(*case) for case in cases]
    assert replayed == [16, 8, 6, 2, 16, 16, 4]
    for case, result in zip(cases, results, strict=True):
        assert torch.equal(result, function(*case))


def test_a_failed_capture_is_reported_and_the_function_still_runs(monkeypatch, caplog):
    def fail(function, inputs):
        raise RuntimeError("not permitted while capturing")

    monkeypatch.setattr(graph, "_capture", fail)
    assert graph.graphed(torch.neg, [torch.zeros(4)])(torch.ones(2)).tolist() == [-1, -1]
    assert "not permitted while capturing" in caplog.text


def test_a_fitted_solver_beats_the_plain_one_on_other_noise(model, solver):
    expected = images(Diffusion(model=model, steps=40))
    fitted, plain = (
        (images(Diffusion(model=model, steps=4, scheduler=name)) - expected).square().mean().sqrt()
        for name in (solver, "auto")
    )
    assert fitted < 0.7 * plain


def test_the_command_reports_each_table_and_says_how_to_serve_it(processes, model, tmp_path):
    out = tmp_path / "my solver.json"
    keys = [f"producer.model={model}", "producer.steps=3", "tables=[2]", f'out="{out}"']
    small = ["samples=2", "test_samples=2", "fine_steps=8"]
    output = processes.command("-m", "gensocket.tune", *keys, *small).succeeds()
    rows = re.findall(r"^(fitted|ddim) +(\d+) +0\.\d+ +0\.\d+(.*)$", output, re.M)
    assert rows == [("fitted", "2", ""), ("fitted", "3", "  <- the default"), ("ddim", "50", "")]
    assert "100%" in output
    assert shlex.split(output.split("Serve with: ")[1]) == [f'producer.scheduler="{out}"']
    assert shlex.split(read_fitted(out).command)[3:] == keys + small
    by_default, by_number = (Diffusion(model=model, scheduler=out, steps=n) for n in (None, 3))
    assert torch.equal(images(by_default), images(by_number))


def test_a_labelled_model_is_fitted_at_its_guidance(tmp_path, caplog):
    model = save_smooth(tmp_path / "labelled", num_class_embeds=4)
    keys = {"null_label": 3, "guidance": 2}
    solver = tune(model, tmp_path / "solver.json", "class_diffusion", keys)
    expected = images(ClassDiffusion(model=model, steps=40, **keys))
    fitted = images(ClassDiffusion(model=model, scheduler=solver, steps=4, **keys))
    assert (fitted - expected).square().mean().sqrt() < 0.15 * expected.std()
    assert "unknown" not in caplog.text
    ready(ClassDiffusion(model=model, scheduler=solver, null_label=3))
    assert "guidance 2, so its error" in caplog.text


def test_a_solver_knows_its_model_by_its_weights_and_not_its_name(model, solver, tmp_path, caplog):
    pipeline = diffusers.DDPMPipeline.from_pretrained(model)
    pipeline.save_pretrained(tmp_path / "renamed")
    ready(Diffusion(model=tmp_path / "renamed", scheduler=solver, dtype="bfloat16"))
    assert "unknown" not in caplog.text
    torch.nn.init.normal_(pipeline.unet.conv_in.weight)
    pipeline.save_pretrained(tmp_path / model.name)
    ready(Diffusion(model=tmp_path / model.name, scheduler=solver))
    assert "other weights" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editor_may_save_the_file_in_its_own_way(solver, tmp_path, encoding):
    (tmp_path / "saved.json").write_text(solver.read_text(), encoding, newline="\r\n")
    assert read_fitted(tmp_path / "saved.json") == read_fitted(solver)


def test_auto_takes_the_shipped_table_only_for_the_default_model_and_steps(model, caplog):
    caplog.set_level(logging.INFO, "gensocket")
    for options, said in (
        ({}, "7 steps of the fitted solver"),
        ({"steps": 10}, "10 steps of FewStepScheduler"),
        ({"model": model}, "10 steps of FewStepScheduler"),
    ):
        caplog.clear()
        ready(Diffusion(**options))
        assert said in caplog.text and "unknown" not in caplog.text
    assert read_fitted(SHIPPED[REAL]).command in (ROOT / "docs/diffusion.md").read_text()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data.update(version=2), "Upgrade gensocket"),
        (lambda data: data.update(steps=9), r"tables for \[2, 4\] steps"),
        (lambda data: data.pop("tables"), "is not a fitted solver"),
        (lambda data: data["tables"][0]["weights"].pop(), "do not match in number"),
        (lambda data: [table["sigmas"].reverse() for table in data["tables"]], "noise schedule"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(model, solver, tmp_path, edit, message):
    data = json.loads(solver.read_text())
    edit(data)
    (tmp_path / "edited.json").write_text(json.dumps(data))
    with pytest.raises(UsageError, match=message):
        ready(Diffusion(model=model, scheduler=tmp_path / "edited.json"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"producer": "text_to_image"}, "diffusion or class_diffusion only"),
        ({"keys": {"scheduler": "ddim"}}, "Leave out producer.scheduler"),
        ({"tables": [4, 16]}, "from 1 to 15"),
        ({"tables": []}, "tables is empty"),
        ({"samples": 0}, "samples must be"),
        ({"out": "absent/solver.json"}, "Cannot write"),
        ({"out": "taken.json"}, "overwrite=true"),
    ],
)
def test_tuning_refuses_before_it_loads_the_model(tmp_path, changes, message):
    (tmp_path / "taken.json").write_text("mine")
    changes = {**changes, "out": tmp_path / changes.get("out", "solver.json")}
    with pytest.raises(UsageError, match=message):
        tune("no/such/model", **changes)
    assert (tmp_path / "taken.json").read_text() == "mine"


def test_a_model_with_a_scheduler_of_its_own_is_not_fitted(tmp_path):
    scheduler = diffusers.CMStochasticIterativeScheduler()
    diffusers.ConsistencyModelPipeline(tiny.unet(), scheduler).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="needs its own scheduler"):
        tune(tmp_path, tmp_path / "solver.json")
