"""Generators alone in one process, beside their libraries' own loops."""

import functools
import time
from collections.abc import Iterator
from unittest import mock

import torch

from benchmarks.gpu import models
from benchmarks.gpu.parts import Bench
from benchmarks.harness import Row, alternate

OURS, STOCK, STOCK_HALF = "gensocket", "stock pipeline", "stock pipeline, float16"


def diffusion(bench: Bench) -> Iterator[Row]:
    from benchmarks.diffusion import ours, stock

    device, model, repeats = torch.device(bench.device), models.ddpm(bench), bench.repeats(3)
    steps, options = 2 if bench.rehearsal else 50, models.diffusion_options(bench)
    default = ours(device, model=model, **options)
    count = default.batch_size
    note = f"{count} images a batch; {steps} DDIM steps"
    full = stock(device, count, steps, model=model)
    rates = alternate({OURS: default, STOCK: full}, repeats)
    work = "Diffusion with its defaults, beside the stock pipeline"
    yield Row(work, "images/s", rates, STOCK, at_least=25, note=note)

    equal = ours(device, model=model, scheduler="ddim", steps=steps, batch_size=count)
    half = stock(device, count, steps, half=True, model=model)
    rates = alternate({OURS: equal, STOCK: full, STOCK_HALF: half}, repeats)
    for peer, target in ((STOCK, 2.5), (STOCK_HALF, 1.5)):
        work = f"Diffusion at equal solver and steps, beside the {peer}"
        yield Row(work, "images/s", {OURS: rates[OURS], peer: rates[peer]}, peer, target, note=note)


def tuning(bench: Bench) -> Iterator[Row]:
    """The default diffusion producer, with one of its choices made each way."""
    from benchmarks.diffusion import ours
    from gensocket.producers._diffusion import group_norm

    device, repeats = torch.device(bench.device), bench.repeats(5)
    options = {"model": models.ddpm(bench), **models.diffusion_options(bench)}
    with mock.patch.object(group_norm, "keep_channels_last"):
        plain = ours(device, **options)
    rates = alternate({"channels_last": ours(device, **options), "NCHW": plain}, repeats)
    note = "In channels_last with our GroupNorm, and in NCHW with torch's"
    yield Row("The UNet's memory layout", "images/s", rates, "NCHW", note=note)

    eager = ours(device, graphs=False, **options)
    rates = alternate({"with": plain, "without": eager}, repeats)
    yield Row("Diffusion's CUDA graphs", "images/s", rates, "without", note="Both in NCHW")


def image_stages(bench: Bench) -> Iterator[Row]:
    from benchmarks import hardness, publish, selection, variations

    device, repeats = torch.device(bench.device), bench.repeats(5)
    options = {"batch_size": 1} if bench.rehearsal else {}
    yield variations.cost(device, repeats, models.ddpm(bench), **options)
    yield selection.cost(*((64, 4) if bench.rehearsal else (256, 224)), device, repeats)
    small = (
        {"width": 32, "learner_width": 2, "batch_size": 1, "steps": 2} if bench.rehearsal else {}
    )
    yield hardness.cost(device, bench.repeats(3), **small)
    yield publish.cost(*((2, 8) if bench.rehearsal else (24, 1024)), device, repeats)


def language_model(bench: Bench) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM

    from gensocket.producers._models.checkpoint import dtype_for
    from gensocket.producers.language_model import LanguageModel

    device, folder = torch.device(bench.device), models.gpt2(bench)
    count, length = (2, 4) if bench.rehearsal else (16, 64)
    producer = LanguageModel(model=folder, batch_size=count, length=length)
    producer.setup(device, 0)
    model = AutoModelForCausalLM.from_pretrained(folder).to(device, dtype_for("auto", device))
    start = torch.zeros(count, 1, dtype=torch.int64, device=device)
    options = {"do_sample": True, "top_k": 50, "min_length": length, "max_length": length}
    options |= {"attention_mask": torch.ones_like(start), "pad_token_id": 0}
    makers = {
        OURS: lambda: producer.make(list(range(count)), 0)["input_ids"],
        "`generate`": lambda: model.generate(start, **options),
    }

    def rate(name: str) -> float:
        began = time.perf_counter()
        return makers[name]()[:, 1:].cpu().numel() / (time.perf_counter() - began)

    contenders = {name: functools.partial(rate, name) for name in makers}
    alternate(contenders, 1)
    note = f"{count} samples of {length} tokens"
    rates = alternate(contenders, bench.repeats(5))
    yield Row("`language_model` on distilgpt2", "tokens/s", rates, "`generate`", note=note)
