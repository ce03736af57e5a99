"""Stacking a table's rows. Torch would transpose the lists in them, and refuses an empty cell."""

import contextlib
import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from gensocket import PerSample, kit

_NUMBERS = ("int", "uint", "float", "bool")
_SEEN_ROWS = 100_000


def column_kinds(dataset: Any) -> dict[str, str]:
    """What a Hugging Face table's columns hold, which one batch of them may not show."""
    features, table = getattr(dataset, "features", None), getattr(dataset, "data", None)
    if not isinstance(features, Mapping):
        return {}
    kinds = {name: str(getattr(feature, "dtype", "")) for name, feature in features.items()}
    for name in kinds.keys() & set(getattr(table, "column_names", ())):
        column = table.column(name)  # type: ignore[union-attr]
        if column.null_count and kinds[name].startswith(_NUMBERS):
            kinds[name] = "gaps"
        elif str(column.type).startswith(("list", "large_list")):
            lengths = (chunk.value_lengths().unique() for chunk in column[:_SEEN_ROWS].chunks)
            kinds[name] = "ragged" if len({n for one in lengths for n in one}) > 1 else ""
    return kinds


def collate(cells: list[Any], kinds: Mapping[str, str] | None = None) -> Any:
    """As `default_collate`, but the values of dicts keep a row for each sample."""
    first = next((cell for cell in cells if cell is not None), None)
    if not isinstance(first, MutableMapping):
        return kit.collate(cells)
    batch = copy.copy(first)
    for name in first:
        column = [None if cell is None else cell[name] for cell in cells]
        batch[name] = _column(column, (kinds or {}).get(name, ""))
    return batch


def _column(cells: list[Any], stated: str) -> Any:
    filled = [cell for cell in cells if cell is not None]
    kind = type(filled[0]).__name__ if filled else stated
    if kind in ("str", "string", "large_string"):
        return ["" if cell is None else cell for cell in cells]
    if kind.startswith((*_NUMBERS, "gaps")) and (stated == "gaps" or len(filled) < len(cells)):
        if any(float(cell) != cell for cell in filled if isinstance(cell, int)):
            raise TypeError("a column with empty cells holds an integer too large for a float")
        return torch.from_numpy(np.array(cells, np.float64))  # None becomes NaN.
    if filled and kind != "list":
        return collate(cells)
    rows: list[Any] = [
        [] if cell is None and kind in ("list", "ragged") else cell for cell in cells
    ]
    starts = kit.leaves([row[:1] for row in filled])
    if any(isinstance(leaf, torch.Tensor | np.ndarray) for _, leaf in starts):
        return kit.collate(cells)  # A sample's views, each of which is stacked.
    if stated != "ragged":
        with contextlib.suppress(TypeError, ValueError):  # Texts, or rows of unequal length.
            return torch.from_numpy(np.array(rows))
    return PerSample(rows)
