"""Each family of text-to-image pipelines, beside diffusers' own on a tiny random model."""

import functools
import inspect
import sys
from types import SimpleNamespace

import diffusers
import pytest
import tiny_families as tiny
import torch
import transformers
from tiny_pipelines import CPU, generators, images_of, ready

from gensocket._base.errors import UsageError
from gensocket.producers import text_to_image
from gensocket.producers._diffusion import base
from gensocket.producers._diffusion.families import (
    arguments_of,
    check_pipeline,
    refusal,
    takes_batches,
)
from gensocket.producers.text_to_image import TextToImage

PROMPTS = ["a barn", "a red red barn " * 5]
SIDES = dict.fromkeys(["lumina2", "prx", "prx_pixel", "fibo", "sana", "sana_sprint"], 32)
SIDES |= {"kandinsky3": 64, "cascade": 128}
NO_LATENTS = {"deepfloyd", "ldm", "flux2", "prx_pixel", "bria", "fibo", "ernie", "ideogram"}
NO_NEGATIVE = {"lcm", "ldm", "flux", "kontext", "flux2", "klein", "sana_sprint", "ideogram"}
NO_NEGATIVE |= {"omnigen", "hunyuan_image", "klein_kv"}
NO_GUIDANCE = {"cascade", "klein_kv"}
# What a family's own pipeline must be told, to draw the prompt as it is and at the size asked.
STOCK = {
    "kontext": {"max_area": 16 * 16},
    "hunyuan_dit": {"use_resolution_binning": False},
    "longcat": {"enable_prompt_rewrite": False},
    "ideogram": {"guidance_scale": 3, "guidance_schedule": None},
}
OWN_SCHEDULER = {"deepfloyd", "kandinsky22", "kandinsky3", "sana", "cogview3", "flux", "sd3"}


@pytest.fixture(scope="module")
def built():
    """Each family's pipeline, with its padded prompts and its trained sizes cut down."""
    with pytest.MonkeyPatch.context() as patch:

        @functools.cache
        def build(family):
            pipeline = tiny.build(family)
            call = inspect.unwrap(type(pipeline).__call__)
            names = inspect.getfullargspec(call).args[-len(call.__defaults__) :]
            defaults = dict(zip(names, call.__defaults__, strict=True))
            if "max_sequence_length" in defaults:
                defaults["max_sequence_length"] = 64
                patch.setattr(call, "__defaults__", tuple(defaults.values()))
            for name in list(call.__globals__):
                if "ASPECT_RATIO" in name and name.endswith("_BIN"):
                    patch.setitem(call.__globals__, name, {"1.0": [64, 64]})
            if family.startswith("prx"):  # Our prompts need no cleaning.
                cleaner = SimpleNamespace(fix_text=str, __spec__=True)
                patch.setitem(call.__globals__, "ftfy", cleaner)
                patch.setitem(sys.modules, "ftfy", cleaner)
            return pipeline

        yield build


@pytest.fixture
def producer(built, monkeypatch):
    def make(family, **options):
        usual = dict(model="tiny", prompts=PROMPTS, steps=2, resolution=SIDES.get(family, 16))
        usual["guidance"] = STOCK.get(family, {}).get("guidance_scale")
        with monkeypatch.context() as patch:
            patch.setattr(base, "load_pipeline", lambda *args: (built(family), None))
            return ready(TextToImage(**usual | options))

    return make


def loaded(family, folder, device=CPU, **options):
    """A producer that reads the family's pipeline from a folder, and so chooses its precision."""
    tiny.build(family).save_pretrained(folder)
    usual = dict(model=folder, prompts=PROMPTS, steps=2, resolution=SIDES.get(family, 16))
    return ready(TextToImage(**usual | options), device=device)


def stock(pipeline, family, prompt, index, **options):
    vars(pipeline.scheduler).pop("step", None)  # The producer's generators.
    side = SIDES.get(family, 16)
    usual = dict(height=side, width=side, num_inference_steps=2, generator=generators([index]))
    usual |= STOCK.get(family, {})
    return images_of(pipeline, prompt=[prompt], **usual | options)[0]


def assert_same(ours, theirs):
    assert theirs.std() > 0.005
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_batch_holds_what_the_pipeline_makes_of_each_sample_alone(built, producer, family):
    batch = producer(family).make([4, 5], 0)
    assert sorted(batch["prompt"]) == PROMPTS
    for image, prompt, index in zip(batch["image"], batch["prompt"], [4, 5], strict=True):
        assert_same(image, stock(built(family), family, prompt, index))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_guidance_and_negative_prompt_count_or_are_refused(built, producer, family):
    def sample(**options):
        latents = family not in NO_LATENTS
        indices = [0, 1] if takes_batches(built(family)) else [0]
        batch = producer(family, prompts="a barn", latents=latents, **options).make(indices, 0)
        return batch["latent" if latents else "image"]

    guidance = None if family in NO_GUIDANCE else 9
    guided = sample(guidance=guidance)
    if guidance:
        assert not torch.equal(guided, sample(guidance=2))
    else:
        with pytest.raises(UsageError, match="takes no guidance"):
            sample(guidance=2)
    if family in NO_NEGATIVE:
        with pytest.raises(UsageError, match="negative_prompt"):
            sample(guidance=guidance, negative_prompt="blur")
    else:
        assert not torch.equal(guided, sample(guidance=guidance, negative_prompt="blur"))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_latents_are_what_the_decoder_takes_or_are_refused(built, producer, family, monkeypatch):
    if family in NO_LATENTS:
        with pytest.raises(UsageError, match="latents=false"):
            producer(family, latents=True).make([0], 0)
        return
    batch = producer(family, latents=True).make([0], 0)
    pipeline, seen = built(family), []
    decoder = getattr(pipeline, "vae", None) or getattr(pipeline, "movq", None) or pipeline.vqgan
    decode = decoder.decode
    monkeypatch.setattr(decoder, "decode", lambda z, **k: seen.append(z) or decode(z, **k))
    unbinned = {"use_resolution_binning": False}.items() & {
        (name, False) for name in arguments_of(pipeline)
    }
    stock(pipeline, family, batch["prompt"][0], 0, **dict(unbinned))
    taken = seen[0].squeeze(2)
    assert batch["latent"].shape == taken.shape
    # The decoder's input is scaled and shifted, which keeps the correlation.
    assert torch.stack([batch["latent"].flatten(), taken.flatten()]).corrcoef()[0, 1] > 0.9999


def test_schnell_is_guided_away_from_the_negative_prompt(built, producer):
    batch = producer("schnell", guidance=5, negative_prompt="blur").make([0], 0)
    options = dict(true_cfg_scale=5, negative_prompt=["blur"])
    expected = stock(built("schnell"), "schnell", batch["prompt"][0], 0, **options)
    assert_same(batch["image"][0], expected)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("sd", {"guidance": 1, "negative_prompt": "blur"}, "guidance above 1"),
        ("schnell", {"negative_prompt": "blur"}, "guidance above 1"),
        ("ldm", {"scheduler": "euler"}, "=checkpoint"),
        ("ideogram", {"guidance": None}, "does not fit 2 steps"),
        ("kandinsky3", {"resolution": 72}, "made 128×128"),
        *((family, {"scheduler": "dpmpp"}, "=checkpoint") for family in sorted(OWN_SCHEDULER)),
    ],
)
def test_what_would_be_ignored_or_wrong_is_refused(producer, family, options, message):
    with pytest.raises(UsageError, match=message):
        producer(family, **options).make([0], 0)


@pytest.mark.parametrize("family", ["deepfloyd", "sana"])
def test_auto_keeps_a_scheduler_that_cannot_be_replaced(producer, family):
    images = (producer(family, scheduler=name).make([0], 0) for name in ("auto", "checkpoint"))
    assert torch.equal(*(batch["image"] for batch in images))


def test_sana_sprint_takes_any_number_of_steps(built, producer):
    batch = producer("sana_sprint", steps=1).make([0], 0)
    options = dict(num_inference_steps=1, intermediate_timesteps=None)
    expected = stock(built("sana_sprint"), "sana_sprint", batch["prompt"][0], 0, **options)
    assert_same(batch["image"][0], expected)


def test_sana_keeps_its_encoder_and_decoder_out_of_float16(producer, tmp_path):
    half = loaded("sana", tmp_path, dtype="float16")
    parts = (half._pipeline.transformer, half._pipeline.text_encoder, half._pipeline.vae)
    assert [part.dtype for part in parts] == [torch.float16, torch.bfloat16, torch.bfloat16]
    full = producer("sana").make([0], 0)["image"]
    assert (half.make([0], 0)["image"] - full).abs().mean() < 0.03


def test_only_compared_families_run_in_batches(built):
    compared = {type(built(family)).__name__ for family in tiny.FAMILIES}
    batched = {name for name in dir(diffusers) if takes_batches(type(name, (), {})())}
    assert "StableDiffusionPipeline" in batched
    assert batched <= compared


def test_a_missing_text_cleaner_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ftfy", None)
    with pytest.raises(UsageError, match="pip install ftfy"):
        check_pipeline(object.__new__(diffusers.PRXPipeline), "prx", latents=False)


def test_deepfloyd_runs_its_safety_checker(tmp_path):
    from diffusers.pipelines.deepfloyd_if import IFSafetyChecker

    vision = dict(tiny.SIZES, image_size=8, patch_size=4, projection_dim=8)
    checker = IFSafetyChecker(transformers.CLIPConfig(text_config=tiny.TEXT, vision_config=vision))
    torch.nn.init.constant_(checker.p_head.bias, 100)
    extractor = transformers.CLIPImageProcessor(size=8, crop_size=8)
    tiny.deepfloyd(checker, feature_extractor=extractor).save_pretrained(tmp_path)
    producer = ready(TextToImage(model=tmp_path, prompts="a", steps=1, pixels="uint8"))
    images = producer.make([0, 1], 0)["image"]
    assert (images.shape, images.dtype) == ((0, 3, 8, 8), torch.uint8)
    assert producer.info()["skipped"] == 2


def turbo():
    return tiny.sdxl(
        scheduler=diffusers.EulerAncestralDiscreteScheduler(timestep_spacing="trailing")
    )


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("sdxl-turbo", turbo),
        ("model", lambda: tiny.sd(scheduler=diffusers.LCMScheduler(steps_offset=1))),
        ("model", lambda: tiny.flux(embeds=False)),
        ("model", lambda: tiny.klein(is_distilled=True)),
    ],
)
def test_distilled_models_take_four_unguided_steps(tmp_path, name, build):
    build().save_pretrained(tmp_path / name)
    options = dict(model=tmp_path / name, prompts="a", resolution=16, latents=True)
    default = ready(TextToImage(**options, scheduler="auto")).make([0], 0)
    explicit = ready(TextToImage(**options, steps=4, guidance=0)).make([0], 0)
    assert torch.equal(default["latent"], explicit["latent"])


def test_guidance_that_a_distilled_model_ignores_is_refused(tmp_path):
    tiny.klein(is_distilled=True).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="ignores guidance"):
        ready(TextToImage(model=tmp_path, prompts="a", guidance=4))


@pytest.mark.parametrize(
    ("name", "build", "refused"),
    [("mine", turbo, True), ("mine-lightning", tiny.sd, True), ("mine", tiny.sd, False)],
)
def test_a_model_that_only_looks_distilled_needs_steps(tmp_path, name, build, refused):
    build().save_pretrained(tmp_path / name)
    if refused:
        with pytest.raises(UsageError, match=r"looks distilled.*Set steps"):
            ready(TextToImage(model=tmp_path / name, prompts="a"))
    ready(TextToImage(model=tmp_path / name, prompts="a", steps=2 if refused else None))


def test_a_scheduler_that_is_handed_no_generator_follows_the_seed_too(tmp_path):
    pipeline = tiny.flux()
    pipeline.scheduler = tiny.flow(stochastic_sampling=True)
    pipeline.save_pretrained(tmp_path)
    producer = ready(TextToImage(model=tmp_path, prompts="a", steps=3, resolution=16))
    assert_same(producer.make([0, 1], 0)["image"][1], producer.make([1], 0)["image"][0])


def test_half_precision_has_the_noise_of_float32_at_every_step(producer, tmp_path):
    drawn = []

    class Draws(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.randn:
                drawn.append(kwargs["dtype"])
            return func(*args, **kwargs or {})

    full = producer("sdxl", latents=True)
    half = loaded("sdxl", tmp_path, latents=True, dtype="float16")
    with Draws():
        latent = half.make([0], 0)["latent"]
    assert drawn == [torch.float32] * 3
    pair = torch.stack([latent.flatten(), full.make([0], 0)["latent"].flatten()])
    assert pair.corrcoef()[0, 1] > 0.99


def test_float32_noise_stays_out_of_the_network_and_survives_its_errors():
    seen = []

    class Watching(text_to_image.Float32Noise):
        def __torch_function__(self, func, *args, **kwargs):
            seen.append(func)
            return super().__torch_function__(func, *args, **kwargs)

    network, mode = torch.nn.Linear(2, 2), Watching()
    mode.skip(network)
    with mode:
        network(torch.ones(2))
        with pytest.raises(RuntimeError):
            network(torch.ones(3))
        torch.zeros(1)
    torch.ones(1)
    assert seen == [torch.ones, torch.ones, torch.zeros]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("WanPipeline", "video"),
        ("LattePipeline", "video"),
        ("AnimateDiffPipeline", "video"),
        ("StableAudioPipeline", "sound"),
        ("KandinskyV22PriorPipeline", "embeddings"),
        ("StableCascadeDecoderPipeline", "image_embeddings"),
        ("FluxControlPipeline", "control image"),
        ("StableDiffusion3ControlNetPipeline", "control image"),
        ("StableDiffusionImg2ImgPipeline", "image to start from"),
        ("IFSuperResolutionPipeline", "without an image"),
        ("ShapEPipeline", "a form of its own"),
    ],
)
def test_other_kinds_of_pipeline_are_refused_by_name(name, reason):
    assert reason in refusal(getattr(diffusers, name))


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["sdxl", "deepfloyd", "flux", "sana"])
def test_a_gpu_in_its_own_precision_agrees_with_the_cpu(producer, family, tmp_path):
    expected = producer(family).make([0, 1], 0)["image"]
    images = loaded(family, tmp_path, torch.device("cuda")).make([0, 1], 0)["image"]
    assert images.is_cuda
    assert (images.cpu() - expected).abs().mean() < 0.03
