"""`share` on the ImageNet recipe: runs that start apart, and a run that shares nothing.

Every run is a process of its own, with a worker for each core, whose step reads every pixel.

- Three runs start `APART` seconds apart, and each reads for `SECONDS` from the moment that it
  begins to build its loader. They have one `torch.manual_seed`, or `seed=` and different models.
  Unshared runs keep the cores busy while only one of them is there, and a run that starts late
  reads alone what came before, so rates are given for the whole time and for while all three run.
- With `late_join=True`, a second run starts when the first is halfway through its first epoch.
  Every image that is opened is counted, against those that one run receives.
- One run takes turns with its plain DataLoader (see benchmarks.turns), and so does a pair of runs
  with different seeds. The first batch is timed in a new interpreter, from after torch's import, so
  gensocket's own imports count. All list as many files as ImageNet has.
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

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.harness import Row, alternate
from benchmarks.jpegs import write_jpegs
from benchmarks.processes import CONTEXT, DEADLINE, for_ever, started
from benchmarks.turns import Contender, take_turns

FILES, BATCH_SIZE = 256, 64
RUNS, SECONDS, APART, EPOCH = 3, 60.0, 5.0, 8192
LATE_EPOCHS, LATE_EPOCH = 4, 2048
ALONE_SECONDS, WARM_UP, IMAGENET = 10.0, 8, 1_281_167
WAYS: dict[str, Any] = {
    "one manual_seed": {},
    "seed=0, other models": {"seed": 0},
    "unshared": None,
}


@dataclass
class _Log:
    began: float
    steps: list[float]
    """When each step ended."""


def run(repeats: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder), FILES)
        return (
            _run_rows(folder, repeats) + _late_rows(folder, repeats) + _lone_rows(folder, repeats)
        )


def _run_rows(folder: str, repeats: int) -> list[Row]:
    logs = [{way: _runs(folder, options) for way, options in WAYS.items()} for _ in range(repeats)]
    rows = []
    for way in list(WAYS)[:-1]:
        for when, margin in (("first start to last end", 0), ("while all run", (RUNS - 1) * APART)):
            sides = {"gensocket": way, "unshared": "unshared"}
            rates = {side: [_rate(one[key], margin) for one in logs] for side, key in sides.items()}
            work = f"{RUNS} runs of {SECONDS:g} s, {APART:g} s apart, {way}: {when}"
            rows.append(Row(work, "images/s in all", rates, "unshared", 3))
    return rows


def _late_rows(folder: str, repeats: int) -> list[Row]:
    work = f"`late_join=True`: two runs of {LATE_EPOCHS} epochs, half an epoch apart"
    figures = {
        "gensocket": [_late_loads(folder) for _ in range(repeats)],
        "one run": [float(LATE_EPOCHS * LATE_EPOCH)] * repeats,
    }
    return [Row(work, "images loaded", figures, "one run", at_most=1.3)]


def _lone_rows(folder: str, repeats: int) -> list[Row]:
    plain = "its plain DataLoader"
    sides: dict[str, Any] = {"gensocket": {}, plain: None}
    rows = []
    for work, runs in (("One run alone", 1), ("A run beside one with another seed", 2)):
        contenders = {
            side: Contender(partial(_own_seed, folder, options), runs, step=_step)
            for side, options in sides.items()
        }
        turns = [take_turns(contenders, ALONE_SECONDS, WARM_UP) for _ in range(repeats)]
        rates = {side: [BATCH_SIZE * turn[side].rate for turn in turns] for side in sides}
        rows.append(Row(work, "images/s", rates, plain, 0.98))
    firsts = alternate({side: partial(_first, folder, side != plain) for side in sides}, repeats)
    delays = [ours - theirs for ours, theirs in zip(*firsts.values(), strict=True)]
    late = {"later by": delays, "allowed": [0.5] * repeats}
    return [*rows, Row("One run alone: the first batch's delay", "s", late, "allowed", at_most=1)]


def _own_seed(folder: str, options: dict[str, Any] | None) -> Any:
    torch.manual_seed(os.getpid())
    return _loader(folder, IMAGENET, options)


def _loader(folder: str, size: int, options: dict[str, Any] | None, tally: str = "") -> Any:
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
    if tally:
        images.loader = partial(_open_and_count, tally)
    loader = DataLoader(images, BATCH_SIZE, True, num_workers=len(os.sched_getaffinity(0)))
    if options is None:
        return loader
    import gensocket  # Here, to be on the first batch's clock.

    return gensocket.share(loader, **options)


def _open_and_count(tally: str, path: str) -> Any:
    with open(tally, "ab") as file:
        file.write(b".")
    return datasets.folder.pil_loader(path)


def _step(batch: Any) -> torch.Tensor:
    return batch[0].sum()


def _runs(folder: str, options: dict[str, Any] | None) -> list[_Log]:
    imported, results = CONTEXT.Barrier(RUNS), CONTEXT.Queue()
    with contextlib.ExitStack() as stack:
        for number in range(RUNS):
            arguments = folder, options, number, SECONDS, imported, results
            stack.enter_context(started(_one_run, *arguments))
        return [results.get(timeout=SECONDS + DEADLINE) for _ in range(RUNS)]


def _one_run(
    folder: str, options: Any, number: int, seconds: float, imported: Any, results: Any
) -> None:
    imported.wait(DEADLINE)
    time.sleep(number * APART)
    log = _Log(time.monotonic(), [])
    torch.manual_seed(0)
    torch.nn.Linear(1 + number * bool(options), 1)
    for batch in for_ever(_loader(folder, EPOCH, options)):
        _step(batch)
        if (now := time.monotonic()) > log.began + seconds:
            break
        log.steps.append(now)
    results.put(log)


def _rate(logs: list[_Log], margin: float) -> float:
    """Images a second in all runs, leaving out `margin` seconds at each end."""
    start = min(log.began for log in logs) + margin
    end = max(log.began for log in logs) + SECONDS - margin
    return BATCH_SIZE * sum(start < at <= end for log in logs for at in log.steps) / (end - start)


def _late_loads(folder: str) -> float:
    imported, halfway, results = CONTEXT.Barrier(2), CONTEXT.Event(), CONTEXT.Queue()
    with tempfile.TemporaryDirectory() as own, contextlib.ExitStack() as stack:
        for is_late in (False, True):
            arguments = folder, f"{own}/tally", is_late, imported, halfway, results
            stack.enter_context(started(_late_run, *arguments))
        received = [results.get(timeout=LATE_EPOCHS * DEADLINE) for _ in range(2)]
        if received != [LATE_EPOCHS * LATE_EPOCH] * 2:
            raise RuntimeError(f"The runs received {received} images, which is not every epoch.")
        return Path(own, "tally").stat().st_size


def _late_run(folder: str, tally: str, is_late: bool, *signals: Any) -> None:
    imported, halfway, results = signals
    imported.wait(DEADLINE)
    if is_late and not halfway.wait(DEADLINE):
        raise TimeoutError(f"The first run read no half epoch in {DEADLINE} s.")
    loader, received = _loader(folder, LATE_EPOCH, {"late_join": True}, tally), 0
    for _ in range(LATE_EPOCHS):
        for batch in loader:
            _step(batch)
            received += len(batch[0])
            if 2 * received >= LATE_EPOCH:
                halfway.set()
    results.put(received)


def _first(folder: str, shared: bool) -> float:
    command = [sys.executable, "-m", "benchmarks.share", folder, *["shared"] * shared]
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[1], timeout=DEADLINE))


if __name__ == "__main__":  # The interpreter that `_first` starts.
    began = time.monotonic()
    for _ in _loader(sys.argv[1], IMAGENET, {} if sys.argv[2:] == ["shared"] else None):
        print(time.monotonic() - began)
        break
