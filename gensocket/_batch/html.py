"""A batch as HTML. Every piece of the stream's text goes through `markup.text`."""

from collections import Counter
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import UsageError
from gensocket._batch import activations, pictures, tokens
from gensocket._batch.markup import heading, table, text
from gensocket._batch.pictures import as_images, as_tensor
from gensocket._batch.splitter import Splitter
from gensocket._batch.tree import Path, leaves

_MAX_ROWS = 32
_MAX_TEXT = 1000


def to_html(
    batch: Any,
    info: dict[str, Any],
    count: int | None = None,
    tokenizer: Any = None,
    first: tuple[Any, int] | None = None,
) -> str:
    """The newest samples. `first` is the first batch and its count, if the stream is steered."""
    page = _samples(batch, count, info, tokenizer, "the newest samples")
    if first is not None:
        keys = ["version", "staleness"]
        rows = [[one["name"], *(one[key] for key in keys)] for one in info["publishers"]]
        pages = _samples(*first, info, tokenizer, "its first samples"), page
        sides = "".join(f'<div style="flex:1;min-width:0">{one}</div>' for one in pages)
        page = table(["publisher", *keys], rows) if rows else "<p>No trainer is publishing.</p>"
        page += f'<div style="display:flex;gap:16px">{sides}</div>'
    # Or a notebook would typeset what lies between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'


def _samples(batch: Any, count: int | None, info: dict[str, Any], tokenizer: Any, what: str) -> str:
    """Pictures with captions, decoded tokens, each field's statistics, and the class balance."""
    try:
        samples = Splitter().split(batch, count)
        columns, others = samples.columns, samples.constants
    except UsageError:
        samples, columns, others = None, {}, dict(leaves(batch))
    columns = {path: as_tensor(column) for path, column in columns.items()}
    named = {_name(path): column for path, column in columns.items()}
    tensors = {name: c for name, c in named.items() if isinstance(c, torch.Tensor)}
    outputs, notes = activations.fields(info), _notes(named, info)
    # A layer's output may have the shape of pictures by chance.
    drawable = (name for name in named if name not in outputs - {"latent"})
    shown = next((name for name in drawable if as_images(named[name])), None)
    parts = [f"<p><b>{text(info['name'])}</b>: {what}</p>"]
    if shown is not None:
        if shown in outputs:
            parts.append(heading(shown, "its first channels, as colours"))
        column = named[shown]
        views = column.unbind(1) if info.get("views") and shown in tensors else [column]
        images = [found for view in views if (found := as_images(view))]
        parts.append(pictures.grid(images or [as_images(column) or []], samples, [*notes.values()]))
    elif notes:
        rows = [list(row) for row in zip(*notes.values(), strict=True)]
        parts.append(table(list(notes), rows[:_MAX_ROWS], _MAX_TEXT))
    parts += [*tokens.sections(tensors, info, tokenizer), activations.section(tensors, outputs)]
    fields = [_statistics(path, value) for path, value in {**columns, **others}.items()]
    parts.append(table(["field", "dtype", "shape", "min", "mean", "max", "NaN", "inf"], fields))
    if "class" in notes:
        shares = Counter(notes["class"]).most_common(_MAX_ROWS)
        rows = [[name, count, "█" * round(20 * count / shares[0][1])] for name, count in shares]
        parts.append(table(["class", "samples", ""], rows))
    return "".join(parts)


def _name(path: Path) -> str:
    return ".".join(map(str, path)) or "batch"


def _notes(columns: dict[str, Any], info: dict[str, Any]) -> dict[str, list[Any]]:
    """What there is to say of each sample: its class, its texts, and where it came from."""
    numbers = {
        name: column.tolist()
        for name, column in columns.items()
        if isinstance(column, torch.Tensor) and column.ndim == 1 and len(column)
    }
    notes = {}
    for name in ("label", "labels", "target", "y", "1"):
        if name in numbers and not columns[name].is_floating_point():
            classes = dict(enumerate(info.get("classes") or []))
            notes["class"] = [classes.get(label, label) for label in numbers[name]]
            break
    for name, column in columns.items():
        if len(column) and isinstance(column[0], (str, np.str_)):
            notes[name] = list(column)
    if "source" in numbers and "sources" in info:
        sources = dict(enumerate(info["sources"]))
        notes["source"] = [f"from {sources.get(one, one)}" for one in numbers["source"]]
    for name, form in (("score", "score {:.3g}"), ("version", "version {}")):
        if name in numbers:
            notes[name] = list(map(form.format, numbers[name]))
    return notes


def _statistics(path: Path, value: Any) -> list[Any]:
    name, value = _name(path), as_tensor(value)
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
