"""Samples as pictures, with their views side by side, and their masks and boxes on them."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from gensocket._batch.kinds import kind_of
from gensocket._batch.markup import text
from gensocket._batch.samples import Samples
from gensocket._batch.tree import leaves

MAX_IMAGES = 64
_TILE = 96
_MAGENTA = (255, 0, 255)
_TINTS = np.array([(230, 25, 75), (60, 180, 75), (0, 130, 200), (255, 225, 25), (145, 30, 180)])
_NAMES = {"mask": "Mask", "masks": "Mask", "boxes": "BoundingBoxes", "bboxes": "BoundingBoxes"}
_BOX = "position:absolute;box-sizing:border-box;border:1px solid #0f0"


def as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.dtype.isnative:
        return torch.tensor(value)
    return value


def as_images(column: Any) -> list[Image.Image] | None:
    """Pictures, if `column` looks like images or clips. Values outside [0, 1] are rescaled."""
    if isinstance(column, list | tuple):
        loose = [_as_image(item) for item in column[:MAX_IMAGES]]
        return [one for one in loose if one] if loose and all(loose) else None
    if not isinstance(column, torch.Tensor) or column.is_complex() or not column.numel():
        return None
    if column.ndim == 5:
        column = column[:, 0]
    if column.ndim != 4:
        return None
    if column.shape[1] in (1, 3, 4):
        column = column.permute(0, 2, 3, 1)
    if column.shape[3] not in (1, 3, 4):
        return None
    pixels = column[:MAX_IMAGES, :, :, :3]
    if pixels.dtype != torch.uint8:
        broken = ~pixels.float().isfinite().all(-1, keepdim=True)
        pixels = pixels.float().nan_to_num(0, 0, 0)
        low, high = pixels.min().clamp(max=0), pixels.max().clamp(min=1)
        pixels = ((pixels - low) / (high - low) * 255).round().to(torch.uint8)
        pixels = torch.where(broken, torch.tensor(_MAGENTA, dtype=torch.uint8), pixels)
    return [Image.fromarray(image.expand(-1, -1, 3).contiguous().numpy()) for image in pixels]


def _as_image(item: Any) -> Image.Image | None:
    """One of a list of pictures, each of its own size."""
    if not isinstance(item := as_tensor(item), torch.Tensor):
        return None
    # A table of floats with no channels is more often boxes or features.
    item = item[None] if item.ndim == 2 and item.dtype == torch.uint8 else item
    return found[0] if (found := as_images(item[None])) else None


def grid(views: list[list[Image.Image]], samples: Samples | None, captions: list[list[Any]]) -> str:
    """A figure for each sample. `views` has a list of all samples' pictures for each view."""
    figures = []
    for number, images in enumerate(zip(*views, strict=True)):
        marks = list(_marks(samples, number)) if samples else []
        tiles = "".join(_tile(image, marks, number) for image in images)
        caption = "<br>".join(text(notes[number]) for notes in captions)
        figures.append(
            f'<figure style="margin:4px;width:{_TILE * len(images)}px;font-size:11px;'
            f'overflow-wrap:anywhere"><div style="display:flex">{tiles}</div>'
            f"<figcaption>{caption}</figcaption></figure>"
        )
    return f'<div style="display:flex;flex-wrap:wrap">{"".join(figures)}</div>'


def _marks(samples: Samples, number: int) -> Iterator[tuple[str, dict[str, Any], torch.Tensor]]:
    """A sample's masks and boxes: torchvision's types, or fields with their usual names."""
    for path, column in samples.columns.items():
        for inner, leaf in leaves(column[number]):
            if isinstance(value := as_tensor(leaf), torch.Tensor):
                name = str(("", *path, *inner)[-1])
                match samples.kinds.get(path) or kind_of(value):
                    case ["tv_tensors", kind, about]:
                        yield kind, about, value.as_subclass(torch.Tensor)
                    case _:
                        yield _NAMES.get(name, ""), {}, value


def _tile(image: Image.Image, marks: list[tuple[str, Any, torch.Tensor]], number: int) -> str:
    pixels, boxes = np.array(image), []
    for kind, about, value in marks:
        if kind == "Mask" and value.shape[-2:] == pixels.shape[:2]:
            for layer, classes in enumerate(value.reshape(-1, *value.shape[-2:]).float().round()):
                on = (classes > 0).numpy()
                tints = _TINTS[(classes.long().numpy()[on] + layer - 1) % len(_TINTS)]
                pixels[on] = (pixels[on] + tints) // 2
        elif kind == "BoundingBoxes" and value.shape[-1:] == (4,):
            places = value.reshape(-1, 4) / torch.tensor(image.size * 2)
            boxes += [_box(about.get("format", "XYXY"), *one) for one in places.tolist()]
    image = Image.fromarray(pixels)
    image.thumbnail((2 * _TILE, 2 * _TILE))
    image.save(png := io.BytesIO(), "PNG")
    return (
        f'<div style="position:relative;overflow:hidden;flex:none"><img width="{_TILE}" '
        f'style="image-rendering:pixelated;display:block;margin:0" alt="sample {number}" '
        f'src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
        f"{''.join(boxes)}</div>"
    )


def _box(format: str, x: float, y: float, width: float, height: float) -> str:
    if format == "XYXY":
        width, height = width - x, height - y
    elif format == "CXCYWH":
        x, y = x - width / 2, y - height / 2
    place = f"left:{x:.1%};top:{y:.1%};width:{width:.1%};height:{height:.1%}"
    return f'<div style="{_BOX};{place}"></div>'
