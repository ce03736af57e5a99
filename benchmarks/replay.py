"""What `replay` and `shuffle` cost, and what `reuse=auto` gains behind a slow generator.

A batch's time is that of drawing it from a full buffer of 4,096 samples with the default `reuse`,
taking in new samples included, from a source that costs nothing. One `index_select` picks as many
rows from as large a tensor. Both run on one thread. `shuffle` is timed likewise, flattening
batches of 32 padded sequences of 128 tokens into a buffer of 65,536 rows.

For the time spent training, each step keeps a core busy for 10 ms. The generator takes 100 times as
long for a batch, in pure Python, so it never lets go of the GIL by itself. The clock starts at the
first batch.

For accuracy, the digits example's MLP and CNN share a stream from its diffusion model, which is
trained for a third of the example's steps and slowed to two batches a second. Each trains for a
fixed time, over which its learning rate falls to zero. The figure is their mean accuracy on real
held-out digits. The best fixed `reuse` is the one with the highest mean over the repeats.
"""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch

import gensocket
from benchmarks import processes
from benchmarks.harness import Row, alternate
from examples import digits_from_diffusion as digits
from gensocket.kit import Stage
from gensocket.producers.replay import Replay
from gensocket.producers.shuffle import Shuffle

NAME = "benchmark-replay"
BATCH_SIZE, CAPACITY, CALLS = 256, 4096, 400
WIDTH, ROWS, ROWS_HELD = 768, 1024, 65536
STEP, SLOWER, SECONDS = 0.01, 100, 5.0
GENERATOR_STEPS, GENERATOR_PERIOD = 400, 0.5
DEFAULT_REUSE = 4
FIXED = (DEFAULT_REUSE, 16, 64, 256)


class Images(gensocket.Producer):
    """The same batch again and again, after `seconds` of Python."""

    def __init__(self, batch_size: int, seconds: float = 0) -> None:
        self.batch_size, self._seconds = batch_size, seconds
        self._images = torch.rand(batch_size, 3, 32, 32)

    def make(self, indices: list[int], epoch: int) -> Any:
        _spin(self._seconds)
        return {"image": self._images}


class Activations(gensocket.Producer):
    """The same sequences again and again, an eighth of them padding."""

    def __init__(self) -> None:
        lengths = torch.linspace(96, 128, self.batch_size)
        self._mask = (torch.arange(128) < lengths[:, None]).long()
        self._hidden = torch.rand(*self._mask.shape, WIDTH)

    def make(self, indices: list[int], epoch: int) -> Any:
        index = torch.tensor(indices)
        return {"hidden": self._hidden, "attention_mask": self._mask, "index": index}


class Slowed(Stage):
    """A batch takes at least `GENERATOR_PERIOD` seconds."""

    def make_many(self, requests: Any, epoch: int) -> Iterator[Any]:
        due = time.perf_counter() + GENERATOR_PERIOD
        for batch in self.source.make_many(requests, epoch):
            time.sleep(max(due - time.perf_counter(), 0))
            yield batch
            due = time.perf_counter() + GENERATOR_PERIOD


def run(repeats: int) -> list[Row]:
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        digits.train_generator(Path(folder), GENERATOR_STEPS, 0)
        torch.set_num_threads(1)
        try:
            costs = [batch_time(repeats), shuffle_time(repeats)]
            return [*costs, time_training(repeats), accuracy(Path(folder), repeats)]
        finally:
            torch.set_num_threads(threads)


def batch_time(repeats: int) -> Row:
    replay = Replay(source=Images(BATCH_SIZE), capacity=CAPACITY, shift=0)
    work = f"A batch of {BATCH_SIZE}×3×32×32 from replay, with no augmentation"
    return _against_a_gather(work, replay, torch.rand(CAPACITY, 3, 32, 32), repeats)


def shuffle_time(repeats: int) -> Row:
    shuffle = Shuffle(source=Activations(), capacity=ROWS_HELD, batch_size=ROWS, flatten=True)
    work = f"A batch of {ROWS:,}×{WIDTH} from shuffle, with flatten=true"
    return _against_a_gather(work, shuffle, torch.rand(ROWS_HELD, WIDTH), repeats)


def _against_a_gather(work: str, stage: Replay | Shuffle, table: torch.Tensor, repeats: int) -> Row:
    def milliseconds(batches: Iterator[Any]) -> float:
        start = time.perf_counter()
        for _ in range(CALLS):
            next(batches)
        return (time.perf_counter() - start) / CALLS * 1e3

    with closing(stage):
        stage.setup(torch.device("cpu"), 0)
        orders = (torch.randperm(len(table)) for _ in range(CALLS))
        picks = itertools.cycle([order[: stage.batch_size].clone() for order in orders])
        contenders = {
            type(stage).__name__.lower(): partial(milliseconds, stage.batches(0)),
            "index_select": partial(milliseconds, (table.index_select(0, at) for at in picks)),
        }
        alternate(contenders, 1)  # Fills the buffer.
        figures = alternate(contenders, repeats)
    return Row(work, "ms", figures, "index_select", at_most=3.0)


def time_training(repeats: int) -> Row:
    figures: dict[str, list[float]] = {"training": [], "in all": []}
    for _ in range(repeats):
        with processes.started(_serve_slowly), gensocket.Consumer(NAME, device="cpu") as loader:
            batches = iter(loader)
            next(batches)
            start, training = time.perf_counter(), 0.0
            while (elapsed := time.perf_counter() - start) < SECONDS:
                training += _spin(STEP)
                next(batches)
            figures["training"].append(training)
            figures["in all"].append(elapsed)
    work = f"A trainer behind a generator {SLOWER}× slower, reuse=auto"
    return Row(work, "s", figures, "in all", at_least=0.95)


def accuracy(model: Path, repeats: int) -> Row:
    with ProcessPoolExecutor(len(digits.CLASSIFIERS), processes.CONTEXT) as pool:
        contenders = {
            f"reuse={reuse}": partial(_learn, pool, model, reuse, itertools.count())
            for reuse in ("auto", *FIXED)
        }
        figures = alternate(contenders, repeats)
    best = max(list(figures)[1:], key=lambda name: statistics.mean(figures[name]))
    against = f"the best fixed ({best}) less 1 point"
    figures[against] = [figure - 1 for figure in figures[best]]
    work = f"Held-out digits after {SECONDS:g} s behind a slowed diffusion model"
    note = f"The default is reuse={DEFAULT_REUSE}."
    return Row(work, "% right", figures, against, at_least=1.0, note=note)


def _spin(seconds: float) -> float:
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        pass
    return elapsed


def _serve_slowly() -> None:
    gensocket.serve(Replay(source=Images(64, SLOWER * STEP), reuse="auto"), NAME, device="cpu")


def _learn(pool: Executor, model: Path, reuse: Any, seeds: Iterator[int]) -> float:
    generator = digits.ClassDiffusion(model=model, batch_size=digits.BATCH_SIZE)
    replay, seed = Replay(source=Slowed(generator), reuse=reuse, shift=0), next(seeds)
    kinds = digits.CLASSIFIERS
    with gensocket.Server(replay, NAME, device="cpu", min_consumers=len(kinds), seed=seed):
        jobs = [pool.submit(_classify, kind, NAME, seed) for kind in kinds]
        return statistics.mean(job.result(processes.DEADLINE) for job in jobs)


def _classify(kind: str, stream: str, seed: int) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model = digits.build_classifier(kind)
    optimizer = torch.optim.AdamW(model.parameters())
    images, labels = digits.load("test")
    with gensocket.Consumer(stream, device="cpu") as loader:
        start = None
        for batch in loader:
            start = start or time.perf_counter()
            if (left := 1 - (time.perf_counter() - start) / SECONDS) <= 0:
                break
            optimizer.param_groups[0]["lr"] = 5e-3 * left
            optimizer.zero_grad()
            scores = model(batch["image"])
            loss = torch.nn.functional.cross_entropy(scores, batch["label"], label_smoothing=0.1)
            loss.backward()
            optimizer.step()
    return 100 * (model(images).argmax(dim=1) == labels).float().mean().item()
