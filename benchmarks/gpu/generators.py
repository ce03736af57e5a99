"""Generators alone in one process, beside their libraries' own loops."""

import functools
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from benchmarks.gpu import models
from benchmarks.gpu.parts import FAILED, Bench, Verdict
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


def tuning(bench: Bench) -> Iterator[Row | Verdict]:
    """The default diffusion producer, with one of its choices made each way."""
    from benchmarks.diffusion import ours
    from gensocket.producers._diffusion import base, sampler

    device, repeats = torch.device(bench.device), bench.repeats(5)
    options = {"model": models.ddpm(bench), **models.diffusion_options(bench)}
    layouts = {}
    for name, layout in (("channels_last", torch.channels_last), ("NCHW", torch.contiguous_format)):
        with mock.patch.object(base, "memory_format", return_value=layout) as asked:
            layouts[name] = ours(device, **options)
        asked.assert_called()
    chosen = "channels_last" if base.memory_format(device) == torch.channels_last else "NCHW"
    rates = alternate(layouts, repeats)
    yield Row("The UNet's memory layout", "images/s", rates, "NCHW", note=f"{chosen} is in use")

    with mock.patch.object(sampler, "graphed", side_effect=lambda run, *_, **__: run):
        eager = ours(device, **options)
    # A failed capture is only a warning, and would leave two eager contenders.
    if not bench.rehearsal and (_replays(eager) or not _replays(layouts[chosen])):
        yield Verdict(FAILED, "CUDA graphs were not on in one contender and off in the other")
        return
    rates = alternate({"with": layouts[chosen], "without": eager}, repeats)
    yield Row("Diffusion's CUDA graphs", "images/s", rates, "without")


def _replays(contender: Callable[[], float]) -> bool:
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        contender()
    return replay.called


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
