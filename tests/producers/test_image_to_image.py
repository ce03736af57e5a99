"""`image_to_image`, beside diffusers' img2img pipelines on tiny random models."""

import inspect

import diffusers
import pytest
import tiny_families
import tiny_pipelines as tiny
import torch
from torch.utils.data import DataLoader, TensorDataset
from toy_producers import Numbers, first

from gensocket.kit import UsageError, epoch_batches
from gensocket.producers import image_to_image
from gensocket.producers.image_to_image import ImageToImage
from gensocket.producers.map import Map
from gensocket.producers.shapes import Shapes
from gensocket.testing import check_producer

IMAGES = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SMALL = IMAGES[..., :8, :8]
CAPTIONS = ["a barn", "a red red barn"]


@pytest.fixture
def known_noise(monkeypatch):
    monkeypatch.setattr(image_to_image, "sample_generators", lambda *_: tiny.generators([0, 1]))


def varied(model, batch, classes=None, device=tiny.CPU, **options):
    source = Map(source=Numbers(2, classes=classes), function=lambda _: batch)
    [made] = first(ImageToImage(source=source, model=model, **options), device=device)
    return made


def assert_same(ours, theirs):
    assert theirs.std() > 0.005
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def stock(pipeline, scheduler, images, steps, strength, labels=None):
    """Stable Diffusion's img2img pipeline, around a model that reads no text."""
    denoiser = getattr(pipeline, "unet", None) or pipeline.transformer
    shell = diffusers.StableDiffusionImg2ImgPipeline(**tiny_families.build("sd").components)
    shell.scheduler = scheduler
    shell.unet.forward = lambda states, time, **_: [
        denoiser(states, time.expand(2), class_labels=labels).sample[:, : states.shape[1]]
    ]
    if hasattr(pipeline, "vae"):
        shell.vae = pipeline.vae
    else:
        shell.vae.register_to_config(scaling_factor=1.0)
        shell.vae.encode = lambda pixels: type("Encoded", (), {"latents": pixels})
        shell.vae.decode = lambda pixels, **_: [pixels]
    options = {"num_inference_steps": steps, "strength": strength, "guidance_scale": 1}
    return tiny.images_of(shell, CAPTIONS, images, generator=tiny.generators([0, 1]), **options)


@pytest.mark.parametrize("strength", [0.35, 1])
@pytest.mark.parametrize(
    "name",
    ["DDIM", "DDPM", "EulerDiscrete", "HeunDiscrete", "UniPCMultistep", "DPMSolverMultistep"],
)
def test_a_pixel_model_matches_diffusers(known_noise, name, strength):
    def scheduler():
        return getattr(diffusers, f"{name}Scheduler")(prediction_type="v_prediction")

    pipeline = tiny.ddpm(scheduler())
    ours = varied(pipeline, SMALL, field=0, scheduler="checkpoint", steps=6, strength=strength)
    assert_same(ours, stock(pipeline, scheduler(), SMALL, 6, strength))


def test_a_latent_class_model_matches_diffusers_and_gets_labels_by_name(known_noise, tmp_path):
    tiny.save_dit(tmp_path)
    batch = {"image": SMALL, "label": torch.tensor([0, 1]), "note": ["a", "b"]}
    options = {"scheduler": "checkpoint", "steps": 4, "strength": 0.5, "guidance": 1}
    ours = varied(tmp_path, batch, ["Goldfish", "tench"], **options)
    pipeline = diffusers.DiTPipeline.from_pretrained(tmp_path)
    theirs = stock(pipeline, pipeline.scheduler, SMALL, 4, 0.5, torch.tensor([1, 0]))
    assert_same(ours["image"], theirs)
    assert (ours["label"].tolist(), ours["note"]) == ([0, 1], ["a", "b"])


@pytest.mark.parametrize("family", ["sd", "lcm", "sdxl", "sd3", "flux", "qwen", "z_image"])
def test_a_text_model_matches_diffusers_on_each_image_alone(known_noise, family):
    pipeline = tiny_families.build(family)
    ours = varied(pipeline, {"image": IMAGES, "caption": CAPTIONS}, steps=4, strength=0.5)
    guidance = inspect.signature(pipeline.__call__).parameters["guidance_scale"].default
    theirs = diffusers.AutoPipelineForImage2Image.from_pipe(pipeline)
    options = {"num_inference_steps": 4, "strength": 0.5, "guidance_scale": guidance}
    if "height" in inspect.signature(theirs.__call__).parameters:
        options |= {"height": 16, "width": 16}
    options |= {"prompt": CAPTIONS[1:], "image": IMAGES[1:], "generator": tiny.generators([1])}
    assert_same(ours["image"][1:], tiny.images_of(theirs, **options))


def test_a_class_is_the_prompt_where_there_is_no_caption():
    pipeline, labelled = tiny_families.build("sd"), {"image": SMALL, "label": torch.tensor([1, 0])}
    options = {"steps": 2, "strength": 0.5}
    ours = varied(pipeline, labelled, ["red_red_barn", "barn"], template="a {}", **options)
    named = varied(pipeline, (SMALL, CAPTIONS), field=0, prompt_field=1, **options)
    other = varied(pipeline, {"image": SMALL, "prompt": CAPTIONS[::-1]}, **options)
    assert ours["image"][0].equal(named[0][0]) and not other["image"][0].equal(named[0][0])


@pytest.mark.parametrize(("blanked", "left"), [([True, False], [1, 3]), ([True, True], [])])
def test_a_sample_whose_variation_is_blanked_is_skipped(tmp_path, monkeypatch, blanked, left):
    tiny.save_stable_diffusion(tmp_path)
    checker = diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker
    monkeypatch.setattr(checker, "forward", lambda _, images, clip_input: (images, blanked))
    loader = DataLoader([(SMALL[0], "a barn" + " red" * n, n) for n in range(4)], 2)
    stage = ImageToImage(source=loader, model=tmp_path, steps=4, field=0, prompt_field=1)
    stage.setup(tiny.CPU, 0)
    batches = list(epoch_batches(stage, 0, 0))
    assert [n for batch in batches for n in batch[2].tolist()] == left
    assert [text.count("red") for batch in batches for text in batch[1]] == left
    assert [len(batch[0]) for batch in batches] == [len(left) // 2] * 2
    assert stage.info()["skipped"] == 4 - len(left)


@pytest.mark.parametrize("model", ["plain", "class", "text"])
def test_contract(model):
    pipeline = {
        "plain": tiny.ddpm,
        "class": lambda: tiny.ddpm(num_class_embeds=8),
        "text": lambda: tiny_families.build("sd"),
    }[model]()

    def make():
        source = Shapes(size=3, resolution=8, batch_size=3)
        return ImageToImage(source=source, model=pipeline, steps=2, strength=0.5)

    check_producer(make, tolerance=1e-3)


def test_each_epoch_and_sample_has_its_own_noise_and_bytes_stay_bytes():
    twins = TensorDataset((SMALL[[0, 0]] * 255).byte())
    stage = ImageToImage(source=DataLoader(twins, batch_size=2), model=tiny.ddpm(), field=0)
    [[one]], [[again]], [[later]] = first(stage), first(stage), first(stage, epoch=1)
    assert one.dtype == torch.uint8 and one.equal(again)
    assert not one.equal(later) and not one[0].equal(one[1])


def test_a_flow_model_stays_near_its_images_at_a_low_strength():
    pipeline = tiny.ddpm(diffusers.FlowMatchEulerDiscreteScheduler())
    ours = varied(pipeline, SMALL, field=0, steps=50, strength=0.05)
    assert 0 < (ours - SMALL).abs().mean() < 0.02


@pytest.mark.parametrize(
    ("model", "batch", "options", "words"),
    [
        (tiny.ddpm, {"image": IMAGES}, {}, r"shape \(3, 8, 8\), not \(3, 16, 16\)"),
        (tiny.ddpm, {"image": SMALL * 2 - 1}, {}, "normalise in a map"),
        (tiny.ddpm, {"image": SMALL}, {"strength": 0.05}, "none of 10 steps"),
        (tiny.ddpm, {"image": SMALL}, {"guidance": 2}, "takes no guidance"),
        (tiny.ddpm, {"image": SMALL}, {"scheduler": "solver.json"}, "fitted solver is for"),
        (lambda: tiny.ddpm(num_class_embeds=2), {"image": SMALL}, {}, "needs a `label`"),
        (
            lambda: tiny.ddpm(num_class_embeds=2),
            {"image": SMALL, "label": torch.tensor([0, -1])},
            {},
            "has the label -1",
        ),
        (tiny_families.sd, {"image": SMALL}, {}, "needs a prompt"),
        (tiny_families.sd, {"image": SMALL[..., :7], "caption": CAPTIONS}, {}, "multiples of 2"),
        (tiny_families.ldm, {"image": SMALL}, {}, "cannot run a LDMTextToImagePipeline"),
    ],
)
def test_mistakes(model, batch, options, words):
    with pytest.raises(UsageError, match=words):
        varied(model(), batch, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.parametrize("model", ["auto", "ddim", "dit", "text"])
def test_a_gpu_gives_the_cpus_variations(tmp_path, model, dtype):
    options = {"steps": 4, "strength": 0.5}
    if model == "dit":
        tiny.save_dit(tmp_path)
    elif model == "text":
        tiny.save_stable_diffusion(tmp_path)
    else:
        tiny.ddpm().save_pretrained(tmp_path)
        options["scheduler"] = model
    batch = {"image": SMALL, "label": torch.tensor([0, 1]), "caption": CAPTIONS}
    ours = varied(tmp_path, batch, device=torch.device("cuda", 0), dtype=dtype, **options)["image"]
    assert ours.is_cuda and (ours.cpu() - varied(tmp_path, batch, **options)["image"]).std() < 0.02
