from collections import Counter

import diffusers
import pytest
import tiny_pipelines as tiny
import torch
from tiny_pipelines import generators, images_of, ready

from gensocket._base.errors import UsageError
from gensocket.producers.class_diffusion import ClassDiffusion
from gensocket.producers.text_to_image import TextToImage
from gensocket.testing import check_producer


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("unet", "plain", "dit", "sd")}
    tiny.ddpm(num_class_embeds=4).save_pretrained(folders["unet"])
    tiny.ddpm().save_pretrained(folders["plain"])
    tiny.save_dit(folders["dit"])
    tiny.save_stable_diffusion(folders["sd"])
    return folders


def assert_same(ours, theirs):
    assert theirs.std() > 0.02
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("cls", "model", "options"),
    [
        (ClassDiffusion, "unet", {"null_label": 3, "guidance": 2, "size": 7}),
        (ClassDiffusion, "dit", {"latents": True}),
        (TextToImage, "sd", {"classes": ["cat", "dog"], "class_weights": [1, 2]}),
        (TextToImage, "sd", {"prompts": ["a", "b"], "size": 4, "scheduler": "auto"}),
    ],
)
def test_contract(models, cls, model, options):
    check_producer(
        lambda: cls(model=models[model], batch_size=3, steps=2, **options),
        tolerance=1e-3,
        batches=2,
    )


@pytest.mark.parametrize("guidance", [None, 1])
def test_dit_matches_its_pipeline(models, guidance):
    producer = ClassDiffusion(model=models["dit"], scheduler="ddim", steps=3, guidance=guidance)
    batch = ready(producer).make([0, 1, 2], 0)
    expected = images_of(
        diffusers.DiTPipeline.from_pretrained(models["dit"]),
        batch["label"].tolist(),
        guidance_scale=guidance or 4,
        generator=generators([0, 1, 2]),
        num_inference_steps=3,
    )
    assert_same(batch["image"], expected)


def test_dit_classes_have_the_checkpoints_names(models):
    producer = ready(
        ClassDiffusion(model=models["dit"], steps=1, class_weights={"tench": 1, 517: 1})
    )
    batch = producer.make(list(range(16)), 0)
    pairs = set(zip(batch["label"].tolist(), batch["prompt"], strict=True))
    assert pairs == {(0, "tench, Tinca tinca"), (517, "crane")}
    assert len(producer.info()["classes"]) == 1000


@pytest.mark.parametrize(("null_label", "embedding"), [(3, 1), (0, 2)])
def test_a_guided_unet_is_steered_from_its_null_label_to_the_class(models, null_label, embedding):
    pipeline = diffusers.DDIMPipeline.from_pretrained(models["unet"])
    forward = pipeline.unet.forward

    def guided(sample, time):
        wanted, free = (forward(sample, time, torch.tensor([n])) for n in (embedding, null_label))
        return type(free)(free.sample + 3 * (wanted.sample - free.sample))

    pipeline.unet.forward = guided
    producer = ClassDiffusion(
        model=models["unet"],
        classes=["a", "b", "c"],
        class_weights={"b": 1},
        null_label=null_label,
        guidance=3,
        scheduler="ddim",
        steps=3,
    )
    batch = ready(producer).make([6], 0)
    assert (batch["label"].tolist(), batch["prompt"]) == ([1], ["b"])
    assert_same(
        batch["image"], images_of(pipeline, generator=generators([6]), num_inference_steps=3)
    )


def test_labels_follow_their_weights(models):
    producer = ready(ClassDiffusion(model=models["unet"], steps=1, class_weights=[3, 0, 1, 0]))
    counts = Counter(producer.make(list(range(600)), 0)["label"].tolist())
    assert counts.keys() == {0, 2}
    assert counts[0] / 600 == pytest.approx(0.75, abs=0.05)


def test_stable_diffusion_matches_its_pipeline(models):
    producer = TextToImage(
        model=models["sd"],
        classes=["cat", "dog"],
        template=["a {}", "my {}"],
        negative_prompt="blur",
        guidance=3,
        resolution=16,
        steps=2,
    )
    batch = ready(producer).make([0, 1, 2, 3], 0)
    pairs = sorted(zip(batch["prompt"], batch["label"].tolist(), strict=True))
    assert pairs == [("a cat", 0), ("a dog", 1), ("my cat", 0), ("my dog", 1)]
    assert producer.info() == {"classes": ["cat", "dog"], "skipped": 0}
    expected = images_of(
        diffusers.StableDiffusionPipeline.from_pretrained(models["sd"]),
        batch["prompt"],
        negative_prompt=["blur"] * 4,
        guidance_scale=3,
        height=16,
        width=16,
        generator=generators(range(4)),
        num_inference_steps=2,
    )
    assert_same(batch["image"], expected)


def test_weights_belong_to_classes_however_many_prompts_they_have(models, tmp_path):
    file = tmp_path / "prompts.csv"
    file.write_text("prompt,label\na,cat\nb,cat\nc,cat\nd,dog\ne,fox\n")
    producer = TextToImage(
        model=models["sd"], prompt_file=file, class_weights={"cat": 1, "dog": 1}, steps=1
    )
    counts = Counter(ready(producer).make(list(range(200)), 0)["prompt"])
    assert counts.keys() == set("abcd")
    assert counts["d"] / 200 == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("cls", "model", "options"),
    [(ClassDiffusion, "dit", {}), (TextToImage, "sd", {"prompts": "a"})],
)
def test_latents_decode_to_the_images(models, cls, model, options):
    images, latents = (
        ready(cls(model=models[model], steps=2, latents=latents, **options)).make([0, 1], 0)
        for latents in (False, True)
    )
    assert "image" not in latents
    vae = tiny.vae()
    decoded = vae.decode(latents["latent"] / vae.config.scaling_factor).sample
    assert_same((decoded / 2 + 0.5).clamp(0, 1), images["image"])


def test_blanked_images_are_left_out_and_counted(models, monkeypatch, caplog):
    producer = ready(TextToImage(model=models["sd"], classes=["cat", "dog", "fox"], steps=1))
    whole = producer.make([4, 5, 6], 0)

    def blank_the_second(self, images, clip_input):
        images[1] = 0
        return images, [False, True, False]

    checker = diffusers.pipelines.stable_diffusion.StableDiffusionSafetyChecker
    monkeypatch.setattr(checker, "forward", blank_the_second)
    batch = producer.make([4, 5, 6], 0)
    for key in ("image", "label", "index"):
        assert torch.equal(batch[key], whole[key][::2])
    assert batch["prompt"] == whole["prompt"][::2]
    assert producer.info()["skipped"] == 1
    assert "Skipped sample 5" in caplog.text


def test_a_checker_that_blanks_everything_gives_empty_batches_and_then_an_error(tmp_path):
    tiny.save_stable_diffusion(tmp_path, blank_all=True)
    producer = ready(TextToImage(model=tmp_path, prompts="a", steps=1))
    batch = producer.make([0, 1], 0)
    assert (batch["image"].shape, batch["prompt"]) == ((0, 3, 8, 8), [])
    assert producer.info()["skipped"] == 2
    with pytest.raises(UsageError, match="in a row"):
        producer.make(list(range(2, 100)), 0)


@pytest.mark.parametrize(
    ("cls", "model", "options", "message"),
    [
        (ClassDiffusion, "plain", {}, "producer=diffusion"),
        (ClassDiffusion, "unet", {"guidance": 2}, "Set null_label"),
        (ClassDiffusion, "unet", {"guidance": -1}, "guidance must be"),
        (ClassDiffusion, "unet", {"null_label": 4}, "end at 3"),
        (ClassDiffusion, "unet", {"latents": True}, "latents=false"),
        (ClassDiffusion, "unet", {"classes": ["a", "b"]}, "2 names, but the model has 4"),
        (ClassDiffusion, "unet", {"class_weights": [1, 2]}, "2 numbers for 4 classes"),
        (ClassDiffusion, "unet", {"class_weights": [0, 0, 0, 0]}, "not all 0"),
        (ClassDiffusion, "unet", {"class_weights": {"cat": 1}}, "No class 'cat'"),
        (ClassDiffusion, "dit", {"class_weights": {"crane": 1}}, r"classes \[134, 517\]"),
        (TextToImage, "plain", {"prompts": "a"}, "producer=diffusion"),
        (TextToImage, "sd", {}, "one source of prompts"),
        (TextToImage, "sd", {"prompts": "a", "classes": ["b"]}, "one source of prompts"),
        (TextToImage, "sd", {"prompts": ["a", " "]}, "none empty"),
        (TextToImage, "sd", {"prompts": "prompts.txt"}, "prompt_file"),
        (TextToImage, "sd", {"classes": "cat"}, "list of names"),
        (TextToImage, "sd", {"classes": ["cat"], "template": "a photo"}, "has no {}"),
        (TextToImage, "sd", {"prompts": "a", "class_weights": [1]}, "needs classes"),
        (TextToImage, "sd", {"prompts": "a", "resolution": 20}, "multiple of 8"),
        (TextToImage, "sd", {"prompt_file": "absent.txt"}, "cannot be read"),
    ],
)
def test_bad_options_are_explained(models, cls, model, options, message):
    with pytest.raises(UsageError, match=message):
        ready(cls(model=models[model], **options))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("cls", "model", "options"),
    [
        (ClassDiffusion, "unet", {"null_label": 3, "guidance": 2}),
        (ClassDiffusion, "dit", {}),
        (TextToImage, "sd", {"classes": ["cat", "dog"]}),
    ],
)
def test_contract_on_a_gpu(models, cls, model, options):
    check_producer(
        lambda: cls(model=models[model], batch_size=4, steps=3, **options),
        tolerance=0.05,
        device="cuda",
    )
