"""Batches of images, as a pretrained model's own processor prepares them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gensocket.kit import UsageError
from gensocket.producers._pixel_option import outside_unit_range
from gensocket.producers._tensors import upload


class Processor:
    """With `side`, images are resized whole to it, in place of the processor's resize and crop."""

    def __init__(self, processor: Any, channels: int, side: int | None) -> None:
        self._processor, self._channels, self._side = processor, channels, side
        self._is_timm = hasattr(processor, "val_transforms")

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        unit = unit_images(images, self._channels, self._side)
        if self._side:
            return self._process(unit)
        if images.dtype == torch.uint8:
            return self._process(images)
        # A resize rounds bytes and not floats. An 8-bit image gives one result in either form.
        levels = (unit * 255).round_()
        is_8_bit = (unit * 255 - levels).abs_().amax((1, 2, 3)) < 1e-3
        kinds = set(is_8_bit.tolist())
        if len(kinds) == 1:
            return self._process(levels.byte() if True in kinds else unit)
        inputs = self._process(unit)
        inputs["pixel_values"][is_8_bit] = self._process(levels.byte())["pixel_values"][is_8_bit]
        return inputs

    def _process(self, images: Tensor) -> dict[str, Tensor]:
        """Of bytes, or of floats in [0, 1]."""
        images, processor = images.expand(-1, self._channels, -1, -1), self._processor
        is_bytes = images.dtype == torch.uint8
        if not self._is_timm:
            given = images if is_bytes else images * 255
            if getattr(processor, "backend", None) != "torchvision":  # Then it is Pillow's.
                given = (images if is_bytes else given.round().byte()).cpu()
            options = {"do_resize": False} if self._side else {}
            if self._side and getattr(processor, "do_center_crop", None):
                options["do_center_crop"] = False
            inputs = processor(
                given, input_data_format="channels_first", return_tensors="pt", **options
            )
        elif self._side:
            inputs = {"pixel_values": processor.val_transforms.transforms[-1](images)}
        elif is_bytes and images.is_cpu:  # It takes bytes only through Pillow.
            inputs = processor(list(images.permute(0, 2, 3, 1).numpy()))
        else:
            inputs = processor(images / 255 if is_bytes else images)
        return {k: upload(v, images.device) for k, v in inputs.items() if isinstance(v, Tensor)}


def unit_images(images: Tensor, channels: int, side: int | None) -> Tensor:
    """Checked images as floats in [0, 1], resized whole to a square of `side`."""
    if images.ndim != 4 or images.shape[1] not in (1, channels):
        raise UsageError(
            f"The model takes NCHW images of 1 or {channels} channels, "
            f"not a tensor of shape {tuple(images.shape)}. Check field."
        )
    if images.dtype != torch.uint8 and (span := outside_unit_range(images.float())):
        raise UsageError(
            f"The images range from {span[0]:.3g} to {span[1]:.3g}, but the encoder normalises "
            "them itself. Give it uint8, or floats in [0, 1]."
        )
    images = images / 255 if images.dtype == torch.uint8 else images.float()
    if side and images.shape[2:] != (side, side):
        images = functional.interpolate(images, (side, side), mode="bicubic", antialias=True)
        images = images.clamp_(0, 1)
    return images
