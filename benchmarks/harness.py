"""What every benchmark shares: alternating repeats, and the rows that they report.

A benchmark is a module with `run(repeats: int) -> list[Row]`.
"""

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
        """Our median over that of `against`."""
        if not self.figures or self.against is None:
            return None
        ours = next(iter(self.figures.values()))
        return statistics.median(ours) / statistics.median(self.figures[self.against])


def alternate(
    contenders: Mapping[str, Callable[[], float]], repeats: int
) -> dict[str, list[float]]:
    """Measure the contenders in turn, `repeats` times, so that drift touches all alike."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            figures[name].append(measure())
    return figures
