"""How often a batch makes the host wait for the device. Each wait leaves a GPU idle."""

import contextlib
import warnings

import pytest
import tiny_pipelines
import torch
from host_syncs import DEVICE, host_syncs
from toy_producers import running

from gensocket.producers._stages.augment import shifted
from gensocket.producers._tensors import upload
from gensocket.producers.class_diffusion import ClassDiffusion
from gensocket.producers.diffusion import Diffusion
from gensocket.producers.encode import Encode
from gensocket.producers.language_model import LanguageModel
from gensocket.producers.mix import Mix
from gensocket.producers.shapes import Shapes

MOST = 4


def diffusion(folder):
    tiny_pipelines.ddpm().save_pretrained(folder)
    return Diffusion(model=folder, batch_size=2)


def class_diffusion(folder):
    tiny_pipelines.save_dit(folder)
    return ClassDiffusion(model=folder, batch_size=2, steps=6)


def steered_diffusion(folder):
    tiny_pipelines.save_dit(folder)
    learner = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2))
    return ClassDiffusion(model=folder, batch_size=1, steps=5, learner=learner)


def language_model(folder, family="gpt2"):
    import tiny_transformers

    tiny_transformers.save_with_words(getattr(tiny_transformers, family)(pad_token_id=0), folder)
    return LanguageModel(model=folder, length=12, prompts=["a", "b c"], top_p=0.9, text=True)


def rotary_language_model(folder):
    return language_model(folder, "llama")


def encode(folder):
    import tiny_transformers

    tiny_transformers.save_with_processor(tiny_transformers.vit(), folder)
    return Encode(source=Shapes(resolution=16), model=folder)


def mix(folder):
    return Mix(sources={name: Shapes(pixels="uint8") for name in "ab"})


PRODUCERS = [diffusion, class_diffusion, language_model, rotary_language_model, encode, mix]
PRODUCERS += [steered_diffusion]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (lambda x: x.sum().item(), {"read": 1}),
        (lambda x: bool(x.any()) or float(x[0, 0]), {"read": 2}),
        (lambda x: x[x > 0], {"read": 1}),
        (lambda x: x.nonzero(), {"read": 1}),
        (lambda x: torch.linalg.solve(x, x), {"read": 1}),
        (lambda x: (x.tolist(), x.cpu(), torch.empty(2, 2).copy_(x)), {"download": 3}),
        (lambda x: (torch.ones(2).to(DEVICE), x.copy_(torch.ones(2))), {"upload": 2}),
        (lambda x: (torch.tensor([1], device=DEVICE), x.new_tensor(1)), {"upload": 2}),
        (lambda x: (x[[0, 1]], x[:, torch.arange(2)]), {"upload": 2}),
        (lambda x: (x @ x + upload([1.0, 2.0], DEVICE))[0] * torch.ones(2).sum().item(), {}),
    ],
)
def test_the_counter_sees_each_kind_of_wait(code, expected, mode):
    with mode():
        matrix = torch.ones(2, 2, device=DEVICE)
        with host_syncs() as waits:
            code(matrix)
    assert waits == expected


def test_the_counter_sees_the_waits_inside_a_model():
    import tiny_transformers

    model = tiny_transformers.gpt2().eval().to(DEVICE)
    tokens = torch.ones(2, 3, dtype=torch.int64, device=DEVICE)
    with host_syncs() as waits:
        model(tokens, attention_mask=torch.ones_like(tokens))
    assert waits["read"] >= 1


@pytest.mark.parametrize("build", PRODUCERS)
def test_a_batch_waits_only_a_few_times(build, tmp_path):
    with host_syncs() as waits, running(build(tmp_path), device=DEVICE) as batches:
        waits.clear()
        batch = next(batches)
        assert waits.total() <= MOST, waits
    assert batch["index"].device == DEVICE


def test_augmenting_never_waits():
    with host_syncs() as waits:
        shifted([torch.empty(2, 3, 8, 8, dtype=torch.uint8, device=DEVICE)], 0.25, flip=True)
    assert not waits


@pytest.mark.cuda
@pytest.mark.parametrize("build", PRODUCERS)
def test_a_real_gpu_waits_as_seldom(build, tmp_path):
    with running(build(tmp_path), device=torch.device("cuda")) as batches:
        next(batches)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                next(batches)["index"].cpu()  # One wait that must be seen.
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [one for one in caught if "synchronizing CUDA operation" in str(one.message)]
    assert 1 <= len(waits) <= MOST + 1, [f"{one.filename}:{one.lineno}" for one in waits]
