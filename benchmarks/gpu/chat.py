"""`chat` alone in one process, beside transformers' `generate`."""

from collections.abc import Iterator

import torch

from benchmarks.gpu import models
from benchmarks.gpu.parts import Bench
from benchmarks.harness import Row


def run(bench: Bench) -> Iterator[Row]:
    from benchmarks.chat import local

    count, most = (2, 4) if bench.rehearsal else (32, 32)
    prompts = [" ".join(f"w{n + word}" for word in range(4 + n % 16)) for n in range(count)]
    options = {"model": models.smollm(bench), "prompts": prompts, "max_new_tokens": most}
    row = local(torch.device(bench.device), 1 + bench.repeats(3), **options)
    row.figures = {name: rates[1:] for name, rates in row.figures.items()}  # The first warmed up.
    yield row
