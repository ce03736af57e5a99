"""Refining a fitted table by gradients, through the network, on the final sample.

Least squares brings each state close to the teacher's. But only the last one matters, and a state
that is off in the right way leads to a better guess.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch

from gensocket.producers._diffusion.solver import Network, Solver

Batch = tuple[Network, torch.Tensor, torch.Tensor]
"""A network, some noise for it, and the samples that this noise should lead to."""

_WEIGHT_RATE = 0.02
"""In units of a row's leeway."""
_LEVEL_RATE = 0.03
"""In units of log sigma."""


@torch.enable_grad()
def refine(
    solver: Solver,
    leeway: list[torch.Tensor],
    schedule: np.ndarray,
    batches: Iterator[Batch],
    rounds: int,
) -> Solver:
    """`solver` after `rounds` steps of Adam. `schedule` has the noise level of each timestep."""
    levels = solver.sigmas.new_tensor(schedule)
    changes = [torch.zeros_like(row, requires_grad=True) for row in solver.weights]
    shifts = solver.times.new_zeros(3, len(solver.times), requires_grad=True)
    groups = [{"params": changes, "lr": _WEIGHT_RATE}, {"params": [shifts], "lr": _LEVEL_RATE}]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99))
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, rounds)
    for _ in range(rounds):
        network, noise, wanted = next(batches)
        samples = _moved(solver, leeway, levels, changes, shifts)(network, noise)
        errors = solver.guess.clamped(samples) - solver.guess.clamped(wanted)
        # Not squared, or the rare sample that turns into another would outweigh all the rest. Not
        # a mean over pixels, whose gradients would vanish in float16.
        optimizer.zero_grad()
        errors.flatten(1).norm(dim=1).sum().backward()
        for group in (changes, [shifts]):  # So small that each round counts alike.
            torch.nn.utils.clip_grad_norm_(group, 1e-3 * len(noise))
        optimizer.step()
        rates.step()
    return _moved(solver, leeway, levels, changes, shifts)


def _moved(
    solver: Solver,
    leeway: list[torch.Tensor],
    levels: torch.Tensor,
    changes: list[torch.Tensor],
    shifts: torch.Tensor,
) -> Solver:
    """`shifts` move each call's noise level, the level that it is told, and its state's scale."""
    assert solver.bands is not None
    level, told, scale = shifts.exp()
    sigmas = solver.sigmas * level
    scale = scale * ((1 + solver.sigmas**2) / (1 + sigmas**2)).sqrt()
    rows = [
        row + torch.einsum("bij,jb->ib", room, change)
        for row, room, change in zip(solver.weights, leeway, changes, strict=True)
    ]
    for step, row in enumerate(rows[:-1]):
        # As a DDIM step would, move the state toward the latest guess, or away from it.
        latest = torch.zeros_like(row)
        if step:
            latest[-1] = (1 + solver.sigmas[step] ** 2) ** -0.5
        rows[step] = scale[step] * torch.lerp(latest, row, level[step])
    times = _times_of(sigmas * told, levels)
    return dataclasses.replace(solver, times=times, sigmas=sigmas, weights=rows)


def _times_of(sigmas: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    """Timesteps between the whole ones, within the range that the network has learned."""
    below = (torch.bucketize(sigmas.detach(), levels) - 1).clamp(0, len(levels) - 2)
    part = (sigmas - levels[below]) / (levels[below + 1] - levels[below])
    return below + part.clamp(0, 1)
