"""A solver as a table of noise levels and linear weights, and the file that holds fitted ones."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import torch

from gensocket.kit import UsageError

VERSION = 1
SHIPPED = {"google/ddpm-cifar10-32": Path(__file__).with_name("ddpm-cifar10-32.json")}
"""Fitted tables, by the hub name of their model."""

# A table keeps every guess, so its memory and its arithmetic grow with each step.
MOST_STEPS = 200
_PREDICTIONS = ("epsilon", "v_prediction", "sample")


class Table(msgspec.Struct):
    """Each state is a mix of the starting noise and the denoised guesses made so far."""

    timesteps: list[Annotated[int, msgspec.Meta(ge=0)]]
    sigmas: list[float]
    """With `timesteps`: what each network call is told, and its state's noise over signal."""
    weights: list[list[float]]
    """Row k mixes the noise and k guesses into the state for call k. The last makes the sample."""

    def __post_init__(self) -> None:
        steps = len(self.timesteps)
        lengths = [len(row) for row in self.weights]
        if not steps or len(self.sigmas) != steps or lengths != list(range(1, steps + 2)):
            raise ValueError("a table's timesteps, sigmas and weights do not match in number")


class Fitted(msgspec.Struct, kw_only=True):
    """The file that `python -m gensocket.tune` writes."""

    version: int
    model: str
    mark: list[float]
    """A few of the model's weights, which tell it from another of the same name."""
    guidance: float
    command: str
    steps: int
    """Which table is used when the producer's `steps` is null."""
    tables: list[Table]


def read_fitted(path: Path) -> Fitted:
    try:
        data = json.loads(path.read_bytes())
        version = data.get("version") if isinstance(data, dict) else None
        if not (isinstance(version, int) and version > VERSION):
            return msgspec.convert(data, Fitted)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check scheduler.") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(
            f"{path} is not a fitted solver ({error}). Make one with: python -m gensocket.tune"
        ) from None
    raise UsageError(
        f"{path} has version {version}, and this gensocket reads up to {VERSION}. "
        "Upgrade gensocket."
    )


def write_fitted(path: Path, fitted: Fitted) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(fitted), indent=1) + b"\n")


def mark_of(denoiser: torch.nn.Module) -> list[float]:
    return next(denoiser.parameters()).flatten()[:8].tolist()


def noise_levels(scheduler: Any) -> np.ndarray:
    """Noise over signal at each of a model's timesteps."""
    signal = scheduler.alphas_cumprod.double().numpy()
    return np.sqrt((1 - signal) / signal)


def can_guess(config: Any) -> bool:
    """Whether `Guesser` does what a scheduler with this config does to a network's output."""
    is_clamp = not config.get("thresholding") or config.get("sample_max_value") == 1
    return is_clamp and config.get("prediction_type") in _PREDICTIONS


def tabulate(scheduler: Any, steps: int) -> Table | None:
    """The table of a UniPC or DPM-Solver++ scheduler, or `None` if it has none.

    Both are linear in the noise and the guesses, so solving for unit vectors gives the weights.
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
    steps = len(probe.timesteps)
    state, *guesses = torch.eye(steps + 1)[:, None, None, None, :]
    rows = [state]
    for time, guess in zip(probe.timesteps, guesses, strict=True):
        rows.append(probe.step(guess, time, rows[-1], return_dict=False)[0])
    weights = [row.flatten()[:count].tolist() for count, row in enumerate(rows, 1)]
    return Table(probe.timesteps.tolist(), probe.sigmas[:steps].tolist(), weights)


class Guesser:
    """Turns a network's output into its guess at the clean sample."""

    def __init__(self, config: Any) -> None:
        self._prediction = config.prediction_type
        self._clamps = bool(config.thresholding)

    def __call__(self, state: torch.Tensor, output: torch.Tensor, sigma: float) -> torch.Tensor:
        signal = (1 + sigma**2) ** -0.5
        if self._prediction == "epsilon":
            output = torch.add(state / signal, output, alpha=-sigma)
        elif self._prediction == "v_prediction":
            output = torch.add(state * signal, output, alpha=-sigma * signal)
        return output.clamp(-1, 1) if self._clamps else output


def mixed(weights: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    """Not a matrix product, which a trainer in the same process may have set to TF32."""
    return (terms[: len(weights)] * weights.view(-1, 1, 1, 1, 1)).sum(0)


class TableSolver:
    """Follows a table. All that it needs is on the device, so it never waits for the host."""

    def __init__(self, table: Table, guesser: Guesser, device: torch.device) -> None:
        self.steps = len(table.timesteps)
        self._guess, self._sigmas = guesser, table.sigmas
        self._times = torch.tensor(table.timesteps, device=device)
        self._weights = [
            torch.tensor(row, dtype=torch.float32, device=device) for row in table.weights
        ]

    def trajectory(self, network: Callable[..., torch.Tensor], noise: torch.Tensor) -> torch.Tensor:
        """The noise, and then each call's guess."""
        terms = noise.new_empty(self.steps + 1, *noise.shape)
        terms[0] = noise
        for step, sigma in enumerate(self._sigmas):
            state = self.state(step, terms)
            output = network(state, self._times[step].expand(len(state)))
            terms[step + 1] = self._guess(state, output, sigma)
        return terms

    def state(self, step: int, terms: torch.Tensor) -> torch.Tensor:
        """What a call is given. After the last call, that is the sample."""
        return mixed(self._weights[step], terms)
