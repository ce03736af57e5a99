"""Fitting a solver's table to finely solved trajectories, by least squares and no gradients."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch

from gensocket.producers._diffusion.table import Guesser, Table, mixed

# Neighbouring guesses are nearly equal. Without this, large opposite weights would fit their
# differences, and magnify a half-precision network's rounding.
_RIDGE = 1e-7


class Teacher:
    """A fine table, and the terms that it gave for some noise: the noise, and then each guess."""

    def __init__(self, table: Table, terms: torch.Tensor) -> None:
        self._table, self._terms = table, terms
        self._gram = _products(terms, terms)
        self._weights = np.zeros_like(self._gram)
        for row, weights in zip(self._weights, table.weights, strict=True):
            row[: len(weights)] = weights

    def fit(self, steps: int, network: Callable[..., torch.Tensor], guess: Guesser) -> Table:
        """A table of `steps` calls whose states come closest to the teacher's.

        Each row is fitted to the guesses that the rows before it really lead to, so it makes up
        for their errors too.
        """
        calls = self._choose_calls(steps)
        times = [self._table.timesteps[call] for call in calls]
        sigmas = [self._table.sigmas[call] for call in calls]
        terms = self._terms[: steps + 1].clone()  # The noise and the first guess are the same.
        rows = [self._table.weights[0]]
        for step, call in enumerate([*calls[1:], -1], 1):
            target = mixed(terms.new_tensor(self._table.weights[call]), self._terms)
            known = terms[: step + 1]
            rows.append(_solve(_products(known, known), _products(known, target[None])[:, 0]))
            if step < steps:
                state = mixed(terms.new_tensor(rows[-1]), terms)
                time = torch.full((len(state),), times[step], device=state.device)
                terms[step + 1] = guess(state, network(state, time), sigmas[step])
        return Table(times, sigmas, rows)

    def _choose_calls(self, steps: int) -> list[int]:
        """Which of the teacher's calls to keep: move one at a time while that lowers `_loss`."""
        count = len(self._table.timesteps)
        calls = [step * count // steps for step in range(steps)]
        while True:
            moves = itertools.product(calls[1:], set(range(count)) - set(calls))
            others = [sorted({*calls, new} - {old}) for old, new in moves]
            best = min([calls, *others], key=self._loss)
            if best == calls:
                return calls
            calls = best

    def _loss(self, calls: list[int]) -> float:
        """What the states would miss by if the guesses at `calls` were exact. It runs no model."""
        loss = 0.0
        for step, call in enumerate([*calls[1:], -1], 1):
            known, target = [0, *(call + 1 for call in calls[:step])], self._weights[call]
            reach = self._gram[known] @ target
            weights = _solve(self._gram[np.ix_(known, known)], reach)
            # An early miss grows, but less than the signal does. This power of it measured best.
            growth = 1 if call < 0 else math.hypot(1, self._table.sigmas[call])
            loss += growth * (target @ self._gram @ target - reach @ weights)
        return loss


def _products(left: torch.Tensor, right: torch.Tensor) -> np.ndarray:
    """The mean product of each of `left` with each of `right`."""
    rows, columns = left.flatten(1).double(), right.flatten(1).double()
    return (rows @ columns.T / rows.shape[1]).cpu().numpy()


def _solve(gram: np.ndarray, reach: np.ndarray) -> list[float]:
    return np.linalg.solve(gram + _RIDGE * np.eye(len(gram)), reach).tolist()
