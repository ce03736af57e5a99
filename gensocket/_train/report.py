"""Figures: a job's in its log, its bar, metrics.jsonl and TensorBoard, and a sweep's in a table."""

import logging
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import msgspec
from tqdm import tqdm

from gensocket._base.checks import printable
from gensocket._cli.terminal import table
from gensocket._train.loop import RECENT_STEPS, Trainer

log = logging.getLogger(__name__)
FIGURES = {
    **dict.fromkeys(("loss", "text_loss"), ".4f"),
    **{"accuracy": ".1%", "explained": ".1%", "active": ".1f", "dead": ".1%"},
}
"""Every figure that a task reports, and how it is shown."""
MAX_WORKERS = 8
_LINE_INTERVAL, _BAR_INTERVAL = 5.0, 0.2


class Report:
    """Of job `number` of a sweep, or of a lone one, which is to take `total` steps."""

    def __init__(self, folder: Path, number: int | None, trainer: Trainer, total: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._label = "" if number is None else f"#{number} "
        self._row = (number or 0) % MAX_WORKERS
        self._trainer, self._total, self._first = trainer, total, trainer.steps + 1
        self._began = self._said = self._drawn = 0.0
        self._has_bar = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        # A killed run may have logged steps that its checkpoint lacks.
        self.board = SummaryWriter(str(folder), purge_step=self._first, flush_secs=5)
        self._file = folder / "metrics.jsonl"
        lines = self._file.read_bytes().split(b"\n")[:-1] if self._file.exists() else []
        kept = (line + b"\n" for line in lines if msgspec.json.decode(line)["steps"] < self._first)
        self._file.write_bytes(b"".join(kept))

    def say(self, text: str) -> None:
        if self._has_bar:  # The bars are drawn again below the text.
            print("\r\x1b[J", end="", file=sys.stderr, flush=True)
        log.info("%s%s", self._label, printable(text))

    def step(self) -> None:
        """On a terminal there is a bar, and elsewhere a line now and then."""
        now, steps, has_bar = time.monotonic(), self._trainer.steps, self._has_bar
        if (is_due := now - self._said > _LINE_INTERVAL) or steps % RECENT_STEPS == 0:
            self._latest = _shown(self.trained(aloud=is_due and not has_bar))
            self._said, self._began = now if is_due else self._said, self._began or now
        if has_bar and now - self._drawn > _BAR_INTERVAL:
            self._drawn, width = now, shutil.get_terminal_size().columns - 1
            about: Any = {"prefix": self._label.strip(), "unit": "step", "postfix": self._latest}
            seconds = now - self._began
            bar = tqdm.format_meter(
                steps, self._total, seconds, width, initial=self._first, **about
            )
            # In one write, as a sweep's processes share the cursor, and tqdm has no lock for them.
            down, up = "\n" * self._row, "\x1b[A" * self._row
            os.write(sys.stderr.fileno(), f"{down}\r{bar}\x1b[K{up}\r".encode())

    def trained(self, aloud: bool = True) -> dict[str, Any]:
        self._record("train", now := self._trainer.progress(), now)
        if aloud:
            rate = f"{now['samples_per_second']:,.1f} samples/s"
            self.say(f"step {now['steps']}: {_shown(now)}, {rate}")
        return now

    def tested(self, figures: dict[str, Any]) -> dict[str, Any]:
        steps = self._trainer.steps
        self._record("held_out", figures, {"steps": steps, "held_out": figures})
        self.say(f"Held out at step {steps} ({figures['samples']:,} samples): {_shown(figures)}")
        return figures

    def _record(self, group: str, figures: dict[str, Any], line: dict[str, Any]) -> None:
        for key in figures.keys() - {"steps", "samples"}:
            self.board.add_scalar(f"{group}/{key}", figures[key], line["steps"])
        with self._file.open("ab") as file:
            file.write(msgspec.json.encode(line) + b"\n")


def results(jobs: list[dict[str, Any]]) -> str:
    """`jobs` are the lines of results.jsonl."""
    common = set.intersection(*(set(job["overrides"]) for job in jobs)) if jobs else set()
    shown = [key for key in FIGURES if any(key in job.get("train", ()) for job in jobs)]
    rows = [["job", "overrides", "steps", "samples/s", *shown, "measured on"]]
    notes = []
    for job in jobs:
        row = [f"#{job['job']}", " ".join(o for o in job["overrides"] if o not in common) or "-"]
        if "error" in job:
            rows.append([*row, "-", "-", *("-" for _ in shown), "failed"])
            notes.append(f"#{job['job']} failed: {job['error']}")
            continue
        trained, tested = job["train"], job["held_out"]
        row += [str(trained["steps"]), f"{trained['samples_per_second']:,.1f}"]
        row += [_cell(tested or trained, key) for key in shown]
        data = f"{tested['samples']:,} held-out samples" if tested else "training data"
        rows.append([*row, data])
    for stream in dict.fromkeys(job["stream"] for job in jobs if job.get("samples_made")):
        readers = [job for job in jobs if job.get("stream") == stream]
        made = max(job["samples_made"] or 0 for job in readers)
        used = sum(job["train"]["samples"] for job in readers)
        notes.append(f"Stream {stream!r} has made {made:,} samples. The jobs trained on {used:,}.")
    return "\n".join([table(rows), "", *map(printable, notes)])


def _shown(figures: dict[str, Any]) -> str:
    return ", ".join(f"{key} {_cell(figures, key)}" for key in FIGURES if key in figures)


def _cell(figures: dict[str, Any], key: str) -> str:
    return "-" if figures.get(key) is None else f"{figures[key]:{FIGURES[key]}}"  # JSON has no NaN.
