"""A pretrained vision model behind one call: images in, features or logits out."""

from typing import Any

import torch
from torch.nn import functional

from gensocket.kit import UsageError
from gensocket.producers._models.checkpoint import Checkpoint
from gensocket.producers._pixel_option import outside_unit_range
from gensocket.producers._tensors import upload


class ImageModel:
    """Resizes and normalises whole images as tensors, so that they never leave their device."""

    def __init__(
        self, checkpoint: Checkpoint, classify: bool, resolution: int | None, dtype: torch.dtype
    ) -> None:
        self._classify, self._dtype = classify, dtype
        self.module, missing = checkpoint.model(
            "AutoModelForImageClassification" if classify else "AutoModel", dtype
        )
        # A classifier's checkpoint has no pooler, and its first token serves instead.
        self._pooled = not any(name.startswith("pooler.") for name in missing)
        missing = [name for name in missing if not name.startswith("pooler.")]
        if missing:
            raise UsageError(
                f"The checkpoint has no weights for {missing[:3]}, so its output would be noise. "
                "Choose another model" + (", or output=features." if classify else ".")
            )
        self._paired = not classify and hasattr(self.module, "get_image_features")
        if not self._paired and self.module.main_input_name != "pixel_values":
            raise UsageError(
                f"{type(self.module).__name__} does not take images. For other data, give model "
                "a _target_ that builds a module from the batch's field to a tensor."
            )
        mean, std, size = _preprocessing(checkpoint.load("AutoImageProcessor"))
        self._mean, self._std = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))
        self._size = (resolution, resolution) if resolution else size

    @property
    def classes(self) -> list[str]:
        names = self.module.config.id2label
        return [names[label] for label in sorted(names)]

    def _pixels(self, images: torch.Tensor) -> torch.Tensor:
        images = unit_images(images, len(self._mean), self._size)
        self._mean, self._std = upload(self._mean, images.device), upload(self._std, images.device)
        return ((images - self._mean) / self._std).to(self._dtype)

    def hidden(self, images: torch.Tensor) -> torch.Tensor:
        tower = getattr(self.module, "vision_model", self.module)
        return tower(pixel_values=self._pixels(images)).last_hidden_state

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        pixels = self._pixels(images)
        if self._classify:
            return self.module(pixel_values=pixels).logits
        output = (self.module.get_image_features if self._paired else self.module)(
            pixel_values=pixels
        )
        if isinstance(output, torch.Tensor):
            return output
        if self._pooled and getattr(output, "pooler_output", None) is not None:
            return output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, 0]


def unit_images(images: torch.Tensor, channels: int, size: tuple[int, int] | None) -> torch.Tensor:
    """Checked images as floats in [0, 1], resized whole to `size`."""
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
    if size and images.shape[2:] != size:
        images = functional.interpolate(images, size, mode="bicubic", antialias=True)
        images = images.clamp_(0, 1)
    return images


def _preprocessing(processor: Any) -> tuple[Any, Any, tuple[int, int] | None]:
    """The mean, deviation and size that the model was trained with."""
    if timm := getattr(processor, "data_config", None):
        return timm["mean"], timm["std"], (timm["input_size"][1], timm["input_size"][2])
    settings = processor.to_dict()
    size = settings.get("do_center_crop") and settings.get("crop_size")
    size = size or settings.get("size") or {}
    height, width = (size.get(side) or size.get("shortest_edge") for side in ("height", "width"))
    shape = (height, width) if height and width else None
    if not settings.get("do_normalize"):
        return [0.0] * 3, [1.0] * 3, shape
    return settings["image_mean"], settings["image_std"], shape
