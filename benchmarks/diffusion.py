"""`producer=diffusion` beside the stock diffusers pipeline, at the same batch size and noise.

A stock batch takes most of a minute, within which a shared machine's speed can halve. So it is
paused at every tenth step, off its clock, while ours make a batch.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from diffusers import DDIMPipeline

from benchmarks.harness import Row, alternate
from gensocket.producers._diffusion.base import has_bfloat16
from gensocket.producers._diffusion.noise import sample_generators
from gensocket.producers.diffusion import Diffusion

MODEL = "google/ddpm-cifar10-32"
SEED, SPLIT = 0, "benchmark"
CPU = torch.device("cpu")
OURS, OURS_FULL, STOCK = "gensocket", "gensocket, float32", "stock pipeline"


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


def run(repeats: int) -> list[Row]:
    defaults = {OURS_FULL: ours(CPU, dtype="float32")}
    if has_bfloat16():
        defaults[OURS] = ours(CPU)
    count = defaults[OURS_FULL].batch_size
    interleaved = Interleaved(defaults, count)
    runs = [interleaved() for _ in range(repeats)]
    rows = []
    for name, options, target in ((OURS, "its defaults", 17), (OURS_FULL, "`dtype=float32`", 10)):
        work = f"Diffusion with {options}, beside 50 DDIM steps"
        rates = {key: [run[key] for run in runs] for key in (name, STOCK) if name in defaults}
        note = "" if rates else "This CPU has no bfloat16"
        rows.append(Row(work, "images/s", rates, against=STOCK, at_least=target, note=note))

    contenders = {OURS: ours(CPU, scheduler="ddim", steps=5), STOCK: stock(CPU, count, 5)}
    rates, note = alternate(contenders, 2 * repeats), "5 DDIM steps in float32"
    rows.append(Row("Diffusion at equal solver and steps", "images/s", rates, STOCK, note=note))
    return rows
