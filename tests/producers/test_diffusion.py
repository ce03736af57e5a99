import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import diffusers
import huggingface_hub
import numpy as np
import pytest
import tiny_pipelines as tiny
import torch
from tiny_pipelines import generators, images_of, ready

from gensocket._base.errors import UsageError
from gensocket.producers._diffusion import noise
from gensocket.producers._diffusion.few_step import MAX_SIGMA, FewStepScheduler, place_steps
from gensocket.producers._diffusion.winograd import WinogradConv, use_winograd
from gensocket.producers.diffusion import Diffusion
from gensocket.testing import check_producer

REAL = "google/ddpm-cifar10-32"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddpm")
    tiny.ddpm().save_pretrained(folder)
    return folder


def assert_same(ours, theirs, tolerance=1e-4):
    assert 0.02 < theirs.std() < 0.49, "flat or saturated images would match whatever went wrong"
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def test_the_real_model_matches_diffusers_own_pipeline():
    producer = ready(Diffusion(scheduler="ddim", steps=5))
    pipeline = diffusers.DDIMPipeline.from_pretrained(REAL)
    expected = images_of(pipeline, 2, generator=generators([3, 7]), num_inference_steps=5)
    assert_same(producer.make([3, 7], 0)["image"], expected)
    assert len(producer.info()["revision"]) == 40
    assert producer.batch_size == 8


@pytest.mark.parametrize(
    ("name", "cls", "options"),
    [
        ("checkpoint", "DDPMScheduler", {}),
        ("ddpm", "DDPMScheduler", {}),
        ("dpmpp", "DPMSolverMultistepScheduler", {"use_karras_sigmas": True, "thresholding": True}),
    ],
)
def test_schedulers_match_diffusers(model, name, cls, options):
    pipeline = diffusers.DDPMPipeline.from_pretrained(model)
    pipeline.scheduler = getattr(diffusers, cls).from_config(pipeline.scheduler.config, **options)
    expected = images_of(pipeline, 2, generator=generators([0, 1]), num_inference_steps=4)
    producer = ready(Diffusion(model=model, scheduler=name, steps=4))
    assert_same(producer.make([0, 1], 0)["image"], expected)


@pytest.mark.parametrize("schedule", ["linear", "squaredcos_cap_v2", "sigmoid"])
def test_every_solver_reaches_the_same_images(tmp_path, schedule):
    scheduler = diffusers.DDPMScheduler(
        beta_schedule=schedule, prediction_type="v_prediction", clip_sample=False
    )
    pipeline = tiny.ddpm(scheduler)
    torch.nn.init.zeros_(pipeline.unet.time_embedding.linear_2.weight)  # Random ones are jagged.
    pipeline.save_pretrained(tmp_path)

    def images(**options):
        return ready(Diffusion(model=tmp_path, **options)).make([0, 1], 0)["image"]

    expected = images(scheduler="ddim", steps=100)
    for options in ({}, {"scheduler": "unipc"}, {"scheduler": "euler"}):
        assert (images(**options) - expected).square().mean().sqrt() < 0.1 * expected.std()


def consistency():
    scheduler = diffusers.CMStochasticIterativeScheduler()
    return diffusers.ConsistencyModelPipeline(tiny.unet(), scheduler)


def score_based():
    scheduler = diffusers.ScoreSdeVeScheduler(sigma_max=0.3)
    return diffusers.ScoreSdeVePipeline(tiny.unet(), scheduler)


def learned_variance():
    scheduler = diffusers.DDPMScheduler(variance_type="learned_range")
    return tiny.ddpm(scheduler, out_channels=6, sample_size=(8, 16))


def latent():
    decoder = diffusers.VQModel(block_out_channels=(8,), norm_num_groups=4, scaling_factor=50)
    return diffusers.LDMPipeline(decoder, tiny.unet(), diffusers.DDIMScheduler(clip_sample=False))


@pytest.mark.parametrize("build", [consistency, score_based, learned_variance, latent])
def test_other_kinds_of_checkpoint_match_their_pipelines(tmp_path, build):
    pipeline = build()
    pipeline.save_pretrained(tmp_path)
    expected = images_of(pipeline, 1, generator=generators([5])[0], num_inference_steps=3)
    producer = ready(Diffusion(model=tmp_path, scheduler="checkpoint", steps=3))
    assert_same(producer.make([4, 5], 0)["image"][1:], expected)
    assert ready(Diffusion(model=tmp_path, steps=3)).make([5], 0)["image"].shape == expected.shape


def test_a_solver_that_does_not_fit_the_checkpoint_is_refused(tmp_path):
    consistency().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="Set scheduler=checkpoint"):
        ready(Diffusion(model=tmp_path, scheduler="ddim"))


@pytest.mark.parametrize("options", [{}, {"scheduler": "ddpm", "size": 7}])
def test_contract(model, options):
    producer = pickle.dumps(Diffusion(model=model, batch_size=3, steps=3, **options))
    check_producer(lambda: pickle.loads(producer), tolerance=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_batch_can_be_trained_on(model, dtype):
    batch = ready(Diffusion(model=model, steps=2, dtype=dtype)).make([9, 2], 0)
    assert batch["index"].tolist() == [9, 2]
    image = batch["image"]
    assert (image.shape, image.dtype, image.is_contiguous()) == ((2, 3, 8, 8), torch.float32, True)
    assert 0 <= image.min() < image.max() <= 1
    torch.nn.Conv2d(3, 1, 1)(image).sum().backward()


def test_seeds_and_splits_share_no_sample(model):
    images = [
        ready(Diffusion(model=model, steps=2, split=split), seed).make([0, 1, 2], 0)["image"]
        for seed, split in ((0, "train"), (1, "train"), (0, "val"))
    ]
    assert torch.pdist(torch.cat(images).flatten(1)).min() > 0.5


def test_noise_is_normal_and_uses_more_than_32_bits_of_the_seed(monkeypatch):
    monkeypatch.setattr(noise, "derive_seed", lambda seed, split, index, purpose: index << 32)
    rows = noise.draw_noise(noise.sample_generators(0, "train", range(50)), (2000,))
    assert (torch.corrcoef(rows) - torch.eye(50)).abs().max() < 0.12
    assert abs(rows.mean()) < 0.02 and abs(rows.std() - 1) < 0.02


def test_the_global_generator_is_left_alone(model):
    before = torch.get_rng_state()
    with ThreadPoolExecutor(1) as pool:
        producer = Diffusion(model=model, scheduler="ddpm", steps=2)
        pool.submit(lambda: ready(producer).make([0], 0)).result(60)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("schedule", ["linear", "scaled_linear", "squaredcos_cap_v2"])
@pytest.mark.parametrize("levels", [20, 1000])
def test_steps_fall_strictly_from_the_top_of_any_schedule(schedule, levels):
    signal = FewStepScheduler(levels, beta_schedule=schedule).alphas_cumprod.double().numpy()
    sigmas = np.sqrt(1 / signal - 1)
    for steps in (1, 2, 3, 10, 19, levels // 2, levels):
        times = place_steps(sigmas, steps)
        assert len(times) == steps and (np.diff(times) < 0).all() and times[-1] >= 0
        assert times[0] == max(np.flatnonzero(sigmas <= MAX_SIGMA)[-1], steps - 1)


@pytest.mark.parametrize("shape", [(5, 32, 32), (2, 44, 64), (3, 10, 10), (1, 4, 4)])
@pytest.mark.parametrize("bias", [True, False])
def test_winograd_gives_the_convolutions_result(shape, bias):
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Conv2d(128, 136, 3, padding=1, bias=bias),
        torch.nn.Conv2d(136, 128, 3, padding=1, padding_mode="circular"),
    )
    images = torch.randn(shape[0], 128, *shape[1:])
    with torch.inference_mode():
        expected = network(images)
        use_winograd(network)
        torch.testing.assert_close(network(images), expected, atol=2e-5, rtol=0)
    assert [type(layer) for layer in network] == [WinogradConv, torch.nn.Conv2d]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheduler": "unipcc"}, "Did you mean 'unipc'"),
        ({"scheduler": "DDIMScheduler"}, "Did you mean 'ddim'"),
        ({"dtype": "half"}, "float16"),
        ({"steps": 0}, "steps must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"size": -1}, "size must be"),
        ({"compile": "no"}, "true or false"),
        ({"model": None}, "a folder or a pipeline"),
    ],
)
def test_bad_options_are_refused_at_construction(options, message):
    with pytest.raises(UsageError, match=message):
        Diffusion(**options)


def test_bad_models_are_explained(model, tmp_path):
    def refused(message, **options):
        with pytest.raises(UsageError, match=message):
            ready(Diffusion(**options)).make([0], 0)

    refused("No model at", model=tmp_path / "absent")
    refused("no model_index.json", model=tmp_path)
    refused("only 1000 noise levels", model=model, steps=1001)
    broken = shutil.copytree(model, tmp_path / "broken")
    (broken / "unet/diffusion_pytorch_model.safetensors").write_bytes(b"cut short")
    refused("Cannot load the pipeline", model=broken)
    tiny.ddpm(num_class_embeds=3).save_pretrained(tmp_path / "labelled")
    refused("producer=class_diffusion", model=tmp_path / "labelled")
    pipeline = tiny.ddpm()
    torch.nn.init.constant_(pipeline.unet.conv_out.bias, torch.nan)
    pipeline.save_pretrained(tmp_path / "overflows")
    refused("NaN", model=tmp_path / "overflows", steps=2)


@pytest.mark.parametrize(
    ("status", "message"), [(404, "Check the name"), (401, "hf auth login"), (None, "be reached")]
)
def test_hub_failures_are_one_line(monkeypatch, status, message):
    def fail(*args, **kwargs):
        error = ConnectionError("first line\nsecond line")
        error.response = status and SimpleNamespace(status_code=status)
        raise error

    monkeypatch.setattr(huggingface_hub, "model_info", fail)
    with pytest.raises(UsageError, match=message) as caught:
        ready(Diffusion(model="nobody/no-such-model"))
    assert "\n" not in str(caught.value)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("options", "launches"),
    [
        ({}, 1),
        ({"scheduler": "ddim"}, 5),
        ({"steps": 33}, 33),
        ({"graphs": False}, 0),
        pytest.param({"compile": True}, 1, marks=pytest.mark.compiles),
    ],
)
def test_the_gpu_replays_a_graph_and_agrees_with_the_cpu(model, monkeypatch, options, launches):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(replay(self)))
    options = {"model": model, "steps": 5, "batch_size": 4} | options
    cpu, gpu = ready(Diffusion(**options | {"compile": False})), Diffusion(**options)
    ready(gpu, device=torch.device("cuda"))
    for indices in ([0, 1, 2, 3], [8, 9], [4, 5, 6, 7]):
        image = gpu.make(indices, 0)["image"]
        assert image.is_cuda
        assert_same(image.cpu(), cpu.make(indices, 0)["image"], tolerance=0.03)
    assert len(replays) == 3 * launches
