"""Four trainers on one producer, beside four that each run it."""

import dataclasses
import shutil
from collections.abc import Iterator

from benchmarks import encode, sweep
from benchmarks.gpu import models, mps
from benchmarks.gpu.parts import NOT_RUN, Bench, Verdict
from benchmarks.harness import Row

_WORK = "Four trainers on one diffusion producer"


def _sweep(bench: Bench, work: str) -> Row:
    options = {"model": models.apart(models.ddpm, bench), **models.diffusion_options(bench)}
    steps = 2 if bench.rehearsal else 20
    keys = [f"producer.{key}={value!r}" for key, value in options.items()]
    jobs = sweep.Sweep(["producer=diffusion", *keys, f"max_steps={steps}"], sweep.DIMMING)
    # One repeat: the shared server would exit while the other side runs, and start again.
    rate, _ = sweep.compare(work, jobs, bench.device, 3, repeats=1)
    return dataclasses.replace(rate, note=f"Two small CNNs and two MLPs, {steps} steps")


def without_mps(bench: Bench) -> Iterator[Row]:
    yield _sweep(bench, f"{_WORK}, without MPS")


def with_mps(bench: Bench) -> Iterator[Row | Verdict]:
    if bench.rehearsal:
        yield Verdict(NOT_RUN, "MPS needs a GPU")
    elif not shutil.which(mps.CONTROL):
        yield Verdict(NOT_RUN, f"{mps.CONTROL} is not installed")
    else:
        with mps.daemon(bench.scratch / "mps") as is_up:
            if not is_up:
                yield Verdict(NOT_RUN, "the MPS daemon would not start")
                return
            row = _sweep(bench, f"{_WORK}, under MPS")
            yield row if mps.was_used() else Verdict(NOT_RUN, "no process connected to MPS")


def probes(bench: Bench) -> Iterator[Row]:
    batch_size, steps = (1, 1) if bench.rehearsal else (128, 30)
    job = encode.Job(models.apart(models.dinov2, bench), bench.device, batch_size, steps)
    yield encode.compare(job, bench.repeats(3))
