"""Which prompt each sample gets."""

import numpy as np

from gensocket.kit import UsageError, derive_seed
from gensocket.producers._diffusion.classes import Weights, class_shares, draw
from gensocket.producers._diffusion.noise import uniforms
from gensocket.producers._diffusion.prompts import Prompts


class PromptOrder:
    """All prompts in turn, or each drawn by the weight of its class."""

    def __init__(self, prompts: Prompts, weights: Weights | None, seed: int, split: str) -> None:
        self._weighted, self._seed, self._split = weights is not None, seed, split
        if weights is None:
            # Shuffled, because files are often sorted by class. RandomState's stream is frozen.
            bits = np.random.MT19937(derive_seed(seed, split, "prompts"))
            self._order = np.random.RandomState(bits).permutation(len(prompts.texts))
            return
        if not prompts.labels:
            raise UsageError("class_weights needs classes, or a prompt file with a 'label' column.")
        shares = class_shares(weights, prompts.classes)
        counts = np.bincount(prompts.labels, minlength=len(shares))
        for label in np.flatnonzero((shares > 0) & (counts == 0)):
            raise UsageError(f"The class {prompts.classes[label]!r} has a weight but no prompt.")
        self._shares = shares[prompts.labels] / counts[prompts.labels]

    def choose(self, indices: list[int]) -> list[int]:
        """The number of each sample's prompt."""
        if self._weighted:
            return draw(self._shares, uniforms(self._seed, self._split, indices, "label"))
        return [int(self._order[index % len(self._order)]) for index in indices]
