"""Labelled pictures of shapes, drawn on the spot."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gensocket.kit import checks, derive_seed
from gensocket.producer import Producer
from gensocket.producers._pixel_option import as_pixels, check_pixels, pixels_info
from gensocket.producers._tensors import upload

__all__ = ["Shapes"]


def _disc(x: Tensor, y: Tensor, radius: float) -> Tensor:
    return (x * x + y * y).sqrt() - radius


def _box(x: Tensor, y: Tensor, width: float, height: float) -> Tensor:
    return torch.maximum(x.abs() - width, y.abs() - height)


# Each gives the distance to the shape's edge, negative inside. The shapes reach out to about 1.
_SHAPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "circle": lambda x, y: _disc(x, y, 0.95),
    "square": lambda x, y: _box(x, y, 0.8, 0.8),
    "triangle": lambda x, y: torch.maximum(0.866 * x.abs() - 0.5 * y - 0.5, y - 0.7),
    "ring": lambda x, y: _disc(x, y, 0.8).abs() - 0.2,
    "plus": lambda x, y: torch.minimum(_box(x, y, 1.0, 0.24), _box(x, y, 0.24, 1.0)),
    "crescent": lambda x, y: torch.maximum(_disc(x, y, 1.0), -_disc(x - 0.55, y, 0.85)),
    "bar": lambda x, y: _box(x, y, 1.0, 0.28),
    "dots": lambda x, y: _disc(x.abs() - 0.58, y.abs() - 0.58, 0.34),
}
_DRAWS = 11


class Shapes(Producer):
    """One shape per image, in a random place, size, tilt and colour.

    Batches hold `image`, `label` and `index`. A sample depends on the seed, `split` and its index.
    """

    def __init__(
        self,
        *,
        batch_size: int = 64,
        resolution: int = 32,
        size: int | None = None,
        split: str = "train",
        shuffle: bool = True,
        pixels: str = "float32",
    ) -> None:
        self.batch_size = checks.whole("batch_size", batch_size)
        self.resolution = checks.whole("resolution", resolution)
        self.size = None if size is None else checks.whole("size", size)
        self.split = split
        self.shuffle = checks.flag("shuffle", shuffle) and size is not None
        self._pixels = check_pixels(pixels)

    def setup(self, device: torch.device, seed: int) -> None:
        self._key = np.uint64(derive_seed(seed, "shapes", self.split))
        self._axis = ((torch.arange(self.resolution) * 2 + 1) / self.resolution - 1).to(device)

    def make(self, indices: list[int], epoch: int) -> dict[str, Tensor]:
        draws = _uniform(self._key, indices)
        labels = (draws[:, 0] * len(_SHAPES)).astype(np.int64)
        tilt = (draws[:, 1] - 0.5) * 0.7
        scale = 0.48 + 0.22 * draws[:, 2]
        centre = (draws[:, 3:5] - 0.5) * 0.45
        colours = draws[:, 5:] * np.repeat([0.55, 0.3], 3) + np.repeat([0.45, 0.0], 3)
        table = np.column_stack([np.cos(tilt), np.sin(tilt), scale, centre, colours])

        device = self._axis.device
        values = upload(table.astype(np.float32), device)[:, :, None, None]
        cos, sin, radius, left, top = values[:, :5].unbind(1)
        across, down = (self._axis - left) / radius, (self._axis[:, None] - top) / radius
        x, y = cos * across + sin * down, cos * down - sin * across
        distance = torch.empty_like(x)
        counts = np.bincount(labels, minlength=len(_SHAPES)).tolist()
        by_label = upload(np.argsort(labels), device).split(counts)
        for shape, rows in zip(_SHAPES.values(), by_label, strict=True):
            distance[rows] = shape(x[rows], y[rows])
        # The edge fades over one pixel.
        cover = (0.5 - distance * radius * (self.resolution / 2)).clamp_(0, 1)
        ink, paper = values[:, 5:8], values[:, 8:]
        images = (cover[:, None] * (ink - paper)).add_(paper).clamp_(0, 1)
        return {
            "image": as_pixels(images, self._pixels),
            "label": upload(labels, device),
            "index": upload(indices, device, torch.int64),
        }

    def info(self) -> dict[str, Any]:
        return {"classes": list(_SHAPES), **pixels_info(self._pixels)}


def _uniform(key: np.uint64, indices: list[int]) -> np.ndarray:
    """`_DRAWS` numbers in [0, 1) per index, from SplitMix64.

    Hashing counters serves a whole batch at once, where a generator per sample would cost more
    than the drawing.
    """
    counters = np.array(indices, np.uint64)[:, None] * _DRAWS + np.arange(_DRAWS, dtype=np.uint64)
    bits: Any = key + counters * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> 31)) >> 11) / 2.0**53
