"""What generators do to their tensors: sending them to the device, and storing pixels."""

from typing import Any

import torch

from gensocket.kit import checks


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Host values on `device`, without waiting for the work that is queued there."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        # torch keeps pinned memory until its copy is done, so the caller may reuse `values`.
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=device.type != "cpu")


def check_pixels(pixels: str) -> str:
    return checks.one_of("pixels", pixels, "float32", "uint8")


def as_pixels(images: torch.Tensor, pixels: str) -> torch.Tensor:
    """Float images in [0, 1], as the `pixels` option asks for them."""
    return images.mul(255).round_().to(torch.uint8) if pixels == "uint8" else images
