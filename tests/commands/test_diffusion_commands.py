"""The diffusion producers through the real command, and the digits example."""

import re
import signal

import pytest
import tiny_pipelines as tiny
import torch
from processes import DEADLINE, ROOT

import gensocket


def train_one_step():
    with gensocket.Consumer() as loader:
        batches = list(loader)
        info = loader.info
    layer = torch.nn.Conv2d(3, 1, 1)
    layer(batches[0]["image"]).sum().backward()
    assert layer.weight.grad.abs().sum() > 0
    return batches, info


@pytest.mark.parametrize(
    ("name", "save", "overrides", "prompts"),
    [
        ("diffusion", lambda folder: tiny.ddpm().save_pretrained(folder), [], None),
        ("class_diffusion", tiny.save_dit, ["producer.class_weights={goldfish:1}"], {"goldfish"}),
        (
            "text_to_image",
            tiny.save_stable_diffusion,
            ["producer.classes=[cat,sea lion]"],
            {"a photo of a cat", "a photo of a sea lion"},
        ),
    ],
)
def test_each_config_feeds_a_trainer(processes, tmp_path, name, save, overrides, prompts):
    model = tmp_path / "model"
    model.mkdir()
    save(model)
    common = [f"producer.model={model}", "producer.size=5", "producer.batch_size=2"]
    server = processes.serve(f"producer={name}", *common, "producer.steps=2", *overrides)
    batches, info = train_one_step()
    assert sorted(torch.cat([batch["index"] for batch in batches]).tolist()) == list(range(5))
    if prompts:
        assert {prompt for batch in batches for prompt in batch["prompt"]} == prompts
        assert info["classes"][batches[0]["label"][0]] in batches[0]["prompt"][0]
    server.process.send_signal(signal.SIGTERM)
    server.wait()
    assert "Traceback" not in server.output


def test_the_digits_example_reports_both_classifiers_on_each_stream(processes):
    script = ROOT / "examples" / "digits_from_diffusion.py"
    example = processes.command(script, "--generator-steps=5", "--classifier-steps=40", warm=True)
    output = example.succeeds(2 * DEADLINE)  # Two more processes each import torch.
    rows = re.findall(r"^(\w+) +([\d.]+)% +([\d.]+)%$", output, re.M)
    scores = {name: [float(score) for score in both] for name, *both in rows}
    assert list(scores) == ["generated", "real", "mix"]
    # An untrained generator teaches nothing, so a good score would mean that real data leaked in.
    assert max(scores["generated"]) < 40
    assert min(scores["real"]) > 60
