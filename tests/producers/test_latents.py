"""`producer=latents`, and the example that trains from it."""

import json
import runpy
import sys
from contextlib import closing

import diffusers
import hydra
import numpy as np
import pytest
import torch
from PIL import Image
from processes import ROOT
from tiny_pipelines import ready, save_stable_diffusion

from gensocket import Server, peek
from gensocket._base.errors import UsageError
from gensocket.producers.latents import Latents

CAPTIONS = ["red", "a green square", "blue sky", "grey"]
COLOURS = [(250, 0, 0), (0, 250, 0), (0, 0, 250), (99, 99, 99)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_stable_diffusion(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "photos").mkdir()
    for number, (caption, colour) in enumerate(zip(CAPTIONS, COLOURS, strict=True)):
        Image.new("RGB", (12, 8), colour).save(root / f"{number}.png")
        (root / f"{number}.txt").write_text(caption)
    return root


def built(*overrides):
    with hydra.initialize_config_dir(str(ROOT / "conf"), version_base=None):
        config = hydra.compose("config", list(overrides))
    return closing(ready(hydra.utils.instantiate(config.producer, _convert_="all")))


def made(producer, indices, epoch=0):
    (batch,) = producer.make_many([indices], epoch)
    return batch


@torch.no_grad()
def test_the_config_gives_what_the_pipeline_computes(root, model):
    keys = [f"root={root}", f"model={model}", "resolution=8", "keep_image=true"]
    with built("producer=latents", *(f"producer.{key}" for key in keys)) as producer:
        batch, alone, later = (
            made(producer, [0, 1, 2, 3]),
            made(producer, [2]),
            made(producer, [2], 1),
        )
    assert batch.keys() == {"image", "caption", "index", "hidden", "attention_mask", "latent"}
    assert list(batch["caption"]) == CAPTIONS
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(model)
    hidden, _ = pipeline.encode_prompt(CAPTIONS, "cpu", 1, False)
    torch.testing.assert_close(batch["hidden"], hidden, atol=1e-4, rtol=0)
    posterior = pipeline.vae.encode(batch["image"] * 2 - 1).latent_dist
    noise = (batch["latent"] / pipeline.vae.config.scaling_factor - posterior.mean) / posterior.std
    assert abs(noise.mean()) < 0.2 and 0.8 < noise.std() < 1.2
    torch.testing.assert_close(alone["latent"][0], batch["latent"][2], atol=1e-4, rtol=0)
    assert not torch.allclose(alone["latent"], later["latent"], atol=1e-3)


def test_inside_a_cache(root, model, tmp_path):
    keys = [f"source.root={root}", f"source.model={model}", "source.resolution=8"]
    keys += ["source.store_dtype=float16", f"path={tmp_path / 'cache'}"]
    base = ["producer=cache", "producer@producer.source=latents", *(f"producer.{k}" for k in keys)]
    with pytest.raises(UsageError, match="freeze=true"):
        built(*base)
    with built(*base, "producer.freeze=true") as cache:
        parts = made(cache, [0, 1]), made(cache, [2, 3])
    with built(*base, "producer.freeze=true") as cache:
        again = made(cache, [0, 1, 2, 3], 5)
        assert cache.info()["cache_misses"] == 0 and list(again["caption"]) == CAPTIONS
    for key in ("latent", "hidden"):
        assert again[key].dtype == torch.float16
        assert again[key].equal(torch.cat([part[key] for part in parts]))
    (root / "0.txt").write_text("crimson")
    with built(*base, "producer.freeze=true") as cache:
        assert list(made(cache, [0])["caption"]) == ["crimson"]


def test_an_image_with_no_caption(root, model):
    (root / "1.txt").unlink()
    with pytest.raises(UsageError, match=r"no caption, such as '1\.png'"):
        ready(Latents(root=root, model="not/loaded"))
    with closing(ready(Latents(root=root, model=model, resolution=8, on_error="skip"))) as producer:
        assert [len(made(producer, rows)["hidden"]) for rows in ([0, 1], [1])] == [1, 0]
    with closing(ready(Latents(root=root, model=model, resolution=8, captions=False))) as producer:
        assert made(producer, [1]).keys() == {"latent", "index"}


def test_the_example_learns_and_draws(root, model, tmp_path, monkeypatch, capsys):
    out = tmp_path / "out"
    options = ["--steps=30", "--width=8", "--lr=5e-3", "--device=cpu", f"--out={out}"]
    monkeypatch.setattr(sys, "argv", ["example", *options])
    with Server(Latents(root=root, model=model, resolution=8)):
        example = runpy.run_path(str(ROOT / "examples/latent_diffusion.py"), run_name="__main__")
        batch = peek(n=4)
    assert "step 30: loss" in capsys.readouterr().out
    page = batch._repr_html_()
    assert page.count("<img ") == 4 and "a green square" in page and "dead units" in page
    rows = {key: torch.cat([batch[key]] * 64) for key in ("latent", "hidden", "attention_mask")}
    scheduler = diffusers.DDIMScheduler.from_pretrained(out / "scheduler")
    trained, losses = diffusers.UNet2DConditionModel.from_pretrained(out / "unet"), []
    torch.manual_seed(0)
    for unet in (example["build_unet"](rows, 8), trained):
        torch.manual_seed(1)
        losses.append(example["loss_of"](unet, scheduler, rows).item())
    assert losses[1] < 0.9 * losses[0]
    with Image.open(out / "samples.png") as image:
        assert image.size == (32, 8) and np.asarray(image).std() > 0
    assert sorted(json.loads((out / "captions.json").read_text())) == sorted(CAPTIONS)
