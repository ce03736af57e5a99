"""A solver as a table of noise levels and linear weights."""

from typing import Annotated, Any

import msgspec
import numpy as np
import torch

# A table keeps every guess, so its memory and its arithmetic grow with each step.
MOST_STEPS = 200
_PREDICTIONS = ("epsilon", "v_prediction", "sample")


class Table(msgspec.Struct):
    """Each state is a mix of the starting noise and the denoised guesses made so far."""

    timesteps: list[Annotated[float, msgspec.Meta(ge=0)]]
    sigmas: list[float]
    """With `timesteps`: what each network call is told, and its state's noise over signal."""
    weights: list[list[float | list[float]]]
    """Row k mixes the noise and k guesses into the state for call k. The last makes the sample."""
    edges: list[int] | None = None
    """Those of `Bands`. With them, a row starts with an offset, and has a list for each number."""
    bfloat16: bool = False
    """Whether it was measured to be about as exact with the network in bfloat16."""

    def __post_init__(self) -> None:
        steps = len(self.timesteps)
        first = () if self.edges is None else np.shape(self.weights[:1])[2:]
        shapes = [(count + len(first), *first) for count in range(1, steps + 2)]
        if (
            not steps
            or len(self.sigmas) != steps
            or len(first) != (self.edges is not None)
            or list(map(np.shape, self.weights)) != shapes
        ):
            raise ValueError("a table's timesteps, sigmas and weights do not match in number")


def noise_levels(scheduler: Any) -> np.ndarray:
    """Noise over signal at each of a model's timesteps."""
    signal = scheduler.alphas_cumprod.double().numpy()
    return np.sqrt((1 - signal) / signal)


def can_guess(config: Any) -> bool:
    """Whether `Guesser` does what a scheduler with this config does to a network's output."""
    is_clamp = not config.get("thresholding") or config.get("sample_max_value") == 1
    return is_clamp and config.get("prediction_type") in _PREDICTIONS


def tabulate(scheduler: Any, steps: int, first: int = 0) -> Table | None:
    """The table of a UniPC or DPM-Solver++ scheduler, or `None` if it has none.

    Both are linear in the noise and the guesses, so solving for unit vectors gives the weights.
    It starts at step `first`, whose state then stands in for the noise.
    """
    config = scheduler.config
    linear = config.get("predict_x0") or config.get("algorithm_type") == "dpmsolver++"
    names = {cls.__name__ for cls in type(scheduler).__mro__}
    if (
        not names & {"UniPCMultistepScheduler", "DPMSolverMultistepScheduler"}
        or not (linear and can_guess(config))
        or config.get("use_flow_sigmas")
        or steps > MOST_STEPS
    ):
        return None
    probe = type(scheduler).from_config(config, prediction_type="sample", thresholding=False)
    probe.set_timesteps(steps)
    probe.set_begin_index(first)
    times = probe.timesteps[first:]
    state, *guesses = torch.eye(len(times) + 1)[:, None, None, None, :]
    rows = [state]
    for time, guess in zip(times, guesses, strict=True):
        rows.append(probe.step(guess, time, rows[-1], return_dict=False)[0])
    weights = [row.flatten()[:count].tolist() for count, row in enumerate(rows, 1)]
    return Table(times.tolist(), probe.sigmas[first:][: len(times)].tolist(), weights)
