"""The training loop. It takes any iterable of batches, and knows nothing of streams."""

import itertools
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import UsageError
from gensocket._cli import hydra_app
from gensocket._train import models
from gensocket._train.objective import Objective, Sums
from gensocket._train.settings import Settings

_RECENT_STEPS = 10
_REPORT_INTERVAL = 5.0


class Learner:
    def __init__(self, settings: Settings, task: Objective, device: torch.device) -> None:
        self._settings, self._task, self._device = settings, task, device
        random.seed(settings.seed)
        np.random.seed(settings.seed % 2**32)
        torch.manual_seed(settings.seed)
        self.model = models.build(settings.model, task).to(device)
        optimizer = hydra_app.build(settings.optimizer, "optimizer", _partial_=True)
        try:
            self.optimizer = optimizer(self.model.parameters())
        except (TypeError, ValueError) as error:
            raise UsageError(f"Cannot build the optimizer from its config: {error}") from None
        self.steps = self.samples = 0

    def fit(
        self, loader: Iterable[Any], report: Callable[[dict[str, Any]], None]
    ) -> dict[str, Any]:
        """Train, with a report now and then. Returns the last: the mean of the latest steps."""
        settings = self._settings
        epochs = itertools.count() if settings.epochs is None else range(settings.epochs)
        batches = (batch for _ in epochs for batch in loader)
        recent: deque[Sums] = deque(maxlen=_RECENT_STEPS)
        began = reported = time.monotonic()

        def progress() -> dict[str, Any]:
            figures = self._figures(recent) | {"steps": self.steps, "samples": self.samples}
            return figures | {"samples_per_second": self.samples / (time.monotonic() - began)}

        self.model.train()
        for batch in batches:
            score = self._task.score(self.model, batch, self._device, self.samples)
            if score is None:  # The producer skipped them all.
                continue
            self.optimizer.zero_grad()
            score.loss.backward()
            self.optimizer.step()
            recent.append(score.sums)
            self.steps, self.samples = self.steps + 1, self.samples + score.samples
            if self.steps == settings.max_steps:
                break
            if self.steps == 1 or time.monotonic() - reported > _REPORT_INTERVAL:
                reported = time.monotonic()
                report(progress())
        report(last := progress())
        return last

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Any]) -> dict[str, Any]:
        self.model.eval()
        scores, samples = [], 0
        for batch in batches:
            if score := self._task.score(self.model, batch, self._device, samples):
                scores.append(score.sums)
                samples += score.samples
        return self._figures(scores) | {"samples": samples}

    def _figures(self, scores: Sequence[Sums]) -> dict[str, Any]:
        if not scores:
            raise UsageError("The stream gave no samples. Check its data.")
        stacks = {key: torch.stack([sums[key] for sums in scores]) for key in scores[0]}
        totals = {key: stack.cpu().double().sum(0) for key, stack in stacks.items()}
        return {name: float(value) for name, value in self._task.figures(totals).items()}
