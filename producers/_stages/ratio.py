"""Which source each place of a mix belongs to."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gensocket.kit import UsageError, checks, derive_seed

_LONGEST_ROUND = 100_000


class Portion(NamedTuple):
    """One source's part of a batch."""

    rows: list[int]
    numbers: list[int]
    """For each row, how many samples of this source come before it in the stream."""


Plan = dict[str, Portion]


class Ratio:
    """Deals the stream in rounds, each holding every source's exact share, evenly spread.

    Each round starts at a random point of the pattern. A fixed pattern would hand one source to
    whoever takes every n-th sample.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        self.shares = dict(zip(weights, _whole_numbers(weights), strict=True))
        counts = list(self.shares.values())
        due = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
        self._pattern = np.repeat(np.arange(len(counts)), counts)[np.argsort(due, kind="stable")]
        self._slots = [np.flatnonzero(self._pattern == source) for source in range(len(counts))]

    def locate(self, indices: list[int], seed: int) -> Plan:
        """What each source adds to the batch of these places."""
        length = len(self._pattern)
        rounds, steps = np.divmod(np.array(indices, np.int64), length)
        starts = {r: derive_seed(seed, "round", r) % length for r in set(rounds.tolist())}
        start = np.array([starts[r] for r in rounds.tolist()], np.int64)
        slot = (start + steps) % length
        plan = {}
        for source, (name, share) in enumerate(self.shares.items()):
            rows = np.flatnonzero(self._pattern[slot] == source)
            own = self._slots[source]
            before = (own.searchsorted(slot[rows]) - own.searchsorted(start[rows])) % max(share, 1)
            plan[name] = Portion(rows.tolist(), (rounds[rows] * share + before).tolist())
        return plan


def _whole_numbers(weights: Mapping[str, float]) -> list[int]:
    for name, weight in weights.items():
        checks.number(f"weights.{name}", weight, least=0)
    total = sum(weights.values())
    if not total:
        raise UsageError("At least one source needs a weight above 0.")
    parts = [Fraction(w / total).limit_denominator(_LONGEST_ROUND) for w in weights.values()]
    length = min(math.lcm(*(part.denominator for part in parts)), _LONGEST_ROUND)
    counts = [round(part * length) for part in parts]
    for (name, weight), count in zip(weights.items(), counts, strict=True):
        if weight and not count:
            raise UsageError(
                f"weights.{name} is under 1/{_LONGEST_ROUND} of the total. Raise it, or make it 0."
            )
    return counts
