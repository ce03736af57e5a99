"""A batch as HTML. Every piece of the stream's text goes through `markup.text`."""

import base64
import io
from collections import Counter
from typing import Any

import numpy as np
import torch
from PIL import Image

from gensocket._base.errors import UsageError
from gensocket._batch import activations, tokens
from gensocket._batch.markup import heading, table, text
from gensocket._batch.splitter import Splitter
from gensocket._batch.tree import Path, leaves

_MAX_IMAGES = 64
_MAX_ROWS = 32
_TILE = 96
_MAGENTA = (255, 0, 255)


def to_html(
    batch: Any,
    info: dict[str, Any],
    count: int | None = None,
    tokenizer: Any = None,
) -> str:
    """Pictures with captions, decoded tokens, each field's statistics, and the class balance."""
    try:
        samples = Splitter().split(batch, count)
        columns, others = samples.columns, samples.constants
    except UsageError:
        columns, others = {}, dict(leaves(batch))
    columns = {path: _as_tensor(column) for path, column in columns.items()}
    tensors = {_name(path): c for path, c in columns.items() if isinstance(c, torch.Tensor)}
    outputs = activations.fields(info)
    labels = _labels(columns, info.get("classes") or [])
    texts = [c for c in columns.values() if len(c) and isinstance(c[0], (str, np.str_))]
    captions = [list(parts) for parts in zip(*filter(len, [labels, *texts]), strict=True)]
    # A layer's output may have the shape of pictures by chance.
    drawable = {_name(p): c for p, c in columns.items() if _name(p) not in outputs - {"latent"}}
    pictured = ((name, found) for name, c in drawable.items() if (found := as_images(c)))
    shown, images = next(pictured, ("", None))
    parts = [f"<p><b>{text(info['name'])}</b>: the newest samples</p>"]
    if images is not None:
        if shown in outputs:
            parts.append(heading(shown, "its first channels, as colours"))
        parts.append(_grid(images[:_MAX_IMAGES], captions))
    elif captions:
        parts.append(table(["sample"], [[" | ".join(map(str, c))] for c in captions[:_MAX_ROWS]]))
    parts += [*tokens.sections(tensors, info, tokenizer), activations.section(tensors, outputs)]
    fields = [_statistics(path, value) for path, value in {**columns, **others}.items()]
    parts.append(table(["field", "dtype", "shape", "min", "mean", "max", "NaN", "inf"], fields))
    if labels:
        shares = Counter(labels).most_common(_MAX_ROWS)
        rows = [[name, count, "█" * round(20 * count / shares[0][1])] for name, count in shares]
        parts.append(table(["class", "samples", ""], rows))
    # Or a notebook would typeset what lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def as_images(column: Any) -> list[Image.Image] | None:
    """Pictures, if `column` looks like images or clips. Values outside [0, 1] are rescaled."""
    if isinstance(column, list | tuple):
        loose = [_as_image(item) for item in column[:_MAX_IMAGES]]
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
    pixels = column[:_MAX_IMAGES, :, :, :3]
    if pixels.dtype != torch.uint8:
        broken = ~pixels.float().isfinite().all(-1, keepdim=True)
        pixels = pixels.float().nan_to_num(0, 0, 0)
        low, high = pixels.min().clamp(max=0), pixels.max().clamp(min=1)
        pixels = ((pixels - low) / (high - low) * 255).round().to(torch.uint8)
        pixels = torch.where(broken, torch.tensor(_MAGENTA, dtype=torch.uint8), pixels)
    return [Image.fromarray(image.expand(-1, -1, 3).contiguous().numpy()) for image in pixels]


def _as_image(item: Any) -> Image.Image | None:
    """One of a list of pictures, each of its own size."""
    if not isinstance(item := _as_tensor(item), torch.Tensor):
        return None
    # A table of floats with no channels is more often boxes or features.
    item = item[None] if item.ndim == 2 and item.dtype == torch.uint8 else item
    return found[0] if (found := as_images(item[None])) else None


def _name(path: Path) -> str:
    return ".".join(map(str, path)) or "batch"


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
        caption = "<br>".join(map(text, captions[number])) if captions else ""
        figures.append(
            f'<figure style="margin:4px;width:{_TILE}px;font-size:11px;overflow-wrap:anywhere">'
            f'<img width="{_TILE}" style="image-rendering:pixelated" alt="sample {number}" '
            f'src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
            f"<figcaption>{caption}</figcaption></figure>"
        )
    return f'<div style="display:flex;flex-wrap:wrap">{"".join(figures)}</div>'


def _statistics(path: Path, value: Any) -> list[Any]:
    name, value = _name(path), _as_tensor(value)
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
