"""A batch as HTML. Every piece of the stream's text goes through `_text`."""

import base64
import html
import io
from collections import Counter
from typing import Any

import numpy as np
import torch
from PIL import Image

from gensocket._base.checks import printable
from gensocket._base.errors import UsageError
from gensocket._batch.splitter import Splitter
from gensocket._batch.tree import Path, leaves

_MAX_IMAGES = 64
_MAX_ROWS = 32
_MAX_TEXT = 200
_TILE = 96
_MAGENTA = (255, 0, 255)


def to_html(batch: Any, info: dict[str, Any]) -> str:
    """An image grid with labels, each field's shape, range and NaNs, and the class balance."""
    try:
        samples = Splitter().split(batch)
        columns, others = samples.columns, samples.constants
    except UsageError:
        columns, others = {}, dict(leaves(batch))
    columns = {path: _as_tensor(column) for path, column in columns.items()}
    labels = _labels(columns, info.get("classes") or [])
    texts = [c for c in columns.values() if len(c) and isinstance(c[0], (str, np.str_))]
    captions = [list(parts) for parts in zip(*filter(len, [labels, *texts]), strict=True)]
    images = next((found for c in columns.values() if (found := as_images(c)) is not None), None)
    parts = [f"<p><b>{_text(info['name'])}</b>: the newest samples</p>"]
    if images is not None:
        parts.append(_grid(images[:_MAX_IMAGES], captions))
    elif captions:
        parts.append(_table(["sample"], [[" | ".join(map(str, c))] for c in captions[:_MAX_ROWS]]))
    fields = [_statistics(path, value) for path, value in {**columns, **others}.items()]
    parts.append(_table(["field", "dtype", "shape", "min", "mean", "max", "NaN", "inf"], fields))
    if labels:
        shares = Counter(labels).most_common(_MAX_ROWS)
        rows = [[name, count, "█" * round(20 * count / shares[0][1])] for name, count in shares]
        parts.append(_table(["class", "samples", ""], rows))
    return "".join(parts)


def as_images(column: Any) -> list[Image.Image] | None:
    """Pictures, if `column` looks like images or clips. Values outside [0, 1] are rescaled."""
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
    pixels = column[:_MAX_IMAGES, :, :, :3]
    if pixels.dtype != torch.uint8:
        broken = ~pixels.float().isfinite().all(-1, keepdim=True)
        pixels = pixels.float().nan_to_num(0, 0, 0)
        low, high = pixels.min().clamp(max=0), pixels.max().clamp(min=1)
        pixels = ((pixels - low) / (high - low) * 255).round().to(torch.uint8)
        pixels = torch.where(broken, torch.tensor(_MAGENTA, dtype=torch.uint8), pixels)
    return [Image.fromarray(image.expand(-1, -1, 3).contiguous().numpy()) for image in pixels]


def _text(value: Any) -> str:
    text = printable(value)
    return html.escape(text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "…")


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.dtype.isnative:
        return torch.tensor(value)
    return value


def _labels(columns: dict[Path, Any], classes: list[Any]) -> list[Any]:
    for key in ("label", "labels", "target", "y", 1):
        column = columns.get((key,))
        if isinstance(column, torch.Tensor) and column.ndim == 1 and not column.is_floating_point():
            known = dict(enumerate(classes))
            return [known.get(label, label) for label in column.tolist()]
    return []


def _grid(images: list[Image.Image], captions: list[list[Any]]) -> str:
    figures = []
    for number, image in enumerate(images):
        image.thumbnail((2 * _TILE, 2 * _TILE))
        image.save(png := io.BytesIO(), "PNG")
        caption = "<br>".join(map(_text, captions[number])) if captions else ""
        figures.append(
            f'<figure style="margin:4px;width:{_TILE}px;font-size:11px;overflow-wrap:anywhere">'
            f'<img width="{_TILE}" style="image-rendering:pixelated" alt="sample {number}" '
            f'src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
            f'<figcaption class="tex2jax_ignore mathjax_ignore">{caption}</figcaption></figure>'
        )
    return f'<div style="display:flex;flex-wrap:wrap">{"".join(figures)}</div>'


def _statistics(path: Path, value: Any) -> list[Any]:
    name = ".".join(map(str, path)) or "batch"
    value = _as_tensor(value)
    if not isinstance(value, torch.Tensor):
        is_column = isinstance(value, (list, tuple, np.ndarray))
        return [name, type(value).__name__, [len(value)] if is_column else repr(value)]
    numbers = value.abs().double() if value.is_complex() else value.double()
    finite = numbers[numbers.isfinite()]
    spread = [finite.min(), finite.mean(), finite.max()] if len(finite) else [float("nan")] * 3
    return [
        *(name, str(value.dtype).removeprefix("torch."), list(value.shape)),
        *(f"{float(number):.4g}" for number in spread),
        *(int(numbers.isnan().sum()), int(numbers.isinf().sum())),
    ]


def _table(header: list[str], rows: list[list[Any]]) -> str:
    def line(tag: str, cells: list[Any]) -> str:
        inner = "".join(f'<{tag} style="text-align:left">{_text(c)}</{tag}>' for c in cells)
        return f"<tr>{inner}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f'<table class="tex2jax_ignore mathjax_ignore">{line("th", header)}{body}</table>'
