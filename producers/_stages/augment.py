"""Random changes to a batch of images."""

from collections.abc import Callable

import torch
from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._pixel_option import as_pixels, outside_unit_range
from gensocket.producers._tensors import upload


def shifted(images: Tensor, shift: float, flip: bool) -> Tensor:
    """Each NCHW image moved by up to `shift` of its side, its edge repeated, and maybe mirrored."""
    count, channels, height, width = images.shape

    def moved(length: int) -> Tensor:
        reach = int(shift * length)
        offsets = torch.randint(-reach, reach + 1, (count, 1))
        return (torch.arange(length) + offsets).clamp_(0, length - 1)

    rows, columns = moved(height), moved(width)
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    rows, columns = upload(rows, images.device), upload(columns, images.device)
    pixels = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1)
    return images.flatten(2).gather(2, pixels.expand(-1, channels, -1)).view(images.shape)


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
