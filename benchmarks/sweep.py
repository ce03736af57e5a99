"""Four models trained on one shared producer, beside four jobs that each run that producer.

Both sides use the loop of `python -m gensocket.train`, the same seeds, and one process per job.
The clock runs from a common start, with models and producers warmed up and no batch made ahead,
until the last job's last step. A job that makes its own data gives it the job's share of the cores.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from hydra import compose, initialize_config_module

import gensocket
from benchmarks import processes
from benchmarks.harness import Row, alternate
from benchmarks.jpegs import write_jpegs
from gensocket._cli import hydra_app
from gensocket._train.images import ImageTask
from gensocket._train.job import choose_device
from gensocket._train.loop import Trainer
from gensocket._train.settings import Settings
from gensocket._train.task import Task
from gensocket.kit import epoch_batches
from gensocket.status import streams

OURS, OWN = "gensocket", "a producer per job"
MODELS = (
    ["model=cnn"],
    ["model=cnn", "model.width=8"],
    ["model=mlp"],
    ["model=mlp", "model.width=64"],
)
THREADS = max(len(os.sched_getaffinity(0)) // len(MODELS), 1)
_PATIENCE = 600
_Step = Callable[[Any], object]


@dataclasses.dataclass
class Sweep:
    overrides: list[str]
    task: Task

    def settings(self, model: list[str]) -> Settings:
        with initialize_config_module("gensocket.conf", version_base="1.3"):
            return Settings(hydra_app.resolve(compose("train", self.overrides + model)))


class Dimming(ImageTask):
    """Tell which colour was halved. Unlike rotation, it is learnt from what a CPU can generate."""

    def pose(self, batch: Any, device: torch.device, first: int) -> tuple[torch.Tensor, ...]:
        images = batch["image"].to(device)
        colours = torch.randint(3, (len(images),), generator=torch.Generator().manual_seed(first))
        dimmed = torch.nn.functional.one_hot(colours, 3).to(device)[:, :, None, None]
        return images * (1 - dimmed / 2), colours.to(device)


def _task(kind: type[ImageTask], classes: int) -> ImageTask:
    image, label = {"shape": [1, 3, 32, 32], "dtype": "float32"}, {"shape": [1], "dtype": "int64"}
    info = {"name": "", "fields": {"image": image, "label": label}, "classes": range(classes)}
    return kind(info, Settings({}))


DIMMING = _task(Dimming, 3)
DIMMING.name = "dimmed colour"


@contextlib.contextmanager
def shared(
    config: Any, device: torch.device, start: Any, step: _Step
) -> Iterator[tuple[Any, float]]:
    together = functools.partial(gensocket.share, config, device=device, min_consumers=len(MODELS))
    with together(connect_timeout=_PATIENCE) as warm_up:
        name = warm_up.info["name"]
        # More than a look, so that the stream lets its first batches go and must make them again.
        step(list(itertools.islice(warm_up, 8))[-1])
    while any(s["name"] == name and (s["trainers"] or s["state"] != "idle") for s in streams()):
        time.sleep(0.01)
    start.wait(_PATIENCE)
    began = time.monotonic()
    with together() as loader:
        yield itertools.chain.from_iterable(itertools.repeat(loader)), began


@contextlib.contextmanager
def own(config: Any, device: torch.device, start: Any, step: _Step) -> Iterator[tuple[Any, float]]:
    if "num_workers" in config:
        config = config | {"num_workers": THREADS}
    with contextlib.closing(hydra_app.build(config, "producer")) as producer:
        producer.setup(device, 0)
        step(next(epoch_batches(producer, 0, 0)))
        start.wait(_PATIENCE)
        epochs = (epoch_batches(producer, 0, epoch) for epoch in itertools.count())
        yield itertools.chain.from_iterable(epochs), time.monotonic()


def job(sweep: Sweep, model: list[str], device: str, source: Any, start: Any) -> dict[str, Any]:
    torch.set_num_threads(THREADS)
    settings, where = sweep.settings(model), choose_device(device, 0)
    trainer = Trainer(settings, sweep.task, where)

    def warm_up(batch: Any) -> None:
        """A process's first step loads kernels, which on a GPU can take seconds."""
        list(Trainer(settings, sweep.task, where).fit([batch]))

    with source(settings.producer, where, start, warm_up) as (batches, began):
        list(trainer.fit(batches))
        return trainer.progress() | {"began": began, "ended": time.monotonic()}


def compare(work: str, sweep: Sweep, device: str, target: float, repeats: int) -> list[Row]:
    context = processes.CONTEXT
    accuracies: dict[str, list[float]] = {OURS: [], OWN: []}

    def measure(name: str, source: Any) -> float:
        start = manager.Barrier(len(MODELS))
        jobs = [pool.submit(job, sweep, model, device, source, start) for model in MODELS]
        results = [one.result() for one in jobs]
        accuracies[name].append(100 * statistics.mean(r["accuracy"] for r in results))
        seconds = max(r["ended"] for r in results) - min(r["began"] for r in results)
        return sum(r["samples"] for r in results) / seconds

    with context.Manager() as manager, ProcessPoolExecutor(len(MODELS), context) as pool:
        contenders = {OURS: lambda: measure(OURS, shared), OWN: lambda: measure(OWN, own)}
        rates = alternate(contenders, repeats)
    keys = " ".join(key for key in sweep.overrides if "root=" not in key)
    accuracy = f"task {sweep.task.name}, last 10 steps at most, mean of the four models"
    return [
        Row(work, "samples/s", rates, OWN, target, note=f"two small CNNs and two MLPs; {keys}"),
        Row(f"{work}: accuracy", "%", accuracies, OWN, at_least=0.99, note=accuracy),
    ]


def image_rows(repeats: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as root:
        write_jpegs(Path(root), 640)
        keys = ["producer=image_folder", f"producer.root='{root}'", "producer.resolution=32"]
        sweep = Sweep([*keys, "max_steps=50"], _task(ImageTask, 10))
        return compare("A four-model sweep on 500x375 JPEGs", sweep, "cpu", 2, repeats)


def diffusion_rows(repeats: int) -> list[Row]:
    brief = ["producer.steps=3", "producer.batch_size=4", "max_steps=32"]
    sweep = Sweep(["producer=diffusion", *brief], DIMMING)
    return compare("A four-model sweep on diffusion", sweep, "cpu", 2, repeats)


def run(repeats: int) -> list[Row]:
    return image_rows(repeats) + diffusion_rows(repeats)
