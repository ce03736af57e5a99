"""Rows as a Markdown table and a plot, and their place in the docs."""

import datetime
import os
import re
import statistics
from pathlib import Path

import torch

from benchmarks.harness import Row

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {model[1] if model else 'a CPU'}, torch {torch.__version__}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _spread(values: list[float]) -> str:
    low, high = _number(min(values)), _number(max(values))
    return f" ({low}–{high})" * (low != high)


def _figure(values: list[float]) -> str:
    return _number(statistics.median(values)) + _spread(values)


def is_met(row: Row) -> bool:
    ratio = row.ratio
    too_low = ratio is not None and row.at_least is not None and ratio < row.at_least
    too_high = ratio is not None and row.at_most is not None and ratio > row.at_most
    return not (too_low or too_high)


def table(rows: list[Row]) -> str:
    lines = [
        "| Work | Unit | Median (range) | Ratio (range) | Target ratio |",
        "|---|---|---|---|---|",
    ]
    for row in rows:
        figures = "<br>".join(f"{name}: {_figure(values)}" for name, values in row.figures.items())
        limits = ("≥", row.at_least), ("≤", row.at_most)
        bounds = [f"{sign} {n:g}" for sign, n in limits if n is not None]
        ratio = "" if row.ratio is None else f"**{_number(row.ratio)}**{_spread(row.ratios)}"
        verdict = (
            "" if row.ratio is None or not bounds else ": met" if is_met(row) else ": **missed**"
        )
        against = f" of {row.against}" if ratio and len(row.figures) > 2 else ""
        work = f"{row.work}. {row.note}" if row.note else row.work
        cells = [
            work,
            row.unit,
            figures or "**not run**",
            ratio + against,
            ", ".join(bounds) + verdict,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(rows: list[Row], path: Path) -> None:
    """A panel for each row: the medians as bars, and the ranges as whiskers."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.figures]
    heights = [len(row.figures) + 0.5 for row in rows]
    figure = Figure(figsize=(8, 0.22 * sum(heights) + 0.75 * len(rows)), layout="constrained")
    panels = figure.subplots(len(rows), squeeze=False, height_ratios=heights)[:, 0]
    for row, panel in zip(rows, panels, strict=True):
        for place, values in enumerate(row.figures.values()):
            middle = statistics.median(values)
            whiskers = [[middle - min(values)], [max(values) - middle]]
            panel.barh(place, middle, xerr=whiskers, color="#b0b7c0" if place else "#2166ac")
            panel.text(max(values), place, f" {_number(middle)}", va="center", fontsize=8)
        panel.set_yticks(range(len(row.figures)), [n.replace("`", "") for n in row.figures])
        panel.set_title(row.work.replace("`", ""), loc="right", fontsize=9)
        better = "more" if row.at_least or "/s" in row.unit else "less"
        panel.set_xlabel(f"{row.unit} ({better} is better)", fontsize=8, labelpad=1)
        panel.margins(x=0.1)
        panel.invert_yaxis()
        panel.tick_params(labelsize=8)
        panel.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=80)


def section(name: str, rows: list[Row], repeats: int, picture: str) -> str:
    command = f"python -m benchmarks {name} --repeats {repeats}"
    method = f"`{command}`, on {hardware()}, {datetime.date.today()}."
    return f"{table(rows)}\n\n{method} [As bars]({picture})."


def replace_section(page: str, name: str, text: str) -> str:
    """`page` with `text` between that benchmark's two markers."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    return f"{page[: page.index(start)]}{start}\n{text}\n{page[page.index(end) :]}"
