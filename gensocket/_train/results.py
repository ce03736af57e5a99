"""A sweep's results as one table."""

from typing import Any

from gensocket._base.checks import printable
from gensocket._cli.terminal import table


def render(jobs: list[dict[str, Any]]) -> str:
    """`jobs` are the lines of results.jsonl."""
    common = set.intersection(*(set(job["overrides"]) for job in jobs)) if jobs else set()
    rows = [["job", "overrides", "steps", "samples/s", "loss", "accuracy", "measured on"]]
    notes = []
    for job in jobs:
        row = [f"#{job['job']}", " ".join(o for o in job["overrides"] if o not in common) or "-"]
        if "error" in job:
            rows.append([*row, "-", "-", "-", "-", "failed"])
            notes.append(f"#{job['job']} failed: {job['error']}")
            continue
        trained, tested = job["train"], job["held_out"]
        scores = tested or trained
        rows.append(
            [
                *(*row, str(trained["steps"]), f"{trained['samples_per_second']:,.1f}"),
                "diverged" if scores["loss"] is None else f"{scores['loss']:.4f}",
                f"{scores['accuracy']:.1%}",
                f"{tested['samples']:,} held-out samples" if tested else "training data",
            ]
        )
    for stream in dict.fromkeys(job["stream"] for job in jobs if job.get("samples_made")):
        readers = [job for job in jobs if job.get("stream") == stream]
        made = max(job["samples_made"] or 0 for job in readers)
        used = sum(job["train"]["samples"] for job in readers)
        notes.append(f"Stream {stream!r} has made {made:,} samples. The jobs trained on {used:,}.")
    return "\n".join([table(rows), "", *map(printable, notes)])
