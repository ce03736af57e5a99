"""Telling two batches apart, and telling what may not be in one."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from gensocket._batch.layout import Packing
from gensocket._batch.tree import key_name, leaves


def check_sendable(batch: Any) -> None:
    """Raise `UsageError`, naming the key, if a server would refuse `batch`."""
    Packing(batch, lambda tensor: None)


def difference(ours: Any, theirs: Any, tolerance: float = 0.0) -> str | None:
    """The first difference in words, or `None`. Only floats may differ by `tolerance`."""
    return next((f"{name} {how}" for name, how, *_ in _differing(ours, theirs, tolerance)), None)


def distances(ours: Any, theirs: Any) -> dict[str, float]:
    """For each field that differs: by what share of its norm, less what a short dtype rounds away.

    It is infinite unless both are floats or uint8 of one shape.
    """
    return {name: _distance(*pair) for name, _, *pair in _differing(ours, theirs, 0)}


def _differing(ours: Any, theirs: Any, tolerance: float) -> Iterator[tuple[str, str, Any, Any]]:
    """Each field that differs, how it does, and its two values."""
    left, right = dict(leaves(ours)), dict(leaves(theirs))
    for path in left.keys() ^ right.keys():
        yield key_name(path), "is in only one of them", None, None
    for path, value in left.items():
        if path in right and (how := _leaf_difference(value, right[path], tolerance)):
            yield key_name(path), how, value, right[path]


def _distance(ours: Any, theirs: Any) -> float:
    kind = _kind(ours)
    if kind != _kind(theirs) or not any(word in kind for word in ("float", "complex", "uint8")):
        return math.inf
    rounding = 1e-2 if getattr(ours, "itemsize", 8) <= 2 else 0
    floats = (_as_array(one) + np.float64(0) for one in (ours, theirs))
    ours, theirs = (np.nan_to_num(one, posinf=0, neginf=0) for one in floats)
    norm = max(np.linalg.norm(ours), np.linalg.norm(theirs))
    return float(np.linalg.norm(ours - theirs) / norm - rounding) if norm else math.inf


def _leaf_difference(ours: Any, theirs: Any, tolerance: float) -> str | None:
    if _kind(ours) != _kind(theirs):
        return f"is {_kind(ours)}, then {_kind(theirs)}"
    if isinstance(ours, (str, bytes)):  # NumPy would drop trailing zeros.
        return None if ours == theirs else "differs"
    ours, theirs = _as_array(ours), _as_array(theirs)
    if ours.dtype.kind in "fc":
        apart = ~np.isclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)
        if apart.any():
            return f"differs by up to {np.abs(ours[apart] - theirs[apart]).max():.3g}"
        return None
    return None if np.array_equal(ours, theirs) else "differs"


def _kind(value: Any) -> str:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        is_text = isinstance(value, np.ndarray) and value.dtype.kind in "SU"
        return f"{'text' if is_text else value.dtype} of shape {tuple(value.shape)}"
    return type(value).__name__


def _as_array(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    value = value.detach().cpu()
    if value.is_complex() or value.is_floating_point():  # NumPy has no bfloat16 or float8.
        value = value.to(torch.complex128 if value.is_complex() else torch.float64)
    return value.numpy(force=True)
