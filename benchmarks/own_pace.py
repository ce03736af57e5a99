"""Trainers of unequal speed on one stream, with `on_lag="own_pace"` and with `"wait"`.

The server and each trainer are processes. A step is a sleep, of 10 ms for the fastest, so the
trainers do not compete for cores. The source is shuffled, has 100 batches of 32 samples, and sleeps
4 ms for each batch. The trainers start together, and all stop once the slowest has had a pass,
except the latecomers, which read for 8 s. The stream has no seed. Each
checks that no batch is torn, and that every pass has each sample once.

A trainer's rate runs from its first batch to its last. Its rate alone is taken in the same repeat,
over 2 s on a server of its own, with the default `on_lag`. The samples made include those that were
read ahead and never used.
"""

import contextlib
import os
import time
from dataclasses import dataclass
from typing import Any

import torch

import gensocket
from benchmarks.harness import Row
from benchmarks.processes import CONTEXT, DEADLINE, started

BATCHES, BATCH_SIZE = 100, 32
STEP, MAKING, ALONE, LATE_SECONDS = 0.01, 0.004, 2.0, 8.0
THREE, EIGHT = (1, 2, 10), (1, 1.4, 2, 2.7, 3.7, 5.2, 7.2, 10)
"""Step times, as multiples of `STEP`."""


class Slow(gensocket.Producer):
    size, batch_size, shuffle = BATCHES * BATCH_SIZE, BATCH_SIZE, True

    def __init__(self, made: Any) -> None:
        self._made = made

    def make(self, indices: list[int], epoch: int) -> dict[str, torch.Tensor]:
        time.sleep(MAKING)
        self._made.value += len(indices)
        index = torch.tensor(indices)
        return {"index": index, "data": index[:, None].repeat(1, 128)}


@dataclass
class Outcome:
    rates: list[float]
    """Each trainer's samples a second."""
    most: int
    """The samples of the trainer that had most."""
    made: int


def run(repeats: int) -> list[Row]:
    alone, own, waiting, eight, late = [], [], [], [], []
    for _ in range(repeats):
        alone.append([_race((step,), "wait", ALONE).rates[0] for step in THREE])
        own.append(_race(THREE, "own_pace"))
        waiting.append(_race(THREE, "wait"))
        eight.append(_race(EIGHT, "own_pace"))
        late.append(_race((1, 1, 1, 1), "wait", LATE_SECONDS, apart=0.37))
    rows = []
    for number, step in enumerate(THREE):
        figures = {
            "`own_pace`": [outcome.rates[number] for outcome in own],
            "`wait`": [outcome.rates[number] for outcome in waiting],
            "alone": [rates[number] for rates in alone],
        }
        work = f"Step times of 1, 2 and 10: the trainer at {step}"
        rows.append(Row(work, "samples/s", figures, "alone", at_least=0.97))
    fastest = "read by the fastest trainer"
    for work, outcomes, at_most in (
        ("Step times of 1, 2 and 10, `own_pace`", own, 1.1),
        ("Eight step times from 1 to 10, `own_pace`", eight, 1.1),
        ("Four that join 0.37 s apart, `wait`", late, 1.1),
    ):
        figures = {"made": [o.made for o in outcomes], fastest: [o.most for o in outcomes]}
        rows.append(Row(work, "samples", figures, fastest, at_most=at_most))
    return rows


def _race(
    steps: tuple[float, ...], on_lag: str, seconds: float | None = None, apart: float = 0
) -> Outcome:
    """Run until every trainer has had a whole pass, or for `seconds` from the first's start."""
    name, made = f"own-pace-{os.getpid()}", CONTEXT.RawValue("q")
    passes, results = CONTEXT.RawArray("q", len(steps)), CONTEXT.Queue()
    with contextlib.ExitStack() as stack:
        stack.enter_context(started(_serve, name, made, 1 if apart else len(steps)))
        for number, step in enumerate(steps):
            left = seconds and seconds - number * apart
            arguments = name, on_lag, step * STEP, left, number, passes, results
            stack.enter_context(started(_train, *arguments))
            time.sleep(apart)
        reports = []
        for _ in steps:
            if isinstance(report := results.get(timeout=DEADLINE), Exception):
                raise report
            reports.append(report)
        _, rates, counts = zip(*sorted(reports), strict=True)
        return Outcome(list(rates), max(counts), made.value)


def _serve(name: str, made: Any, trainers: int) -> None:
    gensocket.serve(Slow(made), name, min_consumers=trainers)


def _train(
    name: str,
    on_lag: Any,
    step: float,
    seconds: float | None,
    number: int,
    passes: Any,
    results: Any,
) -> None:
    times: list[float] = []
    try:
        with gensocket.Consumer(name, on_lag=on_lag) as loader:
            while True:
                seen: set[int] = set()
                for batch in loader:
                    times.append(time.perf_counter())
                    _check(batch, seen)
                    passes[number] += len(seen) == Slow.size
                    if all(passes) if seconds is None else times[-1] - times[0] >= seconds:
                        rate = (len(times) - 1) * BATCH_SIZE / (times[-1] - times[0])
                        results.put((number, rate, len(times) * BATCH_SIZE))
                        return
                    time.sleep(step)
                if seen != set(range(Slow.size)):
                    raise AssertionError(f"a pass gave {len(seen)} of {Slow.size} samples")
    except Exception as error:
        results.put(error)


def _check(batch: dict[str, torch.Tensor], seen: set[int]) -> None:
    if (batch["data"] != batch["index"][:, None]).any():
        raise AssertionError("a batch is torn")
    before = len(seen)
    seen.update(batch["index"].tolist())
    if len(seen) != before + BATCH_SIZE:
        raise AssertionError("a batch is short, or repeats a sample of its pass")
