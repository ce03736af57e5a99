"""A stream's status in words."""

from typing import Any

from gensocket._base.checks import printable


def headline(status: dict[str, Any]) -> str:
    count = len(status["trainers"])
    parts = [
        f"{status['samples_per_second']:,.1f} samples/s",
        f"{status['samples_made']:,} made",
        f"{count} trainer{'s' * (count != 1)}",
        verdict(status),
    ]
    if status["samples_skipped"]:
        parts.insert(2, f"{status['samples_skipped']} skipped")
    return printable(" | ".join(parts))


def verdict(status: dict[str, Any]) -> str:
    if status["bottleneck"] is None:
        return status["state"]
    slowest = "the producer" if status["bottleneck"] == "producer" else status["bottleneck"]
    return f"bottleneck: {slowest}"


def table(rows: list[list[str]], indent: str = "") -> str:
    """`rows` in aligned columns."""
    rows = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(indent + line for line in lines)
