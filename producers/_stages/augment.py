"""Random changes to a batch of images, which keep each sample whole."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gensocket.kit import OwnGenerators, Samples, UsageError, checks
from gensocket.producer import Producer
from gensocket.producers._pixel_option import are_byte_pixels, as_pixels, outside_unit_range
from gensocket.producers._stages.common import field_of
from gensocket.producers._tensors import upload


class Augment:
    """The arguments are those of `Replay`."""

    def __init__(
        self, shift: float, flip: bool, transform: Any, field: Any, keep: Sequence[str | int]
    ) -> None:
        checks.number("shift, a fraction of the image,", shift, least=0, below=1)
        self._shift, self._flip = shift, checks.flag("flip", flip)
        self._transform = checks.function("transform", transform)
        self._field = "image" if field is None else field
        self._keep = checks.names("keep", keep, least=0)

    def __call__(self, samples: Samples, seed: int, stage: Producer) -> None:
        """Replace the field's column, and those that must move with it."""
        if not (moves := self._shift or self._flip) and self._transform is None:
            return
        columns, images = samples.columns, field_of(samples.batch(), self._field)
        own = () if () in columns else (self._field,)
        if moves and not (isinstance(images, Tensor) and images.ndim == 4):
            raise UsageError(
                f"shift and flip need an NCHW tensor, which {self._field!r} is not. "
                "Set shift=0 and flip=false."
            )
        moved = [path for path, one in columns.items() if moves and _is_map(one, images)]
        for path, column in columns.items():
            follows = path == own or (path in moved and self._transform is None)
            if not (follows or path[0] in self._keep or (len(path) == 1 and _is_label(column))):
                raise UsageError(
                    f"Replay would change {self._field!r}, and cannot change {path[0]!r} to match. "
                    f"If that stays right as it is, set keep=[{path[0]}]. Otherwise augment whole "
                    "samples in a map stage around the replay."
                )
        with OwnGenerators(seed):
            if moved:
                fields = shifted([columns[path] for path in moved], self._shift, self._flip)
                columns.update(zip(moved, fields, strict=True))
            if self._transform is not None:
                images = field_of(samples.batch(), self._field)
                are_bytes = are_byte_pixels(images, self._field, stage)
                columns[own] = _transformed(images, self._transform, are_bytes)


def _is_label(column: Any) -> bool:
    """Whether it has one number or text for each sample, and so no place in an image."""
    if isinstance(column, list | tuple):
        return all(isinstance(item, str | bytes | int | float | None) for item in column)
    return column.shape[1:] in ((), (1,))


def _is_map(column: Any, images: Tensor) -> bool:
    """Whether it has something for each pixel, as a mask or a depth map does."""
    return isinstance(column, Tensor) and column.shape[1:][-2:] == images.shape[2:]


def shifted(fields: list[Tensor], shift: float, flip: bool) -> list[Tensor]:
    """NCHW images and their maps, moved by up to `shift` of a side, and maybe mirrored."""
    count, *_, height, width = fields[0].shape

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


def _transformed(samples: Tensor, transform: Callable[[Tensor], Tensor], are_bytes: bool) -> Tensor:
    """One call per sample: given a batch, torchvision would change all its images alike.

    Pixels that `are_bytes` are given to it as floats in [0, 1], and become bytes again.
    """
    given = samples / 255 if are_bytes else samples
    images = torch.stack([transform(sample) for sample in given]).as_subclass(Tensor)
    if not (are_bytes and images.is_floating_point()):
        return images
    if span := outside_unit_range(images):
        raise UsageError(
            f"The transform gives values from {span[0]:.3g} to {span[1]:.3g}, which pixels=uint8 "
            "cannot hold. Give the source pixels=float32, or normalise in the trainer."
        )
    return as_pixels(images.float().clamp_(0, 1), "uint8")
