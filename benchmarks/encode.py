"""Four trainers behind `producer=encode`, against four that each run the encoder.

The same four processes train a linear probe both ways, with the same encoder code, and either way
all the machine's cores are on offer. A second row has the memory that `top_logits` takes.
"""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import torch

import gensocket
from benchmarks import processes
from benchmarks.harness import Row, alternate
from gensocket.producers.encode import Encode
from gensocket.producers.shapes import Shapes

MODEL = "facebook/dinov2-small"
TEACHER = "distilbert/distilgpt2"  # The width and vocabulary of gpt2, in half the time.
TOKENS = 16, 1024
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
    return [compare(Job(), repeats), top_logits_memory()]


def top_logits_memory() -> Row:
    """Measured once, since it does not drift as a time does."""
    ours, theirs = processes.CONTEXT.Pipe()
    with ours, contextlib.ExitStack() as stack:
        with theirs:
            stack.enter_context(processes.started(_score, theirs))
        peak, whole = _answer(ours), _answer(ours)
    figures = {"gensocket": [peak / 1e6], "the full logits' size": [whole / 1e6]}
    work = f"Peak memory of `top_logits` for {TOKENS[0]}×{TOKENS[1]:,} tokens of {TEACHER}"
    note = "From the end of the model's body, above the idle model"
    return Row(work, "MB", figures, "the full logits' size", at_most=0.25, note=note)


def _score(pipe: Connection) -> None:
    from transformers import AutoModelForCausalLM

    def memory(name: str) -> int:
        return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    def forget_the_peak(*_: Any) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    torch.set_num_threads(CORES)
    model = AutoModelForCausalLM.from_pretrained(TEACHER)
    ids = torch.randint(model.config.vocab_size, TOKENS)
    source = [{"input_ids": ids[:1, :8]}, {"input_ids": ids}]
    encode = Encode(source=source, model=model, field="input_ids", output="top_logits")
    encode.setup(torch.device("cpu"), 0)
    model.base_model.register_forward_hook(forget_the_peak)
    batches = encode.batches(0)
    next(batches)  # The weights are mapped, and count only once they have been read.
    idle = memory("VmRSS")
    next(batches)
    pipe.send(memory("VmHWM") - idle)
    pipe.send(ids.numel() * model.config.vocab_size * 4)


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
