"""Ready-made batches: the cost of getting a batch to a trainer, and nothing else."""

import importlib.util
import itertools
import logging
import os
import queue
import resource
import socket
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

import gensocket
from benchmarks.harness import Row, alternate
from benchmarks.processes import race, started
from benchmarks.turns import Contender, take_turns

Shape = tuple[int, ...]
SHAPES = [(64, 16), (64, 3, 32, 32), (64, 3, 224, 224)]
SECONDS = 1.5
NAME = "benchmark-transport"
OWN, PEER, FLOOR = "a DataLoader each", "tensorsocket", "one `copy_`"
PEER_MEMORY = 12 * 2**30


def run(repeats: int) -> list[Row]:
    rows = []
    for shape in SHAPES:
        contenders = {
            "gensocket": partial(ours, shape, 4),
            OWN: partial(own_loaders, shape, 4),
            "a `clone()` each, no loader": partial(_rate, partial(Clones, shape), 4),
            **peer(shape, "cpu"),
        }
        figures = alternate(contenders, repeats)
        rows.append(
            Row(f"{shape_name(shape)}, 4 trainers", "batches/s each", figures, OWN, at_least=6)
        )
    largest = SHAPES[-1]
    for copy, trainers in itertools.product((True, False), (1, 2, 4)):
        loader = partial(gensocket.Consumer, NAME, copy=copy)
        close = {
            "gensocket": Contender(loader, trainers, partial(serve, largest, trainers)),
            FLOOR: Contender(partial(Copies, largest)),
        }
        runs = [take_turns(close, SECONDS, 20) for _ in range(repeats)]
        figures = {name: [outcomes[name].rate for outcomes in runs] for name in close}
        work = f"{shape_name(largest)}, {trainers} trainer{'s' * (trainers > 1)}, `copy={copy}`"
        target = 0.85 if (copy, trainers) == (False, 4) else None
        rows.append(Row(work, "batches/s each", figures, FLOOR, target))
    if not peer(largest, "cpu"):
        rows[0].note = "tensorsocket is not installed."
    return rows


def shape_name(shape: Shape) -> str:
    return "×".join(map(str, shape))


def _rate(loader: Callable[[], Any], trainers: int) -> float:
    return race(loader, trainers, SECONDS, warm_up=4).rate


class Ready(Dataset):
    """Item i is a whole batch, and costs nothing."""

    def __init__(self, shape: Shape, device: str = "cpu") -> None:
        self.batch = torch.rand(shape, device=device)

    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.batch

    def __iter__(self) -> Iterator[tuple[torch.Tensor]]:
        return itertools.repeat((self.batch,), len(self))


class Copies(Ready):
    def __iter__(self) -> Iterator[Any]:
        target = torch.empty_like(self.batch)
        return (target.copy_(self.batch) for _ in itertools.count())


class Clones(Ready):
    def __iter__(self) -> Iterator[Any]:
        return (self.batch.clone() for _ in itertools.count())


def serve(shape: Shape, trainers: int, device: str = "cpu") -> None:
    gensocket.serve(iter(Ready(shape, device)), NAME, min_consumers=trainers)


def ours(
    shape: Shape, trainers: int, device: str = "cpu", seconds: float = SECONDS, copy: bool = True
) -> float:
    with started(serve, shape, trainers, device):
        return race(partial(gensocket.Consumer, NAME, copy=copy), trainers, seconds).rate


def _own_loader(shape: Shape) -> DataLoader:
    # The default collate stacks straight into shared memory, which is the worker's one copy.
    workers = max(1, len(os.sched_getaffinity(0)) // 4)
    return DataLoader(Ready(shape), batch_size=1, num_workers=workers, prefetch_factor=4)


def own_loaders(shape: Shape, trainers: int) -> float:
    return _rate(partial(_own_loader, shape), trainers)


def peer(shape: Shape, device: str) -> dict[str, Callable[[], float]]:
    installed = importlib.util.find_spec("tensorsocket") is not None
    return {PEER: partial(_tensorsocket, shape, device)} if installed else {}


def _tensorsocket(shape: Shape, device: str) -> float:
    """Its rate, or 0 if it gave nothing in time."""
    with ExitStack() as stack:
        spare = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
        ports = [listener.getsockname()[1] for listener in spare]
    options = {"port": ports[0], "ack_port": ports[1], "heart_ports": tuple(ports[2:])}
    # On a CPU it pickles a whole group of batches for each batch, so small groups suit it best.
    group = 2 if device == "cpu" else 8
    with started(_tensorsocket_producer, shape, device, group, options):
        try:
            consumer = partial(_tensorsocket_consumer, options)
            return race(consumer, 4, 2 * SECONDS, warm_up=2, deadline=40).rate
        except (threading.BrokenBarrierError, queue.Empty):
            return 0.0


def _tensorsocket_producer(shape: Shape, device: str, group: int, options: dict[str, Any]) -> None:
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        resource.setrlimit(resource.RLIMIT_DATA, (PEER_MEMORY, PEER_MEMORY))
    from tensorsocket import producer

    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    producer.LOCALHOST = "tcp://127.0.0.1"
    source = producer.TensorProducer(Ready(shape, device), producer_batch_size=group, **options)
    while len(source.hb.consumers) < 4:
        threading.Event().wait(0.05)
    for _ in source:
        pass


def _tensorsocket_consumer(options: dict[str, Any]) -> Any:
    from tensorsocket import consumer

    logging.disable(logging.INFO)
    consumer.LOCALHOST = "tcp://127.0.0.1"
    return consumer.TensorConsumer(batch_size=64, **options)
