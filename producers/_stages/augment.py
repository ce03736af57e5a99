"""Random changes to a batch of images."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._pixel_option import as_pixels, outside_unit_range
from gensocket.producers._tensors import upload


def is_label(column: Any) -> bool:
    """Whether it has one number or text for each sample, and so no place in an image."""
    if isinstance(column, list | tuple):
        return all(isinstance(item, str | bytes | int | float | None) for item in column)
    return column.shape[1:] in ((), (1,))


def is_map(column: Any, images: Tensor) -> bool:
    """Whether it has something for each pixel, as a mask or a depth map does."""
    return isinstance(column, Tensor) and column.shape[1:][-2:] == images.shape[2:]


def shifted(fields: list[Tensor], shift: float, flip: bool) -> list[Tensor]:
    """NCHW images and their maps, moved by up to `shift` of a side, and maybe mirrored."""
    count, _, height, width = fields[0].shape

    def moved(length: int) -> Tensor:
        reach = int(shift * length)
        offsets = torch.randint(-reach, reach + 1, (count, 1))
        return (torch.arange(length) + offsets).clamp_(0, length - 1)

    rows, columns = moved(height), moved(width)
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)

    def gathered(field: Tensor) -> Tensor:
        starts, steps = upload(rows * width, field.device), upload(columns, field.device)
        pixels = (starts[:, :, None] + steps[:, None, :]).view(count, 1, -1)
        planes = field.reshape(count, -1, height * width)
        return planes.gather(2, pixels.expand(planes.shape)).view(field.shape)

    return list(map(gathered, fields))


def transformed(samples: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """One call per sample: given a batch, torchvision would change all its images alike."""
    return torch.stack([transform(sample) for sample in samples])


def transformed_bytes(pixels: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """uint8 pixels, after a transform that is given them as floats in [0, 1]."""
    images = transformed(pixels / 255, transform)
    if not images.is_floating_point():
        return images
    if span := outside_unit_range(images):
        raise UsageError(
            f"The transform gives values from {span[0]:.3g} to {span[1]:.3g}, which pixels=uint8 "
            "cannot hold. Give the source pixels=float32, or normalise in the trainer."
        )
    return as_pixels(images.float().clamp_(0, 1), "uint8")
