"""Four trainers behind `producer=encode`, against four that each run the encoder.

The same four processes train a linear probe both ways, with the same encoder code, and either way
all the machine's cores are on offer.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from typing import Any

import torch

import gensocket
from benchmarks import processes
from benchmarks.harness import Row, alternate
from gensocket.producers.encode import Encode
from gensocket.producers.shapes import Shapes

MODEL = "facebook/dinov2-small"
TRAINERS = 4
NAME = "benchmark-encode"
SLOTS = 3
DEADLINE = 300
CORES = len(os.sched_getaffinity(0))


@dataclass
class Job:
    model: str = MODEL
    device: str = "cpu"
    batch_size: int = 4
    steps: int = 4

    def encoder(self) -> Encode:
        return Encode(source=Shapes(resolution=224), model=self.model, batch_size=self.batch_size)


def run(repeats: int) -> list[Row]:
    return [compare(Job(), repeats)]


def compare(job: Job, repeats: int) -> Row:
    with processes.started(_serve, job), _trainers(job) as pipes:

        def measure(shared: bool) -> float:
            # The shared stream is the faster one, so it takes more steps to last as long.
            steps = 2 * job.steps if shared else job.steps
            for pipe in pipes:
                pipe.send((shared, steps))
            return TRAINERS * steps * job.batch_size / max(map(_answer, pipes))

        figures = alternate(
            {"gensocket": lambda: measure(True), "an encoder each": lambda: measure(False)}, repeats
        )
    work = f"{TRAINERS} linear probes on {MODEL} features, 224×224"
    return Row(work, "samples/s, all trainers", figures, "an encoder each", at_least=3.0)


def _answer(pipe: Connection) -> float:
    if not pipe.poll(DEADLINE):
        raise TimeoutError(f"A trainer gave no result in {DEADLINE} s.")
    return float(pipe.recv())


def _serve(job: Job) -> None:
    torch.set_num_threads(CORES)
    options = {"slots": SLOTS, "min_consumers": TRAINERS, "start_timeout": DEADLINE}
    gensocket.serve(job.encoder(), NAME, device=job.device, **options)


@contextlib.contextmanager
def _trainers(job: Job) -> Iterator[list[Connection]]:
    barrier = processes.CONTEXT.Barrier(TRAINERS)
    with contextlib.ExitStack() as stack:
        pipes = []
        for _ in range(TRAINERS):
            ours, theirs = processes.CONTEXT.Pipe()
            pipes.append(stack.enter_context(ours))
            with theirs:
                stack.enter_context(processes.started(_train, job, theirs, barrier))
        yield pipes


def _train(job: Job, pipe: Connection, barrier: Barrier) -> None:
    torch.set_num_threads(max(1, CORES // TRAINERS))
    device, size, encoder = torch.device(job.device), job.batch_size, job.encoder()
    encoder.setup(device, 0)
    own = encoder.make_many((list(range(at, at + size)) for at in itertools.count(0, size)), 0)
    stream = iter(gensocket.Consumer(NAME, device=device, connect_timeout=DEADLINE))
    probe = torch.nn.LazyLinear(len(encoder.info()["classes"]), device=device)
    optimizer = torch.optim.SGD(probe.parameters(), lr=0.01)

    def train(batches: Iterator[Any], steps: int) -> None:
        for batch in itertools.islice(batches, steps):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(probe(batch["features"]), batch["label"])
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for a GPU.

    while True:
        shared, steps = pipe.recv()
        # Untimed steps use up what the server made in advance, or let it refill and go idle.
        train(*((stream, SLOTS + 2) if shared else (own, 1)))
        barrier.wait(DEADLINE)
        start = time.perf_counter()
        train(stream if shared else own, steps)
        pipe.send(time.perf_counter() - start)
