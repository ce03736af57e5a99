"""The training loop. It takes any iterable of batches, and knows nothing of streams."""

import random
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import UsageError
from gensocket._base.seeds import derive_seed
from gensocket._cli.hydra_app import build
from gensocket._train import models
from gensocket._train.settings import Settings
from gensocket._train.task import Sums, Task

RECENT_STEPS = 10


class Trainer:
    """The global generators are seeded afresh for each step, from the seed and the step's number.

    So they have no state to save, and nothing that draws between steps can change the weights.
    """

    def __init__(self, settings: Settings, task: Task, device: torch.device) -> None:
        self._settings, self._task, self._device = settings, task, device
        self._seed(settings.seed)
        self.model = models.build(settings.model, task.facts).to(device)
        self.optimizer = build(settings.optimizer, "optimizer", _args_=[self.model.parameters()])
        self._parts = {"model": self.model, "optimizer": self.optimizer}
        if settings.schedule:
            self._parts["schedule"] = build(settings.schedule, "schedule", _args_=[self.optimizer])
            if isinstance(self._parts["schedule"], torch.optim.lr_scheduler.ReduceLROnPlateau):
                raise UsageError("A schedule is given no metric. Choose one that goes by steps.")
        self.steps, self._samples, self._seconds = 0, 0, 0.0
        self._recent: deque[Sums] = deque(maxlen=RECENT_STEPS)

    def fit(self, batches: Iterable[Any]) -> Iterator[int]:
        """Train until the batches end, or to `max_steps`. Yields each step's number after it."""
        batches, last = iter(batches), self._settings.max_steps
        began = time.monotonic() - self._seconds
        while not (last and self.steps >= last) and (batch := next(batches, None)) is not None:
            self._seed(derive_seed(self._settings.seed, self.steps))
            try:
                score = self._task.score(self.model.train(), batch, self._device, self._samples)
            except ValueError as error:
                if not (self.steps and "more than 1 value per channel" in str(error)):
                    raise
                continue  # Batch normalisation cannot learn from a last batch of one sample.
            if score is None:  # The producer skipped them all.
                continue
            self.optimizer.zero_grad()
            score.loss.backward()
            self.optimizer.step()
            if "schedule" in self._parts:
                self._parts["schedule"].step()
            self._recent.append(score.sums)
            self.steps, self._samples = self.steps + 1, self._samples + score.samples
            self._seconds = time.monotonic() - began
            yield self.steps

    def progress(self) -> dict[str, Any]:
        """The mean of the latest steps. It waits for the device."""
        self.check()
        figures = self._figures(self._recent) | {"steps": self.steps, "samples": self._samples}
        rate = float(self.optimizer.param_groups[0].get("lr") or 0)
        return figures | {"lr": rate, "samples_per_second": self._samples / self._seconds}

    def check(self, weights: bool = False) -> None:
        """Raise unless the latest loss, and perhaps every weight, is finite."""
        values = [*self._recent[-1].values()] if self._recent else []
        values += self.model.parameters() if weights else []
        if not all(value.isfinite().all() for value in values):
            raise UsageError(
                f"Training diverged: the loss or the weights are not finite at step {self.steps}. "
                "Lower optimizer.lr, or check the data. Any earlier checkpoint is kept."
            )

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Any]) -> dict[str, Any]:
        scores, samples = [], 0
        for batch in batches:
            if score := self._task.score(self.model.eval(), batch, self._device, samples):
                scores.append(score.sums)
                samples += score.samples
        return self._figures(scores) | {"samples": samples}

    def state_dict(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._parts.items()}
        return state | {"steps": self.steps, "tally": (self._samples, self._seconds, *self._recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            part.load_state_dict(state[name])
        self.steps, (self._samples, self._seconds, *recent) = state["steps"], state["tally"]
        self._recent.extend(recent)

    def _seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _figures(self, scores: Sequence[Sums]) -> dict[str, Any]:
        if not scores:
            raise UsageError("The stream gave no samples. Check its data.")
        totals: Any = {key: sum(sums[key].cpu().double() for sums in scores) for key in scores[0]}
        return {name: float(value) for name, value in self._task.figures(totals).items()}
