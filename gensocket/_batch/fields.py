"""What `Consumer.info` says."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import UsageError
from gensocket._batch.splitter import Splitter
from gensocket._batch.tree import leaves

_MAX_FIELDS = 256


def plain(value: Any) -> Any:
    """`value` as JSON would hold it. What JSON cannot hold becomes its text."""
    if isinstance(value, Mapping):
        return {plain(str(key)): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        return plain(value.tolist())
    if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63):
        return value
    return str(value).encode(errors="backslashreplace").decode()


def fields(batch: Any, count: int) -> dict[str, dict[str, Any]]:
    """The dtype and shape of each part of `batch`, by its dotted path."""
    try:
        samples = Splitter().split(batch, count)
        parts = [*samples.columns.items(), *samples.constants.items()]
    except UsageError:
        parts = list(leaves(batch))
    return {".".join(map(str, path)): _field(value) for path, value in parts[:_MAX_FIELDS]}


def _field(value: Any) -> dict[str, Any]:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return {"dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    if isinstance(value, (list, tuple)):
        return {"dtype": type(value[0]).__name__ if value else "list", "shape": [len(value)]}
    return {"dtype": type(value).__name__, "shape": []}
