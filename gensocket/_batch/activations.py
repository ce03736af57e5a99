"""Statistics of the activations that a stream's encoders add."""

from typing import Any

import torch
from torch import Tensor

from gensocket._batch.markup import heading, table

_OUTPUTS = {"hidden", "latent", "features"}
_HEADER = [
    "field",
    "units",
    "vectors",
    "mean",
    "std",
    "mean norm",
    "largest",
    "zeros",
    "dead units",
]


def fields(info: dict[str, Any]) -> set[str]:
    """The names that activations have in this stream. A `key` of the user's is a prefix."""
    names = set(_OUTPUTS)
    for key, about in info.get("encoders", {}).items():
        names |= {prefix + layer for layer in about.get("layers", ()) for prefix in ("", f"{key}_")}
        if about.get("output") in _OUTPUTS:
            names.add(key)
    return names


def section(tensors: dict[str, Tensor], names: set[str]) -> str:
    rows = [
        [name, *_figures(vectors)]
        for name, value in tensors.items()
        if name in names and value.ndim > 1 and value.is_floating_point()
        if (vectors := _vectors(name, value, tensors)).numel()
    ]
    about = "without padding; a dead unit has one value in all of these samples"
    return heading("Activations", about) + table(_HEADER, rows) if rows else ""


def _vectors(name: str, value: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    """A row for each token, pixel or sample, and a column for each unit."""
    if value.ndim > 3:
        return value.movedim(1, -1).flatten(0, -2)
    masks = {
        prefix: mask
        for key, mask in tensors.items()
        if key.endswith("attention_mask") and mask.shape == value.shape[:-1]
        if f"{name}_".startswith(prefix := key.removesuffix("attention_mask"))
    }
    return value[masks[max(masks, key=len)] != 0] if masks else value.flatten(0, -2)


def _figures(vectors: Tensor) -> list[Any]:
    vectors = vectors.float()
    count, units = vectors.shape
    unit = int(vectors.abs().amax(0).argmax())
    largest = vectors[vectors[:, unit].abs().argmax(), unit]
    numbers = vectors.mean(), vectors.std(correction=0), torch.linalg.norm(vectors, dim=1).mean()
    return [
        *(units, count, *(f"{number:.4g}" for number in numbers)),
        f"{largest:.4g} in unit {unit}",
        f"{(vectors == 0).sum() / vectors.numel():.1%}",
        int((vectors == vectors[0]).all(0).sum()) if count > 1 else "",
    ]
