"""`share` on the ImageNet recipe: runs that start apart, distributed jobs, and one run alone.

Every run is a process of its own, with a worker for each core, whose step reads every pixel.

- Three runs start `APART` seconds apart, and each reads for `SECONDS` from the moment that it
  begins to build its loader. Unshared runs already keep the cores busy while only one of them is
  there, so over the whole time free sharing would give 3 * 60 / 70 = 2.57 times their images, and
  3 times while all three run. Both are reported, and the step's share of the CPU time.
- Two 2-rank jobs read `JOB_EPOCHS` epochs, with an all-reduce in each step. The second starts when
  the first is halfway through its first epoch. Every image that is opened is counted, against the
  images that one job receives, which are those that its plain DataLoader would open.
- One run alone takes turns with its plain DataLoader (see benchmarks.turns). Its first batch is
  timed in a new interpreter, from after torch's import, so gensocket's own imports count. Both
  list as many files as ImageNet has, since the data check looks at that list.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms

from benchmarks.harness import Row, alternate
from benchmarks.jpegs import write_jpegs
from benchmarks.processes import CONTEXT, DEADLINE, cpu_seconds, for_ever, started
from benchmarks.turns import Contender, take_turns

NAME = "benchmark-share"
FILES, BATCH_SIZE = 256, 64
RUNS, SECONDS, APART, EPOCH = 3, 60.0, 5.0, 8192
JOB_EPOCHS, JOB_EPOCH = 4, 2048
ALONE_SECONDS, WARM_UP, IMAGENET = 10.0, 8, 1_281_167


@dataclass
class _Log:
    began: float
    steps: list[float]
    """When each step ended."""
    step_cpu: float
    other_cpu: float


def run(repeats: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder), FILES)
        return _run_rows(folder, repeats) + _job_rows(folder, repeats) + _lone_rows(folder, repeats)


def _run_rows(folder: str, repeats: int) -> list[Row]:
    pairs = [(_runs(folder, True), _runs(folder, False)) for _ in range(repeats)]
    sides = dict(zip(("gensocket", "unshared"), zip(*pairs, strict=True), strict=True))
    work = f"{RUNS} runs of {SECONDS:g} s, started {APART:g} s apart"
    rows = []
    for when, margin in (("first start to last end", 0), ("while all run", (RUNS - 1) * APART)):
        rates = {side: [_rate(logs, margin) for logs in each] for side, each in sides.items()}
        rows.append(Row(f"{work}: {when}", "images/s in all", rates, "unshared", 2.5))
    costs: dict[str, list[float]] = {"the step": [], "the loading": []}
    for logs in sides["unshared"]:
        batches = sum(len(log.steps) for log in logs)
        costs["the step"].append(1000 * sum(log.step_cpu for log in logs) / batches)
        costs["the loading"].append(1000 * sum(log.other_cpu for log in logs) / batches)
    return [*rows, Row("Their step", "CPU-ms a batch", costs, "the loading", at_most=0.05)]


def _job_rows(folder: str, repeats: int) -> list[Row]:
    loaded, received = zip(*(_jobs(folder) for _ in range(repeats)), strict=True)
    work = f"Two 2-rank jobs of {JOB_EPOCHS} epochs, started half an epoch apart"
    figures = {"gensocket": list(loaded), "one job": list(received)}
    return [Row(work, "images loaded", figures, "one job", at_most=1.3)]


def _lone_rows(folder: str, repeats: int) -> list[Row]:
    plain = "its plain DataLoader"
    sides = {"gensocket": True, plain: False}
    contenders = {
        side: Contender(partial(_loader, folder, IMAGENET, shared), step=_step)
        for side, shared in sides.items()
    }
    turns = [take_turns(contenders, ALONE_SECONDS, WARM_UP) for _ in range(repeats)]
    rates = {side: [BATCH_SIZE * turn[side].rate for turn in turns] for side in sides}
    firsts = alternate({side: partial(_first, folder, sides[side]) for side in sides}, repeats)
    delays = [ours - theirs for ours, theirs in zip(*firsts.values(), strict=True)]
    late = {"later by": delays, "allowed": [1.0] * repeats}
    return [
        Row("One run alone", "images/s", rates, plain, 0.97),
        Row("One run alone: its first batch", "s", firsts),
        Row("One run alone: the first batch's delay", "s", late, "allowed", at_most=1),
    ]


def _loader(folder: str, size: int, shared: bool, tally: str | None = None) -> Any:
    recipe = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    images = datasets.ImageFolder(folder, recipe)
    images.samples = images.imgs = (images.samples * (size // len(images) + 1))[:size]
    images.targets = [label for _, label in images.samples]
    if tally is not None:
        images.loader = partial(_open_and_count, tally)
    sampler: Any = DistributedSampler(images) if dist.is_initialized() else None
    workers = len(os.sched_getaffinity(0))
    loader = DataLoader(images, BATCH_SIZE, sampler is None, sampler, num_workers=workers)
    if not shared:
        return loader
    import gensocket  # Here, to be on the first batch's clock.

    return gensocket.share(loader, name=NAME)


def _open_and_count(tally: str, path: str) -> Any:
    with open(tally, "ab") as file:
        file.write(b".")
    return datasets.folder.pil_loader(path)


def _step(batch: Any) -> torch.Tensor:
    return batch[0].sum()


def _runs(folder: str, shared: bool) -> list[_Log]:
    imported, results = CONTEXT.Barrier(RUNS), CONTEXT.Queue()
    with contextlib.ExitStack() as stack:
        for number in range(RUNS):
            arguments = folder, EPOCH, shared, number * APART, SECONDS, imported, results
            stack.enter_context(started(_one_run, *arguments))
        return [results.get(timeout=SECONDS + DEADLINE) for _ in range(RUNS)]


def _one_run(
    folder: str, size: int, shared: bool, delay: float, seconds: float, imported: Any, results: Any
) -> None:
    imported.wait(DEADLINE)
    time.sleep(delay)
    log = _Log(time.monotonic(), [], 0, -cpu_seconds(psutil.Process()))
    for batch in for_ever(_loader(folder, size, shared)):
        before = time.thread_time()
        _step(batch)
        log.step_cpu += time.thread_time() - before
        if (now := time.monotonic()) > log.began + seconds:
            log.other_cpu += cpu_seconds(psutil.Process()) - log.step_cpu
            break
        log.steps.append(now)
    results.put(log)


def _rate(logs: list[_Log], margin: float) -> float:
    """Images a second in all runs, leaving out `margin` seconds at each end."""
    start = min(log.began for log in logs) + margin
    end = max(log.began for log in logs) + SECONDS - margin
    return BATCH_SIZE * sum(start < at <= end for log in logs for at in log.steps) / (end - start)


def _jobs(folder: str) -> tuple[float, float]:
    """The images that both jobs opened, and those that each received."""
    imported, halfway, results = CONTEXT.Barrier(4), CONTEXT.Event(), CONTEXT.Queue()
    with tempfile.TemporaryDirectory() as own, contextlib.ExitStack() as stack:
        for job, rank in ((0, 0), (0, 1), (1, 0), (1, 1)):
            arguments = folder, own, job, rank, JOB_EPOCH, JOB_EPOCHS, imported, halfway, results
            stack.enter_context(started(_one_rank, *arguments))
        received = [results.get(timeout=JOB_EPOCHS * DEADLINE) for _ in range(4)]
        if received != [JOB_EPOCHS * JOB_EPOCH // 2] * 4:
            raise RuntimeError(f"The ranks received {received} images, which is not every epoch.")
        return Path(own, "tally").stat().st_size, sum(received) / 2


def _one_rank(
    folder: str, own: str, job: int, rank: int, size: int, epochs: int, *signals: Any
) -> None:
    imported, halfway, results = signals
    imported.wait(DEADLINE)
    if job and not halfway.wait(DEADLINE):
        raise TimeoutError(f"The first job read no half epoch in {DEADLINE} s.")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{own}/store-{job}", rank=rank, world_size=2)
    loader, received = _loader(folder, size, True, f"{own}/tally"), 0
    for epoch in range(epochs):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            dist.all_reduce(_step(batch))
            received += len(batch[0])
            if 2 * received >= len(loader.sampler):
                halfway.set()
    dist.destroy_process_group()
    results.put(received)


def _first(folder: str, shared: bool) -> float:
    command = [sys.executable, "-m", "benchmarks.share", folder, *["shared"] * shared]
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[1], timeout=DEADLINE))


if __name__ == "__main__":  # The interpreter that `_first` starts.
    began = time.monotonic()
    for _ in _loader(sys.argv[1], IMAGENET, shared=sys.argv[2:] == ["shared"]):
        print(time.monotonic() - began)
        break
