"""A sweep's results as one table."""

from typing import Any

from gensocket._base.checks import printable
from gensocket._cli.terminal import table
from gensocket._train.objective import FIGURES


def render(jobs: list[dict[str, Any]]) -> str:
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
        scores = tested or trained
        rows.append(
            [
                *(*row, str(trained["steps"]), f"{trained['samples_per_second']:,.1f}"),
                *(_figure(scores, key) for key in shown),
                f"{tested['samples']:,} held-out samples" if tested else "training data",
            ]
        )
    for stream in dict.fromkeys(job["stream"] for job in jobs if job.get("samples_made")):
        readers = [job for job in jobs if job.get("stream") == stream]
        made = max(job["samples_made"] or 0 for job in readers)
        used = sum(job["train"]["samples"] for job in readers)
        notes.append(f"Stream {stream!r} has made {made:,} samples. The jobs trained on {used:,}.")
    return "\n".join([table(rows), "", *map(printable, notes)])


def _figure(scores: dict[str, Any], key: str) -> str:
    if scores.get(key) is None:  # JSON has no NaN.
        return "diverged" if key == "loss" else "-"
    return f"{scores[key]:{FIGURES[key]}}"
