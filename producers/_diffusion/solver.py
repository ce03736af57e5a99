"""Following a table: from noise to samples, with a network call for each of its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gensocket.producers._diffusion.bands import Bands
from gensocket.producers._diffusion.table import Table

Network = Callable[..., torch.Tensor]


class Guesser:
    """Turns a network's output into its guess at the clean sample."""

    def __init__(self, config: Any) -> None:
        self._prediction = config.prediction_type
        self._clamps = bool(config.thresholding)

    def __call__(self, state: torch.Tensor, output: torch.Tensor, sigma: Any) -> torch.Tensor:
        signal = (1 + sigma**2) ** -0.5
        if self._prediction == "epsilon":
            output = state / signal - sigma * output
        elif self._prediction == "v_prediction":
            output = (state - sigma * output) * signal
        return self.clamped(output)

    def clamped(self, samples: torch.Tensor) -> torch.Tensor:
        return samples.clamp(-1, 1) if self._clamps else samples

    def gain(self, sigma: float) -> float:
        """How much a guess magnifies an error in the network's output."""
        gains = {"epsilon": sigma, "v_prediction": sigma * (1 + sigma**2) ** -0.5}
        return gains.get(self._prediction, 1.0)


@dataclass
class Solver:
    """A table as tensors on the device. It never waits for the host, and gradients pass through.

    Its *terms* are what a row mixes, stacked. With bands they are spectra.
    """

    times: torch.Tensor
    sigmas: torch.Tensor
    weights: list[torch.Tensor]
    guess: Guesser
    bands: Bands | None

    @classmethod
    def of(
        cls, table: Table, guess: Guesser, shape: Sequence[int], device: torch.device
    ) -> "Solver":
        def tensor(values: Any) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        bands = None if table.edges is None else Bands(shape, table.edges, device)
        weights = [tensor(row) for row in table.weights]
        return cls(tensor(table.timesteps), tensor(table.sigmas), weights, guess, bands)

    def table(self) -> Table:
        def short(values: torch.Tensor) -> Any:
            return values.detach().double().round(decimals=6).tolist()

        rows = [short(row) for row in self.weights]
        edges = self.bands.edges if self.bands else None
        return Table(short(self.times), short(self.sigmas), rows, edges)

    def __call__(self, network: Network, noise: torch.Tensor) -> torch.Tensor:
        return self.state(-1, self.trajectory(network, noise))

    def trajectory(self, network: Network, noise: torch.Tensor) -> torch.Tensor:
        terms = self.start(noise)
        for step in range(len(self.times)):
            terms = self.advance(step, network, terms)
        return terms

    def start(self, noise: torch.Tensor) -> torch.Tensor:
        if self.bands is None:
            return noise[None]
        return torch.stack([torch.ones_like(noise), self.bands.split(noise)])

    def advance(self, step: int, network: Network, terms: torch.Tensor) -> torch.Tensor:
        """`terms`, and the guess of one more call."""
        state = self.state(step, terms)
        output = network(state, self.times[step].expand(len(state)))
        guess = self.guess(state, output, self.sigmas[step])
        return torch.cat([terms, (self.bands.split(guess) if self.bands else guess)[None]])

    def state(self, step: int, terms: torch.Tensor) -> torch.Tensor:
        """What a call is given. After the last call, that is the sample."""
        row = self.weights[step]
        if self.bands is None:
            return mixed(row.view(-1, 1, 1, 1), terms)
        return self.bands.join(mixed(row[:, self.bands.index], terms))


def mixed(weights: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    """Not a matrix product, which a trainer in the same process may have set to TF32."""
    return (terms[: len(weights)] * weights[:, None]).sum(0)
