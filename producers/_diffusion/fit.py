"""Fitting a solver's table to finely solved trajectories, by least squares and no gradients."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from gensocket.producers._diffusion.bands import Bands, edges_for
from gensocket.producers._diffusion.solver import Network, Solver, mixed

# Neighbouring guesses are nearly equal, and large opposite weights would fit their differences.
# So each output counts as uncertain by bfloat16's rounding, which such weights would magnify.
_ROUNDING = 2**-8
_RIDGE = 1e-7


class Teacher:
    """A fine table without bands, and the trajectories that it gave for some noise."""

    def __init__(self, fine: Solver, trajectory: torch.Tensor) -> None:
        self.noise, self.samples = trajectory[0].clone(), fine.state(-1, trajectory)
        shape = self.noise.shape[1:]
        self._fine = fine
        self._bands = bands = Bands(shape, edges_for(shape), self.noise.device)
        self._terms = torch.stack([torch.ones_like(self.noise), *map(bands.split, trajectory)])
        self._gram = bands.products(self._terms)
        self._sizes = bands.index.flatten().bincount().cpu()
        self._sigmas = fine.sigmas.tolist()
        # Row k makes the fine state for call k from the terms.
        self._rows = torch.zeros(len(fine.weights), len(self._terms), dtype=torch.float64)
        for row, weights in zip(self._rows, fine.weights, strict=True):
            row[1 : len(weights) + 1] = weights
        self._miss = functools.cache(self._measure_miss)

    def fit(self, steps: int, network: Network) -> tuple[Solver, list[torch.Tensor]]:
        """A solver of `steps` calls whose states come closest to the teacher's, and its leeway.

        Each row is fitted to the guesses that the rows before it really lead to, so it makes up
        for their errors too. The first has only the noise, and so stands for a call that is free.
        A row's leeway is, for each band, a matrix whose columns each change the row so that its
        state moves by what it still misses, in a direction of its own.
        """
        calls, fine, device = self._choose_calls(steps), self._fine, self.noise.device
        solver = Solver(fine.times[calls], fine.sigmas[calls], [], fine.guess, self._bands)
        terms, leeway = solver.start(self.noise), []
        for step, call in enumerate([*calls, -1]):
            target = mixed(self._rows[call].to(terms).view(-1, 1, 1, 1), self._terms)
            products = self._bands.products(torch.cat([terms, target[None]]))
            gram, reach = products[:, :-1, :-1] + self._ridge(calls[:step]), products[:, :-1, -1]
            weights = torch.linalg.solve(gram, reach)
            solver.weights.append(weights.T.to(device, torch.float32))
            missed = (products[:, -1, -1] - (weights * reach).sum(1)).clamp(min=0).sqrt()
            directions = torch.linalg.inv(torch.linalg.cholesky(gram)).mT
            leeway.append((directions * missed.view(-1, 1, 1)).to(device, torch.float32))
            if step < steps:
                terms = solver.advance(step, network, terms)
        return solver, leeway

    def _ridge(self, calls: Sequence[int]) -> torch.Tensor:
        errors = [0, 0, *(_ROUNDING * self._fine.guess.gain(self._sigmas[call]) for call in calls)]
        return torch.diag(torch.tensor(errors, dtype=torch.float64) ** 2 + _RIDGE)

    def _choose_calls(self, steps: int) -> list[int]:
        """Which of the teacher's calls to keep: move one at a time while that lowers `_loss`."""
        count = len(self._sigmas)
        calls = [(step + 1) * count // (steps + 1) for step in range(steps)]
        while True:
            others = [
                sorted({*calls, old + shift} - {old})
                for old, shift in itertools.product(calls, (-2, -1, 1, 2))
                if 0 <= old + shift < count and old + shift not in calls
            ]
            best = min([calls, *others], key=self._loss)
            if best == calls:
                return calls
            calls = best

    def _loss(self, calls: list[int]) -> float:
        return sum(self._miss(tuple(calls[:step]), call) for step, call in enumerate([*calls, -1]))

    def _measure_miss(self, earlier: tuple[int, ...], call: int) -> float:
        """What a state would miss by if the guesses before it were exact. It runs no model."""
        known, row = [0, 1, *(one + 2 for one in earlier)], self._rows[call]
        reach = self._gram @ row
        gram = self._gram[:, known][:, :, known] + self._ridge(earlier)
        explained = (torch.linalg.solve(gram, reach[:, known]) * reach[:, known]).sum(1)
        # An early miss grows, but less than the signal does. This power of it measured best.
        growth = 1 if call < 0 else math.hypot(1, self._sigmas[call])
        return growth * float(((reach @ row - explained) * self._sizes).sum())
