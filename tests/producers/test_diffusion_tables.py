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
from gensocket.producers._diffusion import base, graph, group_norm
from gensocket.producers._diffusion.few_step import FewStepScheduler
from gensocket.producers._diffusion.sampler import step_through
from gensocket.producers._diffusion.solver import Guesser, Solver
from gensocket.producers._diffusion.solver_file import SHIPPED, read_fitted, write_fitted
from gensocket.producers._diffusion.table import tabulate
from gensocket.producers.class_diffusion import ClassDiffusion
from gensocket.producers.diffusion import Diffusion

REAL = "google/ddpm-cifar10-32"
RELEASED = [0.0, 0.667, 0.0257, 0.6069, 0.033, 0.505]
"""Some pixels of the default stream's first sample, as b11e8e0 made it."""


def save_smooth(folder, **options):
    pipeline = tiny.ddpm(**options)
    torch.nn.init.zeros_(pipeline.unet.time_embedding.linear_2.weight)  # Random ones are jagged.
    pipeline.save_pretrained(folder)
    return folder


def tune(model, out, producer="diffusion", keys=None, **changes):
    config = OmegaConf.to_container(OmegaConf.load(ROOT / "conf/tune.yaml"), resolve=False)
    node = OmegaConf.to_container(OmegaConf.load(ROOT / f"conf/producer/{producer}.yaml"))
    small = {"tables": [2, 4], "test_samples": 4, "fine_steps": 16, "rounds": 0, "device": "cpu"}
    node = {**node, "model": str(model), "batch_size": 8, **(keys or {})}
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
    solver = Solver.of(tabulate(scheduler, steps), Guesser(scheduler.config), (3, 4, 4), tiny.CPU)
    expected = step_through(scheduler, steps, network, noise)
    ours = solver(network, noise)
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


def test_a_failed_capture_is_an_error_that_names_the_way_out(monkeypatch):
    def fail(function, inputs):
        raise RuntimeError("not permitted while capturing")

    monkeypatch.setattr(graph, "_capture", fail)
    with pytest.raises(UsageError, match=r"not permitted while capturing.*graphs=false"):
        graph.graphed(torch.neg, [torch.zeros(4)])


def test_a_fitted_solver_beats_the_plain_one_on_other_noise(model, solver):
    expected = images(Diffusion(model=model, steps=40))
    fitted, plain = (
        (images(Diffusion(model=model, steps=4, scheduler=name)) - expected).square().mean().sqrt()
        for name in (solver, "auto")
    )
    assert fitted < 0.7 * plain


def test_gradients_lower_the_error_on_other_noise(model, tmp_path):
    expected, errors = images(Diffusion(model=model, steps=16)), []
    for rounds in (0, 30):
        solver = tune(model, tmp_path / f"{rounds}.json", tables=[2], rounds=rounds)
        made = images(Diffusion(model=model, scheduler=solver, dtype="float32"))
        errors.append((made - expected).flatten(1).norm(dim=1).mean())
    assert errors[1] < 0.97 * errors[0]


@pytest.mark.parametrize(("hardware", "allowed"), [(True, True), (True, False), (False, True)])
def test_auto_takes_bfloat16_where_the_cpu_and_the_table_allow(
    model, solver, tmp_path, monkeypatch, hardware, allowed
):
    monkeypatch.setattr(base, "has_bfloat16", lambda: hardware)
    fitted = read_fitted(solver)
    for table in fitted.tables:
        table.bfloat16 = allowed
    write_fitted(tmp_path / "solver.json", fitted)
    auto, named = (
        images(Diffusion(model=model, scheduler=tmp_path / "solver.json", dtype=dtype))
        for dtype in ("auto", "bfloat16" if hardware and allowed else "float32")
    )
    assert torch.equal(auto, named)


def test_a_file_of_version_1_gives_the_samples_that_it_gave():
    released = SHIPPED[REAL].with_name("ddpm-cifar10-32.json")
    assert json.loads(released.read_text())["version"] == 1
    image = ready(Diffusion(scheduler=released)).make([0], 0)["image"]
    assert image[0, :, ::16, 5].flatten().tolist() == pytest.approx(RELEASED, abs=1e-3)


@pytest.mark.parametrize("kind", ["default", "scale_shift"])
def test_the_stand_ins_for_channels_last_give_the_models_result(kind):
    model = tiny.unet(resnet_time_scale_shift=kind)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, 0.05, 0.2)
    states, times = torch.randn(3, 3, 8, 8), torch.tensor([1, 400, 900])
    expected = model(states, times).sample
    group_norm.keep_channels_last(model)
    assert torch.nn.GroupNorm not in map(type, model.modules())
    torch.testing.assert_close(model(states, times).sample, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "scheduler",
    [
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    ],
)
def test_a_flow_matching_unet_follows_its_velocity(tmp_path, scheduler):
    unet = tiny.unet()
    torch.nn.init.zeros_(unet.conv_out.weight)
    torch.nn.init.constant_(unet.conv_out.bias, 0.25)
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(tmp_path)
    producer = ready(Diffusion(model=tmp_path, steps=3))
    noise = producer._sampler.noise(producer._generators([0]))
    expected = ((noise - 0.25) / 2 + 0.5).clamp(0, 1)
    torch.testing.assert_close(producer.make([0], 0)["image"], expected, atol=1e-5, rtol=0)


def test_the_command_reports_each_table_and_says_how_to_serve_it(processes, model, tmp_path):
    out = tmp_path / "my solver.json"
    keys = [f"producer.model={model}", "producer.steps=3", "tables=[2]", f'out="{out}"']
    small = ["samples=2", "test_samples=2", "fine_steps=8", "rounds=2"]
    output = processes.command("-m", "gensocket.tune", *keys, *small, warm=True).succeeds()
    rows = re.findall(r"^(fitted|ddim) +(\d+) +0\.\d+ +0\.\d+(.*)$", output, re.M)
    assert rows == [("fitted", "2", ""), ("fitted", "3", "  <- the default"), ("ddim", "50", "")]
    assert "100%" in output
    assert shlex.split(output.split("Serve with: ")[1]) == [f'producer.scheduler="{out}"']
    assert shlex.split(read_fitted(out).command)[3:] == keys + small
    by_default, by_number = (Diffusion(model=model, scheduler=out, steps=n) for n in (None, 3))
    assert torch.equal(images(by_default), images(by_number))


def test_a_labelled_model_is_fitted_at_its_guidance(tmp_path):
    model = save_smooth(tmp_path / "labelled", num_class_embeds=4)
    keys = {"null_label": 3, "guidance": 2}
    solver = tune(model, tmp_path / "solver.json", "class_diffusion", keys)
    expected = images(ClassDiffusion(model=model, steps=40, **keys))
    fitted = images(ClassDiffusion(model=model, scheduler=solver, steps=4, **keys))
    assert (fitted - expected).square().mean().sqrt() < 0.15 * expected.std()
    with pytest.raises(UsageError, match="Set guidance=2"):
        ready(ClassDiffusion(model=model, scheduler=solver, null_label=3))


def test_a_solver_knows_its_model_by_its_weights_and_not_its_name(model, solver, tmp_path):
    pipeline = diffusers.DDPMPipeline.from_pretrained(model)
    pipeline.save_pretrained(tmp_path / "renamed")
    ready(Diffusion(model=tmp_path / "renamed", scheduler=solver, dtype="bfloat16"))
    torch.nn.init.normal_(pipeline.unet.mid_block.resnets[0].conv1.weight)
    pipeline.save_pretrained(tmp_path / model.name)
    with pytest.raises(UsageError, match="other weights"):
        ready(Diffusion(model=tmp_path / model.name, scheduler=solver))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editor_may_save_the_file_in_its_own_way(solver, tmp_path, encoding):
    (tmp_path / "saved.json").write_text(solver.read_text(), encoding, newline="\r\n")
    assert read_fitted(tmp_path / "saved.json") == read_fitted(solver)


def test_auto_takes_the_shipped_table_only_for_the_default_model_and_steps(model, caplog):
    caplog.set_level(logging.INFO, "gensocket")
    for options, said in (
        ({}, "5 steps of the fitted solver"),
        ({"steps": 10}, "10 steps of FewStepScheduler"),
        ({"model": model}, "10 steps of FewStepScheduler"),
    ):
        caplog.clear()
        ready(Diffusion(**options))
        assert said in caplog.text
    assert read_fitted(SHIPPED[REAL]).command in (ROOT / "docs/diffusion.md").read_text()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data.update(version=3), "Upgrade gensocket"),
        (lambda data: data.update(steps=9), r"tables for \[2, 4\] steps"),
        (lambda data: data.pop("tables"), "is not a fitted solver"),
        (lambda data: data["tables"][0]["weights"].pop(), "do not match in number"),
        (lambda data: data.update(levels=[[500, 1.0]]), "noise schedule"),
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
