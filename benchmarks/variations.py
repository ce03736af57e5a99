"""`image_to_image` at a strength of 0.3, beside a whole trajectory of the same scheduler."""

from typing import Any

import torch

from benchmarks.diffusion import CPU, MODEL, Contender, ours
from benchmarks.harness import Row, alternate
from benchmarks.selection import Ready
from gensocket.producers.image_to_image import ImageToImage

WHOLE = "whole trajectory"


def cost(
    device: torch.device, repeats: int, model: str = MODEL, others: Any = None, **options: Any
) -> Row:
    whole = ours(device, model, steps=10, **options)
    indices = list(range(whole.batch_size))
    stage = ImageToImage(source=Ready(len(indices), 32, device), model=model, strength=0.3)
    stage.setup(device, 0)
    varied = Contender(lambda: stage.make(indices, 0)["image"], len(indices))
    varied()
    rates = {"gensocket": varied, WHOLE: whole, **(others or {})}
    times = {name: [1e3 / n for n in each] for name, each in alternate(rates, repeats).items()}
    note = f"{len(indices)} images a batch; 3 of 10 steps"
    return Row("`image_to_image` at `strength=0.3`", "ms an image", times, WHOLE, None, 0.5, note)


def run(repeats: int) -> list[Row]:
    return [cost(CPU, repeats, others={"`diffusion` with its fitted solver": ours(CPU)})]
