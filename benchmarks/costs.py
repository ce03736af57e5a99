"""What a server costs when idle, with many trainers and at scale, and how fast it reacts."""

import ctypes
import itertools
import time
from functools import partial
from typing import Any

import psutil
import torch

import gensocket
from benchmarks.harness import Row, alternate
from benchmarks.processes import CONTEXT, DEADLINE, race, running
from gensocket.status import streams

NAME = "benchmark-costs"
IDLE_SECONDS = 4.0
MAKING_TIME = 0.02


class Rows(gensocket.Producer):
    shuffle = True

    def __init__(self, size: int = 100_000, batch_size: int = 64, delay: float = 0.0) -> None:
        self.size, self.batch_size, self.delay = size, batch_size, delay

    def make(self, indices: list[int], epoch: int) -> torch.Tensor:
        if self.delay:
            time.sleep(self.delay)
        return torch.tensor(indices, dtype=torch.float32)[:, None].repeat(1, 3072)


class Layers(gensocket.Producer):
    """Eight layers' activations, 3 MiB of each in a batch."""

    size, batch_size = 100 * 1024, 1024

    def make(self, indices: list[int], epoch: int) -> dict[str, torch.Tensor]:
        return dict.fromkeys((f"h.{layer}" for layer in range(8)), torch.ones(len(indices), 768))


def run(repeats: int) -> list[Row]:
    def row(work: str, unit: str, contenders: dict[str, Any], **target: float) -> Row:
        return Row(work, unit, alternate(contenders, repeats), list(contenders)[-1], **target)

    def limit(work: str, unit: str, measure: Any, most: float) -> Row:
        return row(work, unit, {"gensocket": measure, "the limit": lambda: most}, at_most=1)

    crowds = [{count: _crowd(count) for count in (32, 8, 1)} for _ in range(repeats)]
    scales = [{factor: _scaled(factor) for factor in (10, 1)} for _ in range(repeats)]

    def pair(runs: list[dict[int, Any]], label: str, *keys: int, part: int) -> dict[str, Any]:
        return {label.format(key): [outcome[key][part] for outcome in runs] for key in keys}

    return [
        limit("Idle server, 4 trainers attached", "% of a core", _idle, 1),
        limit("Others' wait after `kill -9` of a trainer", "s", _death_of_a_trainer, 1),
        limit("`ProducerLost` after `kill -9` of the server", "s", _death_of_the_server, 2),
        limit("First batch of a trainer that joins mid-epoch", "s", _late_join, 1 + MAKING_TIME),
        row(
            "Copying 1 of 8 layers, with `fields`",
            "trainer's CPU-ms a batch",
            {"1 layer": partial(_copying, ["h.4"]), "all 8": partial(_copying, None)},
            at_most=0.25,
        ),
        Row(
            "Server's cost, 32 trainers against 8",
            "CPU-ms a batch",
            pair(crowds, "{} attached", 32, 8, part=0),
            "8 attached",
            at_most=4,
        ),
        Row(
            "Pool, 32 trainers against 1",
            "MiB",
            pair(crowds, "{} attached", 32, 1, part=1),
            "1 attached",
            at_most=1,
        ),
        *(
            Row(
                "An epoch at 10× the dataset (100,000) and batch size (64)",
                unit,
                pair(scales, "{}×", 10, 1, part=part),
                "1×",
                at_most=10,
            )
            for part, unit in enumerate(["s", "MiB, the whole server", "MiB above an empty server"])
        ),
    ]


def _serve(source: gensocket.Producer, trainers: int = 1) -> None:
    gensocket.serve(source, NAME, min_consumers=trainers)


def _idle() -> float:
    with running(_serve, Rows()) as server:
        trainers = [gensocket.Consumer(NAME) for _ in range(4)]
        next(iter(trainers[0]))
        time.sleep(0.5)
        before = _on_cpu(server)
        time.sleep(IDLE_SECONDS)
        return 100 * (_on_cpu(server) - before) / IDLE_SECONDS


def _on_cpu(process: psutil.Process) -> float:
    """Its CPU-seconds, to the nanosecond."""
    total = 0
    for thread in process.threads():
        with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as file:
            total += int(file.read().split()[0])
    return total / 1e9


def _hold(holding: Any) -> None:
    for _ in gensocket.Consumer(NAME):
        holding.set()
        time.sleep(DEADLINE)


def _death_of_a_trainer() -> float:
    holding = CONTEXT.Event()
    with running(_serve, Rows(), 2), running(_hold, holding) as victim:
        batches = iter(gensocket.Consumer(NAME))
        next(batches)
        holding.wait(DEADLINE)
        start = time.perf_counter()
        victim.kill()
        list(itertools.islice(batches, 20))  # More than the pool holds.
        return time.perf_counter() - start


def _death_of_the_server() -> float:
    with running(_serve, Rows()) as server:
        batches = iter(gensocket.Consumer(NAME))
        next(batches)
        start = time.perf_counter()
        server.kill()
        try:
            list(batches)
        except gensocket.ProducerLost:
            return time.perf_counter() - start
    raise AssertionError("The pass ended though its server was dead.")


def _read(midway: Any) -> None:
    for count, _ in enumerate(gensocket.Consumer(NAME)):
        if count == 30:
            midway.set()


def _late_join() -> float:
    midway = CONTEXT.Event()
    with running(_serve, Rows(delay=MAKING_TIME)), running(_read, midway):
        midway.wait(DEADLINE)
        start = time.perf_counter()
        with gensocket.Consumer(NAME) as loader:
            next(iter(loader))
            return time.perf_counter() - start


def _copying(fields: list[str] | None) -> float:
    with running(_serve, Layers()), gensocket.Consumer(NAME, fields=fields) as loader:
        batches = iter(loader)
        for _ in itertools.islice(batches, 20):  # Until every slot is mapped.
            pass
        start = time.process_time()
        count = sum(1 for _ in batches)
        return 1000 * (time.process_time() - start) / count


def _crowd(trainers: int) -> tuple[float, float]:
    with running(_serve, Rows(batch_size=4), trainers) as server:
        outcome = race(partial(gensocket.Consumer, NAME), trainers, 2, server=server)
        (status,) = [stream for stream in streams() if stream["name"] == NAME]
    return 1000 * outcome.server_cpu, status["memory_bytes"]["host"] / 2**20


def _serve_trimmed(source: gensocket.Producer) -> None:
    # Imports leave free but resident heap, which would hide the first MiB that a server takes.
    ctypes.CDLL(None).malloc_trim(0)
    _serve(source)


def _scaled(factor: int) -> tuple[float, float, float]:
    with running(_serve_trimmed, Rows(1, 1)) as server, gensocket.Consumer(NAME) as loader:
        list(loader)
        empty = server.memory_info().rss
    source = Rows(100_000 * factor, 64 * factor)
    with running(_serve_trimmed, source) as server, gensocket.Consumer(NAME) as loader:
        start = time.perf_counter()
        for _ in loader:
            pass
        seconds, resident = time.perf_counter() - start, server.memory_info().rss
    return seconds, resident / 2**20, (resident - empty) / 2**20
