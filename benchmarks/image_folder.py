"""`producer=image_folder` beside torchvision's recipe and SPDL, on the same JPEGs.

Every contender reads 500x375 files, takes a random resized crop to 224x224 with antialiasing,
flips half, and gives float32 NCHW batches in [0, 1]. The last rows compare the epochs of
`image_folder` with `cache_gb`.
"""

import itertools
import math
import os
import random
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torchvision import datasets, transforms
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.harness import Row
from benchmarks.jpegs import HEIGHT, WIDTH, write_jpegs
from benchmarks.processes import CONTEXT, DEADLINE, for_ever, running
from benchmarks.turns import Contender, take_turns
from gensocket.kit import epoch_batches
from gensocket.producers._files.pixels import choose_crop
from gensocket.producers.image_folder import ImageFolder

_BATCH = 64
_SIDE = 224
_BATCHES_PER_CORE = 10
_SECONDS = 4.0
_CACHED_IMAGES = 16 * _BATCH
_LATER_EPOCHS = 4
_V2 = "torchvision v2 on uint8 tensors"
_Batches = Iterator[torch.Tensor]


def run(repeats: int) -> list[Row]:
    cores = sorted(os.sched_getaffinity(0))[:8]
    loaders = {"gensocket": _ours, "torchvision": _torchvision, _V2: _torchvision_v2}
    if not (missing := _why_no_spdl()):
        loaders["SPDL"] = _spdl
    rows = []
    for count in sorted({1, len(cores)}):
        with tempfile.TemporaryDirectory() as folder:
            write_jpegs(Path(folder), _BATCH * _BATCHES_PER_CORE * count)
            contenders = {
                name: Contender(partial(_pinned, loader, folder, cores[:count]), step=_check)
                for name, loader in loaders.items()
            }
            runs = [take_turns(contenders, _SECONDS, 4 * count) for _ in range(repeats)]
        figures = {name: [_BATCH * outcomes[name].rate for outcomes in runs] for name in loaders}
        work = f"500×375 JPEGs to 224×224 with crop and flip, {count} core{'s' * (count > 1)}"
        for rival, target in (("torchvision", 2.5), (_V2, None), ("SPDL", 1.0)):
            row = Row(f"{work}, beside {rival}", "images/s", against=rival, at_least=target)
            if rival in figures:
                row.figures = {name: figures[name] for name in ("gensocket", rival)}
            else:
                row.note = missing
            rows.append(row)
    return rows + cache_rows(repeats, cores)


def cache_rows(repeats: int, cores: list[int]) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder), _CACHED_IMAGES)
        for pixels in ("uint8", "float32"):
            runs = [_cached_rates(folder, pixels, cores) for _ in range(repeats)]
            later, first, off = map(list, zip(*runs, strict=True))
            work = f"`cache_gb=1`, `pixels={pixels}`, {len(cores)} core{'s' * (len(cores) > 1)}"
            figures = {"later epochs": later, "the first": first}
            rows.append(Row(work, "images/s", figures, "the first", at_least=5))
            figures = {"later epochs": later, "no cache": off}
            rows.append(Row(f"{work}, beside no cache", "images/s", figures, "no cache"))
    return rows


def _cached_rates(root: str, pixels: str, cores: list[int]) -> list[float]:
    """In a new process, since a first epoch in memory that was used before would be faster."""
    ours, theirs = CONTEXT.Pipe(duplex=False)
    with ours, theirs, running(_time_epochs, root, pixels, cores, theirs):
        if not ours.poll(DEADLINE):
            raise TimeoutError(f"The epochs were not timed in {DEADLINE} s.")
        return list(ours.recv())


def _time_epochs(root: str, pixels: str, cores: list[int], results: Connection) -> None:
    os.sched_setaffinity(0, cores)

    def rate(producer: ImageFolder, epochs: Iterable[int]) -> float:
        began = time.perf_counter()
        count = sum(len(b["index"]) for epoch in epochs for b in epoch_batches(producer, 0, epoch))
        return count / (time.perf_counter() - began)

    make = partial(ImageFolder, root=root, batch_size=_BATCH, resolution=_SIDE, pixels=pixels)
    with closing(make()) as plain, closing(make(cache_gb=1)) as cached:
        for producer in (plain, cached):
            producer.setup(torch.device("cpu"), 0)
        rate(plain, [0])  # Neither is charged for warming up the libraries and the page cache.
        off, first = rate(plain, [1]), rate(cached, [0])
        results.send((rate(cached, range(1, 1 + _LATER_EPOCHS)), first, off))


def _pinned(loader: Callable[[str, int], _Batches], root: str, cores: list[int]) -> _Batches:
    os.sched_setaffinity(0, cores)
    return loader(root, len(cores))


def _check(images: torch.Tensor) -> None:
    assert (images.shape, images.dtype) == ((_BATCH, 3, _SIDE, _SIDE), torch.float32)


def _ours(root: str, cores: int) -> _Batches:
    producer = ImageFolder(root=root, batch_size=_BATCH, resolution=_SIDE)
    producer.setup(torch.device("cpu"), 0)
    for epoch in itertools.count():
        yield from (batch["image"] for batch in epoch_batches(producer, 0, epoch))


def _torchvision(root: str, cores: int) -> _Batches:
    steps = [transforms.RandomResizedCrop(_SIDE), transforms.RandomHorizontalFlip()]
    dataset = datasets.ImageFolder(root, transforms.Compose([*steps, transforms.ToTensor()]))
    return _batches(dataset, cores)


def _torchvision_v2(root: str, cores: int) -> _Batches:
    """Torchvision's own advice for speed: no Pillow, and float32 only once the batch is made."""
    steps = v2.Compose([v2.RandomResizedCrop(_SIDE), v2.RandomHorizontalFlip()])
    dataset = datasets.ImageFolder(root, steps, loader=decode_image)
    out = torch.zeros(_BATCH, 3, _SIDE, _SIDE)  # Reused, as ours is.
    return (out.copy_(images).mul_(1 / 255) for images in _batches(dataset, cores))


def _batches(dataset: datasets.ImageFolder, cores: int) -> _Batches:
    workers = cores if cores > 1 else 0  # On one core a worker would only add a copy.
    loader = torch.utils.data.DataLoader(
        dataset, _BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    return (images for images, _ in for_ever(loader))


def _why_no_spdl() -> str:
    try:
        import spdl.io

        spdl.io.decode_config()
    except (ImportError, RuntimeError):
        return "Not run: it needs the spdl package and FFmpeg's shared libraries."
    return ""


def _spdl(root: str, cores: int) -> _Batches:
    """SPDL's own decoder and pipeline. FFmpeg crops and scales before it converts to RGB."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    spdl.io.decode_config()  # Loading its library makes SIGTERM print a crash report.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    paths = [str(path) for path in Path(root).glob("*/*.jpg")]
    rng = random.Random(0)
    # It gets reused output memory, as ours has, though a real loader would have to manage that.
    outputs = [torch.zeros(_BATCH, 3, _SIDE, _SIDE) for _ in range(cores + 2)]

    def load(numbered: tuple[int, list[str]]) -> torch.Tensor:
        number, batch = numbered
        frames: list[Any] = []
        for path in batch:
            crop = choose_crop(WIDTH, HEIGHT, rng, 0.08)
            filters = (
                f"crop={crop.width}:{crop.height}:{crop.left}:{crop.top},{'hflip,' * crop.flip}"
                f"scale={_SIDE}:{_SIDE}:flags=bilinear,format=pix_fmts=rgb24"
            )
            frames.append(spdl.io.decode_packets(spdl.io.demux_image(path), filter_desc=filters))
        pixels = spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)
        return outputs[number % len(outputs)].copy_(pixels).mul_(1 / 255)

    while True:
        rng.shuffle(paths)
        count = math.ceil(len(paths) / _BATCH)
        source = enumerate(paths[at * _BATCH : (at + 1) * _BATCH] for at in range(count))
        builder = PipelineBuilder().add_source(source).pipe(load, concurrency=cores).add_sink(2)
        pipeline = builder.build(num_threads=cores)
        with pipeline.auto_stop():
            yield from pipeline.get_iterator(timeout=60)
