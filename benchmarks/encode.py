"""Four trainers behind `producer=encode`, against four that each run the encoder.

The same four processes train a linear probe both ways, with the same encoder code, and either way
all the machine's cores are on offer.
"""

import contextlib
import itertools
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from typing import Any

import torch

import gensocket
from benchmarks.harness import Row, alternate
from gensocket.producers.encode import Encode
from gensocket.producers.shapes import Shapes

MODEL = "facebook/dinov2-small"
TRAINERS = 4
SLOTS = 3
DEADLINE = 300
CORES = len(os.sched_getaffinity(0))
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH_SIZE, STEPS = (128, 20) if DEVICE.type == "cuda" else (4, 4)


def run(repeats: int) -> list[Row]:
    name = f"benchmark-encode-{os.getpid()}"
    with _server(name), _trainers(name) as pipes:

        def measure(shared: bool) -> float:
            # The shared stream is the faster one, so it takes more steps to last as long.
            steps = 2 * STEPS if shared else STEPS
            for pipe in pipes:
                pipe.send((shared, steps))
            return TRAINERS * steps * BATCH_SIZE / max(map(_answer, pipes))

        figures = alternate(
            {"gensocket": lambda: measure(True), "an encoder each": lambda: measure(False)}, repeats
        )
    return [
        Row(
            f"{TRAINERS} linear probes on {MODEL} features, 224×224",
            "samples/s, all trainers",
            figures,
            against="an encoder each",
            at_least=3.0,
        )
    ]


def _answer(pipe: Connection) -> float:
    if not pipe.poll(DEADLINE):
        raise TimeoutError(f"A trainer gave no result in {DEADLINE} s.")
    return float(pipe.recv())


@contextlib.contextmanager
def _server(name: str) -> Iterator[None]:
    command = [sys.executable, "-m", "gensocket", "producer=encode", f"producer.model={MODEL}"]
    command += [f"name={name}", f"slots={SLOTS}", f"producer.batch_size={BATCH_SIZE}"]
    command += ["producer.source.resolution=224", f"min_consumers={TRAINERS}"]
    command += [f"start_timeout={DEADLINE}"]
    environment = {**os.environ, "OMP_NUM_THREADS": str(CORES)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            yield
        finally:
            server.terminate()


@contextlib.contextmanager
def _trainers(name: str) -> Iterator[list[Connection]]:
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(TRAINERS)
    with contextlib.ExitStack() as stack:
        pipes = []
        for _ in range(TRAINERS):
            ours, theirs = context.Pipe()
            process = context.Process(target=_train, args=(name, theirs, barrier))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            stack.callback(process.join, 10)  # It ends by itself once its pipe is closed.
            pipes.append(stack.enter_context(ours))
        yield pipes


def _train(name: str, pipe: Connection, barrier: Barrier) -> None:
    torch.set_num_threads(max(1, CORES // TRAINERS))
    encoder = Encode(source=Shapes(resolution=224), model=MODEL)
    encoder.setup(DEVICE, 0)
    own = encoder.make_many(
        (list(range(at, at + BATCH_SIZE)) for at in itertools.count(0, BATCH_SIZE)), 0
    )
    stream = iter(gensocket.Consumer(name, device=DEVICE, connect_timeout=DEADLINE))
    probe = torch.nn.LazyLinear(len(encoder.info()["classes"]), device=DEVICE)
    optimizer = torch.optim.SGD(probe.parameters(), lr=0.01)

    def train(batches: Iterator[Any], steps: int) -> None:
        for batch in itertools.islice(batches, steps):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(probe(batch["features"]), batch["label"])
            loss.backward()
            optimizer.step()
        loss.item()  # Waits for a GPU.

    while True:
        try:
            shared, steps = pipe.recv()
        except EOFError:
            return
        # Untimed steps use up what the server made in advance, or let it refill and go idle.
        train(*((stream, SLOTS + 2) if shared else (own, 1)))
        barrier.wait(DEADLINE)
        start = time.perf_counter()
        train(stream if shared else own, steps)
        pipe.send(time.perf_counter() - start)
