"""Samples as bands of frequencies, each of which a solver mixes with weights of its own.

Coarse shapes are settled at high noise and fine texture at low noise. So one weight for all
frequencies is right for none, and what pure noise says of an image is nearly a filter of it.
"""

import math
from collections.abc import Sequence

import torch


def edges_for(shape: Sequence[int]) -> list[int]:
    """Where bands start along the height and the width: 1, 2, 3, 4, 6, 8, 12, and so on."""
    edges = {1, *(base << octave for base in (2, 3) for octave in range(16))}
    return sorted(edge for edge in edges if edge < max(shape[1:]))


def _cosines(size: int) -> torch.Tensor:
    """The orthonormal DCT-II. Across red, green and blue it gives brightness and two hues."""
    places = torch.arange(size, dtype=torch.float64)
    basis = torch.cos(math.pi / size * places[:, None] * (places + 0.5))
    return basis / basis.norm(dim=1, keepdim=True)


def _transformed(samples: torch.Tensor, bases: Sequence[torch.Tensor]) -> torch.Tensor:
    """In float64, because a trainer in the same process may have set float32 products to TF32."""
    channels, rows, columns = bases
    planes = rows @ (samples.double() @ columns.T)
    return (channels @ planes.flatten(-2)).view_as(samples).float()


class Bands:
    """A band is one frequency across the channels, and a range of them along each side."""

    def __init__(self, shape: Sequence[int], edges: list[int], device: torch.device) -> None:
        self.edges = edges
        self._bases = [_cosines(size).to(device) for size in shape]
        starts = torch.tensor(edges, dtype=torch.int64)
        rows, columns = (torch.bucketize(torch.arange(n), starts, right=True) for n in shape[1:])
        grid = (shape[0], int(rows[-1]) + 1, int(columns[-1]) + 1)
        self.count = math.prod(grid)
        self.index = torch.arange(self.count).view(grid)[:, rows][:, :, columns].to(device)
        """Each coefficient's band."""

    def split(self, samples: torch.Tensor) -> torch.Tensor:
        return _transformed(samples, self._bases)

    def join(self, spectra: torch.Tensor) -> torch.Tensor:
        return _transformed(spectra, [basis.T for basis in self._bases])

    def products(self, terms: torch.Tensor) -> torch.Tensor:
        """For each band, the mean product of each of `terms` with each. It is on the CPU."""
        parts = (terms[:, :, self.index == band].flatten(1).double() for band in range(self.count))
        return torch.stack([part @ part.T / part.shape[1] for part in parts]).cpu()
