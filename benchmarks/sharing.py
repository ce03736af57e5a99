"""JPEG decoding and augmentation as the bottleneck: what each further trainer costs."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import gensocket
from benchmarks.harness import Row
from benchmarks.jpegs import write_jpegs
from benchmarks.turns import Contender, take_turns
from gensocket.producers.image_folder import ImageFolder

NAME = "benchmark-sharing"
SECONDS = 6.0
FOLDER_SECONDS = 4.0
WARM_UP = 16
BATCH_SIZE = 64


def run(repeats: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder), 256)
        contenders = {
            **{count: _shared(folder, f"{NAME}-{count}", count) for count in (1, 4, 8)},
            "borrowing": _shared(folder, f"{NAME}-borrowing", 8, copy=False),
            "through": _shared(folder, f"{NAME}-through", 1, step=_read),
            "direct": Contender(partial(_loader, folder), step=_read),
        }
        runs = [take_turns(contenders, SECONDS, WARM_UP) for _ in range(repeats)]

    def rates(name: object) -> list[float]:
        return [BATCH_SIZE * outcomes[name].rate for outcomes in runs]

    def cpu(name: object) -> list[float]:
        return [outcomes[name].server_cpu + outcomes[name].trainers_cpu for outcomes in runs]

    alone, direct = "one trainer", "the DataLoader directly"
    return [
        Row("8 trainers", "images/s each", {"gensocket": rates(8), alone: rates(1)}, alone, 0.92),
        Row(
            "8 trainers, beside one with no sharing",
            "images/s each",
            {"gensocket": rates(8), direct: rates("direct")},
            direct,
        ),
        Row(
            "8 trainers, `copy=False`",
            "images/s each",
            {"gensocket": rates("borrowing"), alone: rates(1)},
            alone,
        ),
        Row(
            "8 trainers: where the time goes",
            "CPU-ms a batch",
            {
                "the trainers' copies": [1000 * outcomes[8].trainers_cpu for outcomes in runs],
                "the server and its workers": [1000 * outcomes[8].server_cpu for outcomes in runs],
            },
        ),
        Row(
            "4 trainers",
            "CPU-seconds a batch, all processes",
            {"gensocket": cpu(4), alone: cpu(1)},
            alone,
            at_most=1.15,
        ),
        Row(
            "One trainer that reads every pixel",
            "images/s",
            {"gensocket": rates("through"), direct: rates("direct")},
            direct,
            at_least=0.97,
        ),
        *folder_rows(repeats),
    ]


def folder_rows(repeats: int) -> list[Row]:
    """The same trainers on `producer=image_folder` with `pixels=uint8`."""
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder), 1024)
        contenders = {
            key: _shared(folder, f"{NAME}-folder-{key}", trainers, copy=copy, source=_image_folder)
            for key, trainers, copy in (("one", 1, True), ("own", 8, True), ("lent", 8, False))
        }
        runs = [take_turns(contenders, FOLDER_SECONDS, WARM_UP) for _ in range(repeats)]
    rates = {key: [BATCH_SIZE * outcomes[key].rate for outcomes in runs] for key in contenders}
    work, unit, alone = (
        "8 trainers on `image_folder`, `pixels=uint8`",
        "images/s each",
        "one trainer",
    )
    costs = {
        "the trainers": [1000 * outcomes["own"].trainers_cpu for outcomes in runs],
        "the trainers with `copy=False`": [
            1000 * outcomes["lent"].trainers_cpu for outcomes in runs
        ],
        "the server": [1000 * outcomes["own"].server_cpu for outcomes in runs],
    }
    return [
        Row(work, unit, {"gensocket": rates["own"], alone: rates["one"]}, alone, 0.93),
        Row(
            f"{work}, `copy=False`",
            unit,
            {"gensocket": rates["lent"], alone: rates["one"]},
            alone,
            0.97,
        ),
        Row(f"{work}: where the time goes", "CPU-ms a batch", costs),
    ]


def _image_folder(folder: str) -> ImageFolder:
    return ImageFolder(root=folder, batch_size=BATCH_SIZE, pixels="uint8")


def _loader(folder: str) -> DataLoader:
    """Torchvision's ImageNet recipe, with a worker for each core."""
    recipe = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    images = datasets.ImageFolder(folder, recipe)
    images.samples *= 200  # No epoch ends while we measure.
    workers = len(os.sched_getaffinity(0))
    return DataLoader(images, BATCH_SIZE, shuffle=True, num_workers=workers)


def _read(batch: Any) -> None:
    """A DataLoader's batch is not even mapped until it is read."""
    batch[0].sum()


def _serve(source: Callable[[str], Any], folder: str, name: str, trainers: int) -> None:
    gensocket.serve(source(folder), name, min_consumers=trainers)


def _shared(
    folder: str,
    name: str,
    trainers: int,
    step: Any = None,
    copy: bool = True,
    source: Callable[[str], Any] = _loader,
) -> Contender:
    loader = partial(gensocket.Consumer, name, copy=copy)
    return Contender(loader, trainers, partial(_serve, source, folder, name, trainers), step)
