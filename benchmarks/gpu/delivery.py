"""Getting ready-made batches to trainers on a GPU."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import gensocket
from benchmarks import transport
from benchmarks.gpu.parts import Bench
from benchmarks.harness import Row, alternate
from benchmarks.processes import race, started
from benchmarks.transport import NAME, PEER, Ready, Shape, shape_name


def _size(bench: Bench) -> tuple[Shape, float]:
    """The batch's shape, and the seconds to time it for."""
    return ((64, 3, 4, 4), 0.05) if bench.rehearsal else ((64, 3, 224, 224), transport.SECONDS)


def broadcast(bench: Bench) -> Iterator[Row]:
    shape, seconds = _size(bench)
    work, unit = f"{shape_name(shape)} made on the GPU, 4 trainers", "batches/s each"
    # Ours is reported first, since the peer may be missing, or hang.
    ours = transport.ours(shape, 4, bench.device, seconds)
    borrowed = transport.ours(shape, 4, bench.device, seconds, copy=False)
    yield Row(work, unit, {"gensocket": [ours], "gensocket, `copy=False`": [borrowed]})
    row = Row(f"{work}, beside {PEER}", unit, against=PEER, at_least=2)
    if not (peer := transport.peer(shape, bench.device)):
        row.note = f"{PEER} is not installed"
    elif theirs := peer[PEER]():
        row.figures = {"gensocket": [ours], PEER: [theirs]}
    else:
        row.note = f"{PEER} gave no batches in time"
    yield row


def host_copies(bench: Bench) -> Iterator[Row]:
    """Both ends are in this process, so that one profile sees all."""
    shape, _ = _size(bench)
    activity = ProfilerActivity.CPU if bench.rehearsal else ProfilerActivity.CUDA
    with gensocket.Server(iter(Ready(shape, bench.device)), NAME), gensocket.Consumer(NAME) as ours:
        batches = iter(ours)
        next(batches)
        with profile(activities=[activity]) as recording:
            for _ in range(50):
                next(batches)
    yield copies_row(shape, [event.name for event in recording.events()])


def copies_row(shape: Shape, events: list[str]) -> Row:
    work, every = f"{shape_name(shape)} made on the GPU: host copies", "all copies"
    row = Row(work, "copies in the profile", against=every, at_most=0)
    host = sum("DtoH" in name or "HtoD" in name for name in events)
    if total := host + sum("DtoD" in name for name in events):
        row.figures = {"to or from the host": [host], every: [total]}
    else:
        row.note = "the profiler saw no GPU copy at all, so it proves nothing"
    return row


def upload(bench: Bench) -> Iterator[Row]:
    shape, seconds = _size(bench)

    def rate(dtype: torch.dtype) -> float:
        with started(_serve_pixels, shape, dtype, bench.device):
            return race(partial(gensocket.Consumer, NAME), 1, seconds, step=_to_float).rate

    contenders = {"uint8": partial(rate, torch.uint8), "float32": partial(rate, torch.float32)}
    work = f"{shape_name(shape)} from the host to the GPU, 1 trainer"
    note = "The trainer converts uint8 to float32"
    yield Row(work, "batches/s", alternate(contenders, 1), "float32", note=note)


def _serve_pixels(shape: Shape, dtype: torch.dtype, device: str) -> None:
    gensocket.serve(itertools.repeat((torch.ones(shape, dtype=dtype),)), NAME, device=device)


def _to_float(batch: Any) -> torch.Tensor:
    return batch[0] / 255 if batch[0].dtype == torch.uint8 else batch[0]
