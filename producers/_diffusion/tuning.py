"""Fitting tables to a producer's model, and measuring them on other noise."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from gensocket.kit import UsageError
from gensocket.producers._diffusion.base import DiffusionBase, has_bfloat16
from gensocket.producers._diffusion.fit import Teacher
from gensocket.producers._diffusion.refine import Batch, refine
from gensocket.producers._diffusion.sampler import Sampler, step_through
from gensocket.producers._diffusion.schedulers import check_fittable
from gensocket.producers._diffusion.solver import Guesser, Solver
from gensocket.producers._diffusion.solver_file import mark_of
from gensocket.producers._diffusion.table import Table, noise_levels, tabulate

_DDIM_STEPS = 50
_MOST_DDIM_ERROR = 0.05
"""Its clipping can lead it astray, above all on a briefly trained model."""
_MOST_IN_A_ROUND = 64
_BFLOAT16_MARGIN = 1.1
"""By how much bfloat16 may raise a table's error, and still be the default for it."""


@dataclass
class Error:
    """Distance from the finely solved images: the RMS difference of pixels in [0, 1]."""

    overall: float
    median: float
    """Of the images' own errors. It ignores the rare image that turns into another."""

    def within(self, other: "Error", margin: float = 1) -> bool:
        return self.overall <= margin * other.overall and self.median <= margin * other.median


@dataclass
class Tuned:
    mark: list[float]
    guidance: float
    levels: list[tuple[int, float]]
    tables: dict[int, Table]
    errors: dict[int, Error]
    ddim: Error
    ddim_steps: int

    @property
    def ddim_strays(self) -> bool:
        return self.ddim.median > _MOST_DDIM_ERROR

    @property
    def enough(self) -> list[int]:
        """The counts of steps that are as exact as DDIM, if that is a guide."""
        counts = [count for count, error in self.errors.items() if error.within(self.ddim)]
        return [] if self.ddim_strays else counts


@torch.no_grad()
def tune(
    producer: DiffusionBase,
    counts: Sequence[int],
    chosen: int | None,
    fine: int,
    rounds: int,
    samples: int,
    test_samples: int,
) -> Tuned:
    """A table for each count of steps, fitted to `fine` steps of the `auto` scheduler.

    Refining is slow. So it is for the `chosen` count, or else for each until one is enough.
    The producer is of no more use afterwards.
    """
    from diffusers import DDIMScheduler

    scheduler: Any = getattr(producer._sampler, "scheduler", None)
    check_fittable(scheduler)
    reference = tabulate(scheduler, fine)
    assert reference is not None
    ddim = DDIMScheduler.from_config(
        scheduler.config, thresholding=False, clip_sample=bool(scheduler.config.thresholding)
    )
    ddim_steps = min(_DDIM_STEPS, len(scheduler.alphas_cumprod))
    sampler: Sampler = producer._sampler
    model = sampler.model.requires_grad_(False)
    mark, levels = mark_of(model), noise_levels(scheduler)
    tries_half = model.device.type == "cuda" or has_bfloat16()
    in_a_round = min(producer.batch_size, samples, _MOST_IN_A_ROUND)
    calls = samples * (fine + sum(counts))
    calls += test_samples * (fine + (1 + tries_half) * sum(counts) + ddim_steps)
    some = [(time, float(levels[time])) for time in range(0, len(levels), -(-len(levels) // 8))]
    with tqdm(total=calls, desc="Fitting", unit=" calls") as bar:
        fitted = _Samples(producer, list(range(samples)), bar.update)
        tested = _Samples(producer, list(range(samples, samples + test_samples)), bar.update)
        solver = fitted.solver(reference)
        teacher = Teacher(solver, solver.trajectory(fitted.network, fitted.noise))
        images = tested.by_table(reference)
        baseline = error_of(tested.by_scheduler(ddim, ddim_steps), images)
        tuned = Tuned(mark, sampler.guidance, some, {}, {}, baseline, ddim_steps)
        for count in counts:
            solver, leeway = teacher.fit(count, fitted.network)
            if count == chosen or not (chosen or tuned.enough):
                bar.total += 2 * rounds * in_a_round * count
                batches = fitted.batches(teacher.samples, in_a_round)
                solver = refine(solver, leeway, levels, batches, rounds)
            tuned.tables[count] = solver.table()
            tuned.errors[count] = error_of(tested.by_table(tuned.tables[count]), images)
        if tries_half:
            model.bfloat16()
            for count, table in tuned.tables.items():
                half, own = error_of(tested.by_table(table), images), tuned.errors[count]
                table.bfloat16 = half.within(own, _BFLOAT16_MARGIN)
                if table.bfloat16:
                    tuned.errors[count] = Error(*map(max, astuple(half), astuple(own)))
    return tuned


class _Samples:
    """Some of a producer's noise and labels, which its network takes a batch at a time."""

    def __init__(
        self, producer: DiffusionBase, indices: list[int], advance: Callable[[int], object]
    ) -> None:
        self._sampler: Sampler = producer._sampler
        self.noise = self._sampler.noise(producer._generators(indices))
        self._labels = producer._labels(indices)
        self._batch_size, self._advance = producer.batch_size, advance

    def network(self, states: torch.Tensor, times: torch.Tensor) -> torch.Tensor:
        columns = (column.split(self._batch_size) for column in (states, times, *self._labels))
        output = torch.cat([self._predict(*batch) for batch in zip(*columns, strict=True)])
        if not output.isfinite().all():
            raise UsageError("The model gave NaN or infinite values. Set producer.dtype=float32.")
        return output

    def batches(self, wanted: torch.Tensor, size: int) -> Iterator[Batch]:
        """Endless. Each call is made again for its gradient, so more calls take no more memory."""

        def network(rows: torch.Tensor, *call: torch.Tensor) -> torch.Tensor:
            labels = (column[rows] for column in self._labels)
            return checkpoint(self._predict, *call, *labels, use_reentrant=False)

        generator = torch.Generator().manual_seed(0)
        while True:
            for rows in torch.randperm(len(wanted), generator=generator).unfold(0, size, size):
                yield functools.partial(network, rows), self.noise[rows], wanted[rows]

    def solver(self, table: Table) -> Solver:
        guess = Guesser(self._sampler.scheduler.config)
        return Solver.of(table, guess, self.noise.shape[1:], self.noise.device)

    def by_table(self, table: Table) -> torch.Tensor:
        return self._images(self.solver(table)(self.network, self.noise))

    def by_scheduler(self, scheduler: Any, steps: int) -> torch.Tensor:
        return self._images(step_through(scheduler, steps, self.network, self.noise))

    def _predict(self, *columns: torch.Tensor) -> torch.Tensor:
        self._advance(len(columns[0]))
        return self._sampler.predict(*columns)

    def _images(self, samples: torch.Tensor) -> torch.Tensor:
        batches = samples.split(self._batch_size)
        return torch.cat([self._sampler.decode(batch) for batch in batches]).clamp(0, 1)


def error_of(images: torch.Tensor, reference: torch.Tensor) -> Error:
    squares = (images - reference).square().flatten(1).mean(1)
    return Error(squares.mean().sqrt().item(), squares.sqrt().quantile(0.5).item())
