"""The `pixels` option: how a source serves uint8 and says so, and how a stage reads it.

The dtype alone does not tell: code that is given a user's own uint8 data scales it itself.
"""

from typing import Any

import torch

from gensocket.kit import checks
from gensocket.producer import Producer


def check_pixels(pixels: str) -> str:
    return checks.one_of("pixels", pixels, "float32", "uint8")


def as_pixels(images: torch.Tensor, pixels: str) -> torch.Tensor:
    """Float images in [0, 1], as the `pixels` option asks for them."""
    return images.mul(255).round_().to(torch.uint8) if pixels == "uint8" else images


def pixels_info(pixels: str) -> dict[str, str]:
    """What a source adds to its `info()`."""
    return {"pixels": pixels} if pixels == "uint8" else {}


def are_byte_pixels(values: Any, field: str | int, source: Producer) -> bool:
    """Whether `values` are uint8 only because the source was given `pixels=uint8`."""
    return (
        field in ("image", "video", 0)
        and isinstance(values, torch.Tensor)
        and values.dtype == torch.uint8
        and source.info().get("pixels") == "uint8"
    )


def outside_unit_range(images: torch.Tensor) -> tuple[float, float] | None:
    """The range of float images, if it is not about [0, 1]. The host waits for the answer."""
    low, high = torch.stack(images.aminmax()).tolist()
    # Resampling and added noise overshoot a little.
    return (low, high) if low < -0.25 or high > 1.25 else None
