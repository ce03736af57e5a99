"""The training loop. It takes any iterable of batches, and knows nothing of streams."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from gensocket._base.errors import UsageError
from gensocket._cli import hydra_app
from gensocket._train import models
from gensocket._train.settings import Settings
from gensocket._train.task import Task

_RECENT_STEPS = 10
_REPORT_INTERVAL = 5.0
_Score = tuple[torch.Tensor, torch.Tensor, int]
"""A batch's summed loss, its right answers, and its size."""


class Learner:
    def __init__(self, settings: Settings, task: Task, device: torch.device) -> None:
        self._settings, self._task, self._device = settings, task, device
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
        recent: deque[_Score] = deque(maxlen=_RECENT_STEPS)
        began = reported = time.monotonic()

        def progress() -> dict[str, Any]:
            figures = _mean(recent) | {"steps": self.steps, "samples": self.samples}
            return figures | {"samples_per_second": self.samples / (time.monotonic() - began)}

        self.model.train()
        for batch in batches:
            inputs, answers = self._task.pose(batch, self._device, self.samples)
            if not len(answers):  # The producer skipped them all.
                continue
            loss, score = self._score(inputs, answers)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            recent.append(score)
            self.steps, self.samples = self.steps + 1, self.samples + len(answers)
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
            inputs, answers = self._task.pose(batch, self._device, samples)
            if len(answers):
                scores.append(self._score(inputs, answers)[1])
                samples += len(answers)
        return _mean(scores) | {"samples": samples}

    def _score(self, inputs: torch.Tensor, answers: torch.Tensor) -> tuple[torch.Tensor, _Score]:
        logits, count = self.model(inputs), len(answers)
        loss = nn.functional.cross_entropy(logits, answers)
        return loss, (loss.detach() * count, (logits.argmax(1) == answers).sum(), count)


def _mean(scores: Iterable[_Score]) -> dict[str, Any]:
    if not (columns := list(zip(*scores, strict=True))):
        raise UsageError("The stream gave no samples. Check its data.")
    loss, right, count = (float(sum(column)) for column in columns)
    return {"loss": loss / count, "accuracy": right / count}
