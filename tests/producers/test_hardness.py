"""Diffusion that is pushed toward what a learner is unsure of."""

import diffusers
import pytest
import tiny_families
import tiny_pipelines
import tiny_transformers
import torch
from steering import published
from torch import nn
from toy_producers import first, running

from gensocket.kit import UsageError
from gensocket.producers.class_diffusion import ClassDiffusion
from gensocket.producers.text_to_image import TextToImage


class Brightness(nn.Module):
    """Two classes, on either side of a mean of `edge`. It is far from unsure at -1 or 2."""

    def __init__(self, edge=2.0, slope=3.0, white=1):
        super().__init__()
        self.edge, self.slope, self.white = nn.Parameter(torch.tensor(edge)), slope, white
        self.seen = None

    def forward(self, images):
        self.seen = images.detach()
        margin = self.slope * ((images / self.white).mean((1, 2, 3)) - self.edge)
        return torch.stack([margin, -margin], 1)


def generator(prediction="v_prediction", **options):
    scheduler = diffusers.DDPMScheduler(prediction_type=prediction)
    model = tiny_pipelines.ddpm(scheduler, num_class_embeds=3, add_attention=False)
    return ClassDiffusion(**{"model": model, "batch_size": 4, "steps": 4} | options)


def images(producer, key="image"):
    return first(producer, 1)[0][key].float()


def test_the_default_follows_the_published_weights():
    producer = generator(learner=Brightness(2.0), max_staleness=0, batch_size=16)
    before, after = published(producer, Brightness(-1.0))
    plain = images(generator(batch_size=16)).mean()
    assert before["image"].mean() - 0.05 > plain > after["image"].mean() + 0.05


def test_no_hardness_gives_the_plain_images():
    assert images(generator(learner=Brightness(), hardness=0)).equal(images(generator()))


def exact(prediction, monkeypatch, **options):
    """The mean shift in a normal distribution's samples, from that distribution's true denoiser."""
    share = diffusers.DDPMScheduler().alphas_cumprod

    def predict(self, states, times, labels):
        signal = share[times.round().long()].view(-1, 1, 1, 1).sqrt()
        noise = (1 - signal**2).sqrt()
        clean = states * signal * 0.04 / (signal**2 * 0.04 + noise**2)
        drawn = (states - signal * clean) / noise
        outputs = {
            "sample": clean,
            "epsilon": drawn,
            "v_prediction": signal * drawn - noise * clean,
        }
        return outputs[prediction]

    monkeypatch.setattr("gensocket.producers._diffusion.sampler.Sampler.predict", predict)
    pushed = generator(prediction, learner=Brightness(), hardness=0.2, **options)
    return (images(pushed) - images(generator(prediction, **options))).mean().item()


@pytest.mark.parametrize(
    ("prediction", "scheduler", "steps"),
    [
        ("epsilon", "auto", 10),
        ("sample", "auto", 40),
        ("v_prediction", "dpmpp", 20),
        ("epsilon", "ddim", 50),
        ("epsilon", "euler", 50),
    ],
)
def test_the_push_is_about_the_same_for_any_solver(prediction, scheduler, steps, monkeypatch):
    usual = exact("v_prediction", monkeypatch, steps=20)
    shift = exact(prediction, monkeypatch, scheduler=scheduler, steps=steps)
    assert usual > 0.02 and shift == pytest.approx(usual, rel=0.2)


@pytest.mark.parametrize("slope", [1e-3, 100])
def test_the_scale_of_the_gradient_does_not_matter(slope):
    scaled, usual = (images(generator(learner=Brightness(slope=one))) for one in (slope, 3))
    torch.testing.assert_close(scaled, usual, atol=1e-4, rtol=0)


def test_bytes_and_half_precision_steer_as_floats_do():
    usual = images(generator(learner=Brightness()))
    as_bytes = images(generator(learner=Brightness(white=255), pixels="uint8"))
    torch.testing.assert_close(as_bytes / 255, usual, atol=0.01, rtol=0)
    half = images(generator(learner=Brightness().bfloat16()))
    torch.testing.assert_close(half, usual, atol=0.01, rtol=0)
    with torch.autocast("cpu"), torch.inference_mode():
        assert abs(images(generator(learner=Brightness())).mean() - usual.mean()) < 0.01


def test_a_transformers_classifier_steers():
    model = tiny_pipelines.ddpm(num_class_embeds=3, sample_size=32, add_attention=False)
    pushed = generator(model=model, learner=tiny_transformers.vit(), steps=2)
    assert (images(pushed) - images(generator(model=model, steps=2))).abs().mean() > 0.01


@pytest.fixture(scope="module")
def dit(tmp_path_factory):
    tiny_pipelines.save_dit(folder := tmp_path_factory.mktemp("dit"))
    return folder


@pytest.mark.parametrize("key", ["image", "latent"])
def test_the_learner_sees_what_is_served(dit, key):
    options = dict(model=dit, batch_size=1, steps=3, latents=key == "latent")
    producer = ClassDiffusion(learner=Brightness(), hardness=1e-4, **options)
    served = images(producer, key)
    torch.testing.assert_close(producer.learner.module.seen, served, atol=1e-2, rtol=0)


def from_text(family, **options):
    model = tiny_families.build(family)
    return TextToImage(model=model, prompts=["a barn"], resolution=16, steps=3, **options)


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3", "lcm"])
def test_text_to_image_is_steered(family):
    lighter, darker = (
        first(from_text(family, batch_size=1, learner=Brightness(edge)), 2)[1]
        for edge in (2.0, -1.0)
    )
    assert lighter["image"].mean() > darker["image"].mean() + 0.005
    assert lighter["version"].tolist() == [0]


def test_a_flow_models_learner_sees_what_is_served():
    producer = from_text("sd3", batch_size=1, learner=Brightness(), hardness=1e-4)
    served = images(producer)
    torch.testing.assert_close(producer.learner.module.seen, served, atol=1e-2, rtol=0)


class ScalesOnlyBytes(Brightness):
    def forward(self, images):
        return super().forward(images / 255 if images.dtype == torch.uint8 else images)


class Detached(Brightness):
    def forward(self, images):
        return super().forward(images.detach())


def linear(inputs, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hardness": 0.1}, "hardness needs a learner"),
        ({"max_staleness": 1}, "max_staleness needs a learner"),
        ({"learner": Brightness(), "hardness": -1}, "hardness must be"),
        ({"learner": Brightness(), "noise": True}, "noise=false"),
        ({"learner": linear(5, 2)}, r"failed on torch.float32 of shape \(4, 3, 8, 8\)"),
        ({"learner": linear(192, 1)}, "a logit for each class"),
        ({"learner": linear(192, 2), "pixels": "uint8"}, "failed on torch.uint8"),
        ({"learner": ScalesOnlyBytes(), "pixels": "uint8"}, "scale both alike"),
        ({"learner": nn.Conv2d(3, 2, 1)}, "one row of logits an image"),
        ({"learner": Detached()}, "have a gradient"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UsageError, match=message):
        images(generator(**options))


def test_a_pipeline_that_cannot_be_steered_is_refused():
    with pytest.raises(UsageError, match=r"cannot steer a FluxPipeline.*select"):
        images(from_text("flux", learner=Brightness()))


@pytest.mark.cuda
def test_graphs_follow_the_learner_as_eager_steps_do():
    def shifts(graphs):
        producer = generator(learner=Brightness(), graphs=graphs, dtype="float32")
        with running(producer, device=torch.device("cuda")):
            lighter = producer.make([0, 1, 2], 0)["image"]
            producer.learner.module.edge.fill_(-1)
            return lighter - producer.make([0, 1, 2], 0)["image"]

    graphed = shifts(True)
    assert graphed.mean() > 0.05
    torch.testing.assert_close(graphed, shifts(False), atol=0.02, rtol=0)
