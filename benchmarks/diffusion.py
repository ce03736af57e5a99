"""`producer=diffusion` beside the stock diffusers pipeline, at the same batch size and noise.

Error is the RMS pixel difference, on images in [0, 1], from 150 steps of DPM-Solver++ with Karras
sigmas and no clipping. That solver is neither contender's.

A stock batch takes most of a minute, within which a shared machine's speed can halve. So it is
paused at every tenth step, off its clock, while ours make a batch.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import DDIMPipeline, DDPMPipeline, DPMSolverMultistepScheduler

from benchmarks.harness import Row, alternate
from gensocket.producers._diffusion.noise import sample_generators
from gensocket.producers._diffusion.winograd import use_winograd
from gensocket.producers.diffusion import Diffusion

MODEL = "google/ddpm-cifar10-32"
SEED, SPLIT = 0, "benchmark"
CPU = torch.device("cpu")
OURS, OURS_HALF, STOCK = "gensocket", "gensocket, bfloat16", "stock pipeline"


class Contender:
    """Measures images per second, and keeps the last images."""

    def __init__(self, make: Callable[[], torch.Tensor], batch_size: int) -> None:
        self._make, self.batch_size = make, batch_size
        self.images = torch.empty(0)

    def __call__(self) -> float:
        start = time.perf_counter()
        self.images = self._make()
        self.images.sum().item()  # Waits for a GPU.
        return len(self.images) / (time.perf_counter() - start)


class Interleaved:
    """Times the stock pipeline's 50 steps, and `others` between those steps."""

    def __init__(self, others: dict[str, Contender], count: int) -> None:
        self._others, self._steps = others, itertools.count(5)
        self._rates: dict[str, list[float]] = {}
        self._paused = 0.0
        self.stock = stock(CPU, count, 50, each_step=self._step)

    def __call__(self) -> dict[str, float]:
        self._rates, self._paused = {name: [] for name in self._others}, 0.0
        count = self.stock.batch_size
        seconds = count / self.stock() - self._paused
        rates = {name: statistics.harmonic_mean(each) for name, each in self._rates.items()}
        return rates | {STOCK: count / seconds}

    def _step(self) -> None:
        if next(self._steps) % 10 == 0:
            start = time.perf_counter()
            for name, contender in self._others.items():
                self._rates[name].append(contender())
            self._paused += time.perf_counter() - start


def ours(device: torch.device, model: str = MODEL, **options: Any) -> Contender:
    producer = Diffusion(model=model, split=SPLIT, **options)
    producer.setup(device, SEED)
    indices = list(range(producer.batch_size))
    producer.make(indices, 0)
    return Contender(lambda: producer.make(indices, 0)["image"], len(indices))


def pipeline_images(pipeline: Any, count: int, steps: int) -> torch.Tensor:
    pipeline.set_progress_bar_config(disable=True)
    # On a GPU the stock pipeline is timed with its own noise, which it draws there.
    noise = sample_generators(SEED, SPLIT, range(count)) if pipeline.device == CPU else None
    images = pipeline(count, generator=noise, num_inference_steps=steps, output_type="np").images
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def stock(
    device: torch.device,
    count: int,
    steps: int,
    half: bool = False,
    model: str = MODEL,
    each_step: Callable[[], None] | None = None,
) -> Contender:
    pipeline = DDIMPipeline.from_pretrained(model).to(device, torch.float16 if half else None)
    pipeline_images(pipeline, count, 1)
    if each_step:
        pipeline.unet.register_forward_hook(lambda *_: each_step())
    return Contender(lambda: pipeline_images(pipeline, count, steps), count)


def converged(count: int) -> torch.Tensor:
    pipeline = DDPMPipeline.from_pretrained(MODEL)
    config = pipeline.scheduler.config
    pipeline.scheduler = DPMSolverMultistepScheduler.from_config(config, use_karras_sigmas=True)
    use_winograd(pipeline.unet)  # The same sums, sooner.
    return pipeline_images(pipeline, count, 150)


def has_bfloat16() -> bool:
    """Without these instructions torch emulates it, more slowly than float32."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)


def run(repeats: int) -> list[Row]:
    default = ours(CPU)
    count = default.batch_size
    defaults = {OURS: default}
    if has_bfloat16():
        defaults[OURS_HALF] = ours(CPU, dtype="bfloat16")
    equal = {OURS: ours(CPU, scheduler="ddim", steps=5), STOCK: stock(CPU, count, 5)}
    interleaved = Interleaved(defaults, count)
    runs = [interleaved() for _ in range(repeats)]
    rates = {name: [run[name] for run in runs] for name in runs[0]}
    equal_rates = alternate(equal, 3 * repeats)
    reference = converged(count)
    errors = {
        name: [(contender.images - reference).square().mean().sqrt().item()]
        for name, contender in (defaults | {STOCK: interleaved.stock}).items()
    }
    rows = []
    for name, options, target in ((OURS, "its defaults", 9), (OURS_HALF, "`dtype=bfloat16`", 12)):
        work = f"Diffusion with {options}, beside 50 DDIM steps"
        pair = (name, STOCK) if name in rates else ()
        note = f"{count} images, against 150 steps of DPM-Solver++ from the same noise"
        rows += [
            Row(
                work,
                "images/s",
                {key: rates[key] for key in pair},
                against=STOCK,
                at_least=target,
                note="" if pair else "This CPU has no bfloat16",
            ),
            Row(
                f"{work}: error",
                "RMS",
                {key: errors[key] for key in pair},
                against=STOCK,
                at_most=1,
                note=note if pair else "",
            ),
        ]
    work = "Diffusion at equal solver and steps"
    return [*rows, Row(work, "images/s", equal_rates, against=STOCK, note="5 DDIM steps")]
