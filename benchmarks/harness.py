"""What every benchmark shares: alternating repeats, and the rows that they report.

A benchmark is a module with `run(repeats: int) -> list[Row]`.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass
class Row:
    """One comparison, made within one run."""

    work: str
    unit: str
    figures: dict[str, list[float]] = field(default_factory=dict)
    """Each contender's repeats, ours first. Empty if the row needs hardware that is missing."""
    against: str | None = None
    """The contender that the ratio and its target refer to."""
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        return statistics.median(self.ratios) if self.ratios else None

    @property
    def ratios(self) -> list[float]:
        """Ours over `against` in each repeat, since the machine's speed drifts between them."""
        if not self.figures or self.against is None:
            return []
        pairs = zip(next(iter(self.figures.values())), self.figures[self.against], strict=True)
        return [ours / theirs if theirs else math.inf for ours, theirs in pairs]


def alternate(
    contenders: Mapping[str, Callable[[], float]], repeats: int
) -> dict[str, list[float]]:
    """Measure the contenders in turn, `repeats` times, so that drift touches all alike."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            figures[name].append(measure())
    return figures
