"""Fitting tables to a producer's model, and measuring them on other noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from gensocket.kit import UsageError
from gensocket.producers._diffusion.base import DiffusionBase
from gensocket.producers._diffusion.fit import Teacher
from gensocket.producers._diffusion.sampler import Sampler, step_through
from gensocket.producers._diffusion.schedulers import check_fittable
from gensocket.producers._diffusion.table import Guesser, Table, TableSolver, mark_of, tabulate

_DDIM_STEPS = 50


@dataclass
class Error:
    """Distance from the finely solved images: the RMS difference of pixels in [0, 1]."""

    overall: float
    median: float
    """Of the images' own errors. It ignores the rare image that turns into another."""

    def within(self, other: "Error") -> bool:
        return self.overall <= other.overall and self.median <= other.median


@dataclass
class Tuned:
    mark: list[float]
    guidance: float
    tables: dict[int, Table]
    errors: dict[int, Error]
    ddim: Error
    ddim_steps: int


@torch.inference_mode()
def tune(
    producer: DiffusionBase, counts: Sequence[int], fine: int, samples: int, test_samples: int
) -> Tuned:
    """A table for each count of steps, fitted to `fine` steps of the `auto` scheduler."""
    from diffusers import DDIMScheduler

    scheduler: Any = getattr(producer._sampler, "scheduler", None)
    check_fittable(scheduler)
    reference = tabulate(scheduler, fine)
    assert reference is not None
    ddim = DDIMScheduler.from_config(
        scheduler.config, thresholding=False, clip_sample=bool(scheduler.config.thresholding)
    )
    ddim_steps = min(_DDIM_STEPS, len(scheduler.alphas_cumprod))
    calls = samples * (fine + sum(counts) - len(counts))
    calls += test_samples * (fine + sum(counts) + ddim_steps)
    with tqdm(total=calls, desc="Fitting", unit=" calls") as bar:
        fitted = _Samples(producer, list(range(samples)), bar.update)
        teacher = Teacher(reference, fitted.trajectory(reference))
        tables = {count: teacher.fit(count, fitted.network, fitted.guess) for count in counts}
        bar.set_description("Testing")
        tested = _Samples(producer, list(range(samples, samples + test_samples)), bar.update)
        images = tested.by_table(reference)
        errors = {count: _error(tested.by_table(tables[count]), images) for count in counts}
        baseline = _error(tested.by_scheduler(ddim, ddim_steps), images)
    sampler = producer._sampler
    return Tuned(mark_of(sampler.model), sampler.guidance, tables, errors, baseline, ddim_steps)


class _Samples:
    """Some of a producer's noise and labels, which its network takes a batch at a time."""

    def __init__(
        self, producer: DiffusionBase, indices: list[int], advance: Callable[[int], object]
    ) -> None:
        self._sampler: Sampler = producer._sampler
        self._noise = self._sampler.noise(producer._generators(indices))
        self._labels = producer._labels(indices)
        self._batch_size, self._advance = producer.batch_size, advance
        self.guess = Guesser(self._sampler.scheduler.config)

    def network(self, states: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
        outputs = []
        columns = (column.split(self._batch_size) for column in (states, times, *self._labels))
        for batch in zip(*columns, strict=True):
            outputs.append(self._sampler.network(*batch))
            self._advance(len(outputs[-1]))
        output = torch.cat(outputs)
        if not output.isfinite().all():
            raise UsageError("The model gave NaN or infinite values. Set producer.dtype=float32.")
        return output

    def trajectory(self, table: Table) -> torch.Tensor:
        solver = TableSolver(table, self.guess, self._noise.device)
        return solver.trajectory(self.network, self._noise)

    def by_table(self, table: Table) -> torch.Tensor:
        solver = TableSolver(table, self.guess, self._noise.device)
        return self._images(solver.state(-1, solver.trajectory(self.network, self._noise)))

    def by_scheduler(self, scheduler: Any, steps: int) -> torch.Tensor:
        return self._images(step_through(scheduler, steps, self.network, self._noise))

    def _images(self, samples: torch.Tensor) -> torch.Tensor:
        batches = samples.split(self._batch_size)
        return torch.cat([self._sampler.decode(batch) for batch in batches]).clamp(0, 1)


def _error(images: torch.Tensor, reference: torch.Tensor) -> Error:
    squares = (images - reference).square().flatten(1).mean(1)
    return Error(squares.mean().sqrt().item(), squares.sqrt().quantile(0.5).item())
