"""The image generators' `views` and `noise`, and pipelines that are already loaded."""

import re

import diffusers
import pytest
import tiny_families
import tiny_pipelines as tiny
import torch
from tiny_pipelines import ready
from toy_producers import first

from gensocket.kit import UsageError
from gensocket.producers._cache import key
from gensocket.producers.cache import Cache
from gensocket.producers.class_diffusion import ClassDiffusion
from gensocket.producers.diffusion import Diffusion
from gensocket.producers.text_to_image import TextToImage
from gensocket.testing import check_producer

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)]


def plain(**options):
    return Diffusion(model=tiny.ddpm(), steps=2, **options)


def classes(**options):
    return ClassDiffusion(model=tiny.ddpm(num_class_embeds=50), steps=2, **options)


def text(family="sd", **options):
    model = tiny_families.build(family)
    return TextToImage(model=model, classes=["barn", "blur"], steps=2, resolution=16, **options)


@pytest.mark.parametrize("make", [classes, text])
def test_contract(make):
    check_producer(lambda: make(views=2, noise=True, batch_size=2), tolerance=1e-3, batches=1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", [classes, text])
def test_views_differ_and_the_first_is_the_plain_sample(make, device):
    producer = ready(make(views=3, noise=True, batch_size=2), device=torch.device(device))
    ours, alone = producer.make([4, 7], 0), ready(make(noise=True)).make([4, 7], 0)
    assert ours["image"].shape == (2, 3, *alone["image"].shape[1:])
    assert ours["prompt"] == alone["prompt"] and ours["label"].cpu().equal(alone["label"])
    assert ours["noise"][:, 0].cpu().equal(alone["noise"]) and producer.info()["views"] == 3
    torch.testing.assert_close(ours["image"][:, 0].cpu(), alone["image"], atol=2e-2, rtol=0)
    assert torch.pdist(ours["image"].flatten(0, 1).flatten(1)).min() > 0.05


def test_each_views_noise_and_label_give_its_image():
    pipeline = tiny.ddpm(
        diffusers.DDIMScheduler(prediction_type="v_prediction"), num_class_embeds=50
    )
    options = {"steps": 3, "scheduler": "checkpoint", "views": 2, "noise": True}
    batch = ready(ClassDiffusion(model=pipeline, **options)).make([0, 1], 0)
    state, labels = batch["noise"][:, 1], batch["label"]
    pipeline.scheduler.set_timesteps(3)
    for time in pipeline.scheduler.timesteps:
        output = pipeline.unet(state, time, labels).sample
        state = pipeline.scheduler.step(output, time, state).prev_sample
    torch.testing.assert_close(batch["image"][:, 1], state / 2 + 0.5, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["sd", "sd3", "flux"])
def test_a_text_models_noise_and_prompt_give_its_image(family):
    batch = ready(text(family, views=2, noise=True)).make([0, 1], 0)
    pipeline, noise = tiny_families.build(family), batch["noise"][:, 1]
    if family == "flux":
        noise = pipeline._pack_latents(noise, *noise.shape)
    options = {"num_inference_steps": 2, "height": 16, "width": 16, "latents": noise}
    theirs = tiny.images_of(pipeline, batch["prompt"], **options)
    torch.testing.assert_close(batch["image"][:, 1], theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (plain, {"noise": True, "scheduler": "ddpm"}, "draws more noise"),
        (text, {"noise": True, "family": "lcm"}, "draws more noise"),
        (plain, {"views": 2}, "share a class or a prompt"),
        (classes, {"views": 0}, "views must be"),
        (plain, {"revision": "main"}, "Unset them for a loaded pipeline"),
        (Diffusion, {"model": torch.nn.Linear(1, 1)}, "or a pipeline, not Linear"),
    ],
)
def test_mistakes(make, options, words):
    with pytest.raises(UsageError, match=words):
        first(make(batch_size=1, **options), 1)


def test_a_loaded_pipeline_gives_its_folders_images_and_is_left_alone(tmp_path):
    pipeline = tiny.ddpm(dropout=0.5)
    pipeline.save_pretrained(tmp_path)
    scheduler, producer = pipeline.scheduler, ready(Diffusion(model=pipeline, steps=2))
    ready(Diffusion(model=pipeline, dtype="bfloat16"))
    assert pipeline.scheduler is scheduler and pipeline.unet.training
    assert pipeline.unet.dtype == torch.float32
    torch.nn.init.zeros_(pipeline.unet.conv_out.weight)
    saved = ready(Diffusion(model=tmp_path, steps=2))
    assert producer.make([0, 1], 0)["image"].equal(saved.make([0, 1], 0)["image"])


def test_the_cache_tells_loaded_pipelines_apart(tmp_path):
    def cached(bias):
        pipeline = tiny.ddpm()
        torch.nn.init.constant_(pipeline.unet.conv_out.bias, bias)
        first(Cache(source=Diffusion(model=pipeline, steps=2, size=1), path=tmp_path))
        return len(list(tmp_path.glob("*.gensocket-cache")))

    assert [cached(0), cached(0), cached(1)] == [1, 1, 2]


def test_a_cache_of_the_first_format_is_not_taken_for_views_or_pairs(tmp_path, monkeypatch):
    def facts(**options):
        return key.Key(TextToImage(prompts=["a"], **options), tiny.CPU, 0, None).now()

    old = {path: fact for path, fact in facts().facts.items() if not re.search("views|noise", path)}
    old["source.noise"] = "contextlib.nullcontext (python)"
    monkeypatch.setattr(key, "other_facts", lambda *_, **__: {"old": old})
    files = [key.file_for(facts(**one), tmp_path) for one in ({}, {"views": 1}, {"noise": True})]
    assert [file == "old" for file in files] == [True, False, False]
