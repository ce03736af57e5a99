"""Students and sparse autoencoders on one frozen model, beside jobs that each run that model.

The model is distilgpt2, and the text is Python's own reference (`pydoc_data`) less its repeated
paragraphs, in sequences of 64 tokens. Some, drawn at random, are held out.
Both sides use the loop of `python -m gensocket.train` with the same seeds, and one process per job.
A job that runs the model calls transformers itself. For autoencoders it stops at the same layer,
and shuffles the same way.

Every process is held to one core, which stands for one GPU, so that sharing gains nothing from
cores that the jobs would leave idle. The clock runs from a common start, with models warmed up and
no batch made ahead, until the last job's last step. Sharing can then be at most 4(T+S)/(T+4S) times
as fast. S is the CPU time of the steps in the four separate jobs, and T is the rest of theirs.

For the KL divergence, three students start from the same weights and take the same batches, with
64 tokens a position or all the logits. Each is scored against the teacher's whole distribution on
held-out text. They train for a short time, so this compares the targets and not finished models.
"""

import contextlib
import dataclasses
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pydoc_data.topics import topics
from typing import Any

import torch
from hydra import compose, initialize_config_module

import gensocket
from benchmarks import processes
from benchmarks.harness import Row
from gensocket._cli import hydra_app
from gensocket._train.distill import Distill
from gensocket._train.loop import Trainer
from gensocket._train.sae import Autoencode
from gensocket._train.settings import Settings
from gensocket.kit import as_producer
from gensocket.producers.encode import Encode
from gensocket.producers.shuffle import Shuffle

NAME, MODEL = "benchmark-teacher", "distilbert/distilgpt2"
OURS, OWN = "gensocket", "the model in each job"
SEQUENCES, LENGTH, TOP_K = 4, 64, 64
STUDENT_BATCHES, AUTOENCODER_BATCHES, KL_BATCHES, HELD_OUT_BATCHES = 8, 24, 48, 4
RATES = (3e-3, 1e-2, 1e-3, 3e-4)
BLOCKS = 3
LAYER = f"transformer.h.{BLOCKS - 1}"
CPU = torch.device("cpu")
_PATIENCE = 600
_Batch = dict[str, torch.Tensor]


def _task(kind: Any, **widths: int) -> Any:
    """For a stream of tokens, with so many values for each in these fields."""
    shapes = {name: [SEQUENCES, LENGTH, width] for name, width in widths.items()}
    fields = {name: {"shape": shape, "dtype": "float32"} for name, shape in shapes.items()}
    fields["input_ids"] = {"shape": [SEQUENCES, LENGTH], "dtype": "int64"}
    return kind({"fields": fields, "vocab_size": 50257}, Settings({}))


SPARSE, FULL = _task(Distill, top_ids=TOP_K, top_logprobs=TOP_K), _task(Distill, logits=50257)


@dataclasses.dataclass
class Work:
    task: Distill | Autoencode
    text: list[_Batch]
    held_out: list[_Batch]

    def directly(self) -> Callable[[_Batch], _Batch]:
        model = _model()
        if self.task.name == "sae":
            body = model.transformer
            body.h, body.ln_f = body.h[:BLOCKS], torch.nn.Identity()

        @torch.no_grad()
        def outputs(batch: _Batch) -> _Batch:
            if self.task.name == "sae":
                return batch | {LAYER: body(**batch, use_cache=False).last_hidden_state}
            top = model(**batch, use_cache=False).logits.log_softmax(-1).topk(TOP_K)
            return batch | {"top_ids": top.indices, "top_logprobs": top.values}

        return outputs

    def shuffled(self, source: Any) -> Any:
        if self.task.name != "sae":
            return source
        return Shuffle(source=source, capacity=2048, batch_size=1024, flatten=True)


class Once(gensocket.Producer):
    """One epoch, made after `start`. A server that reads on into the next waits for `done`."""

    def __init__(self, made: Iterable[_Batch], start: Any, done: Any) -> None:
        self._made, self._start, self._done = made, start, done

    def batches(self, epoch: int) -> Iterator[_Batch]:
        if epoch:
            self._done.wait(_PATIENCE)
        else:
            self._start.wait(_PATIENCE)
        yield from self._made


class WarmEncode(Encode):
    def setup(self, device: torch.device, seed: int) -> None:
        super().setup(device, seed)
        self.transform({"input_ids": torch.zeros(SEQUENCES, LENGTH, dtype=torch.int64)})


def run(repeats: int) -> list[Row]:
    text, held_out = _text()
    rows = []
    with ProcessPoolExecutor(len(RATES) + 1, processes.CONTEXT, _one_core) as pool:
        for kind, task, count in (
            ("students, 128 wide", SPARSE, STUDENT_BATCHES),
            (
                "autoencoders, 4× their input",
                _task(Autoencode, **{LAYER: 768}),
                AUTOENCODER_BATCHES,
            ),
        ):
            work = Work(task, text[:count], [])
            work.held_out = list(map(work.directly(), held_out))
            rows += speed(kind, work, pool, repeats)
    return [*rows, divergence(text[:KL_BATCHES], held_out, repeats)]


def speed(kind: str, work: Work, pool: Executor, repeats: int) -> list[Row]:
    gains: dict[str, list[float]] = {OURS: [], "the limit": []}
    losses: dict[str, list[float]] = {OURS: [], OWN: []}
    alone: dict[str, list[float]] = {OURS: [], OWN: []}
    tokens, times = len(work.text) * SEQUENCES * LENGTH, []
    for _ in range(repeats):
        jobs = {name: _race(work, RATES, name == OURS, pool) for name in losses}
        t, s = (statistics.mean(job[key] for job in jobs[OWN]) for key in "TS")
        times.append((t, s))
        gains[OURS].append(_seconds(jobs[OWN]) / _seconds(jobs[OURS]))
        gains["the limit"].append(len(RATES) * (t + s) / (t + len(RATES) * s))
        for name in losses:
            losses[name].append(statistics.mean(job["loss"] for job in jobs[name]))
            alone[name].append(tokens / _seconds(_race(work, RATES[:1], name == OURS, pool)))
    t, s = (statistics.median(column) for column in zip(*times, strict=True))
    four, note = f"Four {kind}, on distilgpt2", f"T = {t:.2f} s, S = {s:.2f} s, {tokens:,} tokens"
    return [
        Row(four, "× the speed of separate jobs", gains, "the limit", at_least=0.9, note=note),
        Row(f"{four}: held-out loss", "mean", losses, OWN, at_least=0.999, at_most=1.001),
        Row(f"One of the {kind}, alone", "tokens/s", alone, OWN, at_least=0.95),
    ]


def divergence(text: list[_Batch], held_out: list[_Batch], repeats: int) -> Row:
    model = _model().requires_grad_(False)

    def taught(batch: _Batch) -> _Batch:
        return batch | {"logits": model(**batch, use_cache=False).logits}

    tests = list(map(taught, held_out))
    teachers = (torch.distributions.Categorical(logits=test["logits"]) for test in tests)
    entropy = statistics.mean(teacher.entropy().mean().item() for teacher in teachers)
    # These take the logits from the batch, so that the teacher runs once for all three.
    encode = functools.partial(Encode, source=tests, model=torch.nn.Identity(), field="logits")
    stages = {name: encode(output=name, top_k=TOP_K) for name in ("sampled_logits", "top_logits")}
    figures: dict[str, list[float]] = {name: [] for name in (*stages, "full logits")}
    for stage in stages.values():
        stage.setup(CPU, 0)
    for seed in range(repeats):
        students = {n: _trainer(SPARSE if n in stages else FULL, f"seed={seed}") for n in figures}
        for batch in map(taught, text):
            for name, student in students.items():
                list(student.fit([stages[name].transform(batch) if name in stages else batch]))
        for name, student in students.items():
            judge = _trainer(FULL)
            judge.model = student.model
            figures[name].append(judge.evaluate(tests)["loss"] - entropy)
    note = f"{len(text)} steps of {SEQUENCES}×{LENGTH} tokens; top_k={TOP_K}"
    return Row("A student's held-out KL from distilgpt2", "nats", figures, "full logits", note=note)


def _race(work: Work, rates: Iterable[float], shared: bool, pool: Executor) -> list[dict[str, Any]]:
    rates = list(rates)
    with processes.CONTEXT.Manager() as manager:
        start, done = manager.Barrier(len(rates) + shared), manager.Event()
        server = [pool.submit(_serve, work, len(rates), start, done)] if shared else []
        stopped = manager.Barrier(len(rates))
        jobs = [pool.submit(_job, work, rate, shared, start, stopped) for rate in rates]
        try:
            return [job.result(_PATIENCE) for job in jobs]
        finally:
            done.set()
            for one in server:
                one.result(_PATIENCE)


def _serve(work: Work, trainers: int, start: Any, done: Any) -> None:
    keys: dict[str, Any] = {"output": "top_logits", "top_k": TOP_K}
    if work.task.name == "sae":
        keys = {"output": None, "layers": [LAYER]}
    stage = WarmEncode(source=Once(work.text, start, done), model=MODEL, field="input_ids", **keys)
    with gensocket.Server(work.shuffled(stage), NAME, device="cpu", min_consumers=trainers):
        done.wait(_PATIENCE)


def _job(work: Work, rate: float, shared: bool, start: Any, stopped: Any) -> dict[str, Any]:
    list(_trainer(work.task).fit(work.held_out[:1]))
    trainer, stepping = _trainer(work.task, f"optimizer.lr={rate}"), 0.0

    def timed(batches: Iterable[_Batch]) -> Iterator[_Batch]:
        nonlocal stepping
        for batch in batches:
            before = time.thread_time()
            yield batch
            stepping += time.thread_time() - before

    with contextlib.ExitStack() as stack:
        if shared:
            options = {"fields": work.task.fields, "connect_timeout": _PATIENCE}
            batches = stack.enter_context(gensocket.Consumer(NAME, **options))
        else:
            outputs = work.directly()
            outputs(work.text[0])
            producer = work.shuffled(as_producer(map(outputs, work.text), "source"))
            stack.enter_context(contextlib.closing(producer)).setup(CPU, 0)
            batches = producer.batches(0)
        start.wait(_PATIENCE)
        began, cpu = time.monotonic(), time.process_time()
        list(trainer.fit(timed(batches)))
        result = {"began": began, "ended": time.monotonic(), "S": stepping}
        result["T"] = time.process_time() - cpu - stepping
        stopped.wait(_PATIENCE)  # Evaluating would take time from those that still train.
    return result | {"loss": trainer.evaluate(work.held_out)["loss"]}


def _seconds(jobs: list[dict[str, Any]]) -> float:
    return max(job["ended"] for job in jobs) - min(job["began"] for job in jobs)


def _one_core() -> None:
    torch.set_num_threads(1)
    _model()  # Its imports may still use every core.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def _trainer(task: Distill | Autoencode, *overrides: str) -> Trainer:
    with initialize_config_module("gensocket.conf", version_base="1.3"):
        config = compose("train", [f"task={task.name}", "epochs=1", *overrides])
    return Trainer(Settings(hydra_app.resolve(config)), task, CPU)


def _model() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL).eval()


def _text() -> tuple[list[_Batch], list[_Batch]]:
    """Batches to train on, and held-out ones."""
    from transformers import AutoTokenizer

    paragraphs = (" ".join(one.split()) for topic in topics.values() for one in topic.split("\n\n"))
    text = "\n".join(dict.fromkeys(paragraphs))
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"])
    sequences = ids.unfold(0, LENGTH, LENGTH)
    sequences = sequences[
        torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    ]
    batches = [{"input_ids": rows.clone()} for rows in sequences.split(SEQUENCES)]
    return batches[HELD_OUT_BATCHES:], batches[:HELD_OUT_BATCHES]
