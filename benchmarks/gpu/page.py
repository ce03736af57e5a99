"""The check's report, as Markdown."""

import dataclasses
import datetime
import re
from collections.abc import Mapping

from benchmarks.gpu.parts import PASSED, Result
from benchmarks.report import table
from gensocket._base.checks import printable

_MOST_OUTPUT = 30_000
_PROGRESS_BAR = re.compile(r"^.*\d%\|.*\]\n+", re.MULTILINE)
_REHEARSAL = (
    "**A rehearsal**, at a tiny size on the CPU and the simulated driver. It says nothing about a "
    "GPU, its figures mean nothing, and no target is judged."
)


def summary(results: Mapping[str, Result]) -> str:
    passed = sum(result.status == PASSED for result in results.values())
    others = [f"{name}: {one.status}" for name, one in results.items() if one.status != PASSED]
    return f"{passed} of {len(results)} parts passed." + f" {'; '.join(others)}." * bool(others)


def render(command: str, machine: str, results: Mapping[str, Result], rehearsal: bool) -> str:
    blocks = ["# gensocket's GPU check", f"`{command}`, {datetime.date.today()}."]
    blocks += [_REHEARSAL] * rehearsal
    blocks += [summary(results), _parts(results), "## Machine", _quoted(machine)]
    if rows := [row for result in results.values() for row in result.rows]:
        if rehearsal:
            rows = [dataclasses.replace(row, at_least=None, at_most=None) for row in rows]
        blocks += ["## Figures", "The models have random weights.", table(rows)]
    for name, result in results.items():
        # Also of a part that passed: a warning may tell of a fallback that explains its figure.
        if output := _PROGRESS_BAR.sub("", result.output).strip():
            blocks += [f"## Output of {name}", _quoted(output)]
    return "\n\n".join(blocks) + "\n"


def _parts(results: Mapping[str, Result]) -> str:
    lines = ["| Part | Result | Detail | Seconds |", "|---|---|---|---|"]
    for name, result in results.items():
        status = result.status if result.status == PASSED else f"**{result.status}**"
        lines.append(f"| {name} | {status} | {result.detail} | {result.seconds:.0f} |")
    return "\n".join(lines)


def _quoted(output: str) -> str:
    """A code block that nothing in `output` can end."""
    if len(output) > _MOST_OUTPUT:
        half = _MOST_OUTPUT // 2
        output = f"{output[:half]}\n[... cut ...]\n{output[-half:]}"
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", output))])
    return f"{fence}text\n{printable(output).strip()}\n{fence}"
