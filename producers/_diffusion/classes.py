"""Class names, and drawing classes by weight."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gensocket.kit import UsageError

Weights = Mapping[Any, float] | Sequence[float]


def check_names(classes: Any) -> list[str] | None:
    """`classes` as distinct names, or `None` if it is."""
    if classes is None:
        return None
    if isinstance(classes, str) or not isinstance(classes, Sequence) or not classes:
        raise UsageError(f"classes must be a list of names, such as [cat,dog], not {classes!r}.")
    names = [str(name).strip() for name in classes]
    if "" in names or len(set(names)) < len(names):
        raise UsageError(f"classes must be distinct and not empty, unlike {_some(names)}.")
    return names


def check_weights(weights: Any) -> None:
    """Raise unless `weights` is `None`, or a list or mapping of usable weights."""
    if weights is None:
        return
    values = list(weights.values()) if isinstance(weights, Mapping) else weights
    if not (
        isinstance(values, Sequence)
        and all(isinstance(value, (int, float)) and 0 <= value < math.inf for value in values)
        and any(values)
    ):
        raise UsageError(
            "class_weights must be a list, or a mapping such as {cat:3,dog:1}, of numbers from "
            f"0 up that are not all 0, not {weights!r}."
        )


def find_class(key: Any, names: Sequence[str]) -> int:
    """The label that `key` means: a name, a synonym in a name like 'tabby, cat', or a number."""
    text = str(key)
    found = [label for label, name in enumerate(names) if name == text] or [
        label for label, name in enumerate(names) if text in name.split(", ")
    ]
    if len(found) > 1:
        raise UsageError(f"{text!r} could be any of the classes {found}. Give its number.")
    if found:
        return found[0]
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    raise UsageError(f"No class {text!r}. The {len(names)} classes are {_some(names)}.")


def class_shares(weights: Weights | None, names: Sequence[str]) -> np.ndarray:
    """Each class's probability. Those that a mapping leaves out get none."""
    shares = np.ones(len(names)) if weights is None else np.zeros(len(names))
    if isinstance(weights, Mapping):
        for key, weight in weights.items():
            shares[find_class(key, names)] += weight
    elif weights is not None:
        if len(weights) != len(names):
            raise UsageError(f"class_weights has {len(weights)} numbers for {len(names)} classes.")
        shares[:] = weights
    return shares / shares.sum()


def draw(shares: np.ndarray, uniforms: np.ndarray) -> list[int]:
    """A position in `shares` for each number in [0, 1), never one whose share is 0."""
    edges = np.cumsum(shares)
    return np.searchsorted(edges / edges[-1], uniforms, side="right").tolist()


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
