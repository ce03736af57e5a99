"""A solver for about ten steps. It imports diffusers, so import it only when it is needed."""

from typing import Any

import numpy as np
import torch
from diffusers import UniPCMultistepScheduler

from gensocket.producers._diffusion.table import noise_levels

# Where the usual linear schedule starts. A cosine schedule starts a hundred times higher, where
# there is nothing to solve and a model's error is magnified as much.
MAX_SIGMA = 160.0
# How far from sigma = 1, in log sigma, the steps start to lengthen.
_SPREAD = 2.7


def place_steps(sigmas: np.ndarray, steps: int) -> np.ndarray:
    """Choose falling timesteps from a model's rising noise levels.

    Steps are shortest where signal and noise are equal, as an image's content is settled there.
    The last one removes what noise is left in one go, which is nearly exact for faint noise, so
    the steps reach the faintest levels only when there are many.
    """
    top = max(int(np.searchsorted(sigmas, MAX_SIGMA, side="right")), steps) - 1
    levels = np.log(sigmas[: top + 1])
    ends = np.array([levels[-1], np.clip(np.log(10 / steps**2), levels[0], levels[-1])])
    first, last = np.arcsinh(ends / _SPREAD)
    wanted = _SPREAD * np.sinh(np.linspace(first, last, steps))
    rising = np.abs(levels - wanted[::-1, None]).argmin(axis=1)
    # Steps that fell on the same timestep move apart: the solver divides by their distance.
    ranks = np.arange(steps)
    lowest = np.maximum.accumulate(np.maximum(rising - ranks, 0))
    return (np.minimum(lowest, top + 1 - steps) + ranks)[::-1].copy()


class FewStepScheduler(UniPCMultistepScheduler):
    """UniPC on the timesteps of `place_steps`."""

    def set_timesteps(self, num_inference_steps: int, device: Any = None) -> None:
        super().set_timesteps(num_inference_steps, device)
        sigmas = noise_levels(self)
        timesteps = place_steps(sigmas, num_inference_steps)
        self.timesteps = torch.from_numpy(timesteps).to(device)
        self.sigmas = torch.tensor([*sigmas[timesteps], 0.0], dtype=torch.float32)
