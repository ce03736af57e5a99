"""What `select` itself costs, with a source and a score that cost nothing."""

import itertools
import time
from collections.abc import Callable

import torch

from benchmarks.harness import Row, alternate
from gensocket import Producer
from gensocket.producers.select import Select

PEER = "`index_select`"


class Ready(Producer):
    def __init__(self, count: int, side: int, device: torch.device) -> None:
        self.batch_size = count
        self.batch = {
            "image": torch.rand(count, 3, side, side, device=device),
            "label": torch.randperm(count, device=device),
        }

    def make(self, indices: list[int], epoch: int) -> dict[str, torch.Tensor]:
        return self.batch


def cost(count: int, side: int, device: torch.device, repeats: int, calls: int = 20) -> Row:
    source = Ready(count, side, device)
    select = Select(source=source, score=lambda batch: batch["label"], keep=0.25)
    select.setup(device, 0)
    batches = select.batches(0)
    images, rows = source.batch["image"], source.batch["label"]

    def milliseconds(step: Callable[[], torch.Tensor], each: int) -> float:
        began = time.perf_counter()
        for _ in itertools.repeat(None, calls * 4 // each):
            last = step()
        last[0, 0, 0, 0].item()  # Waits for a GPU.
        return (time.perf_counter() - began) / (calls * 4) * 1e3

    contenders = {
        "gensocket": lambda: milliseconds(lambda: next(batches)["image"], 4),
        PEER: lambda: milliseconds(lambda: images.index_select(0, rows), 1),
    }
    alternate(contenders, 1)
    work = f"`select` with `keep=0.25`, on {count} images of {side}×{side}"
    return Row(work, "ms a source batch", alternate(contenders, repeats), PEER, at_most=3)


def run(repeats: int) -> list[Row]:
    sizes = (64, 224), (256, 32), (64, 32)
    return [cost(count, side, torch.device("cpu"), repeats) for count, side in sizes]
