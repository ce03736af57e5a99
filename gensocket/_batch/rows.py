"""Whether a collate function's rows are its samples. Equal numbers of them may be chance."""

import copy
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from gensocket._batch.compare import as_array, difference
from gensocket._batch.samples import Samples
from gensocket._batch.splitter import Splitter
from gensocket._batch.tree import ARRAYS, Path, key_name


def doubt_about(samples: Samples, given: int) -> str:
    """What suggests that the rows of a column are not the `given` samples, if anything does."""
    count = samples.count
    for path, column in samples.columns.items():
        if not isinstance(column, ARRAYS):
            continue
        if column.ndim in (2, 3) and column.shape[1] == given:
            return (
                f"{key_name(path)} has shape {tuple(column.shape)}, so its {given} samples could "
                "lie along the second axis"
            )
        if column.ndim == 2 and column.shape[1] > 1:
            numbers = column[:, 0].tolist()
        elif column.ndim == 1 and path and "batch" in str(path[-1]):
            numbers = column.tolist()
        else:
            continue
        if all(n in range(count) for n in numbers) and any(numbers) and numbers == sorted(numbers):
            return f"{key_name(path)} could say, for each row, which sample of the batch it is from"
    return ""


def keeps_rows(collate: Callable[[Any], Any], lists: dict[str, bool], samples: list[Any]) -> bool:
    """Whether `collate` gives each sample one row, whatever their number and order."""

    def collated(some: list[Any]) -> Samples:
        splitter = Splitter()
        splitter.lists = lists
        return splitter.split(collate(copy.deepcopy(some)), len(some))

    trials = [samples, samples, samples[1:] + samples[:1], samples[: max(1, len(samples) - 2)]]
    first, again, rotated, _ = found = [collated(some) for some in trials]
    if [one.count for one in found] != [len(some) for some in trials]:
        return False
    steady = [  # A random field differs anyway.
        path
        for path, column in first.columns.items()
        if isinstance(column, ARRAYS) and not difference(column, again.columns[path])
    ]
    return _rows(first, steady) == _rows(rotated, steady)


def _rows(samples: Samples, paths: list[Path]) -> Counter[tuple[bytes, ...]]:
    """In no order, since a collate function may sort its samples."""
    columns = [samples.columns[path] for path in paths]
    arrays = [as_array(one) if isinstance(one, torch.Tensor) else one for one in columns]
    return Counter(tuple(one[row].tobytes() for one in arrays) for row in range(samples.count))
