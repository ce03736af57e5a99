"""A checksum that tells whether a source gave the same batches. Saved states hold it."""

import zlib
from typing import Any

import numpy as np
import torch

from gensocket._base.limits import MAX_NESTING
from gensocket._batch.tree import CONTAINERS, Path, check_nesting, children

_SUMMED = 4099
"""Values of each array that go into it, evenly spaced."""


def checksum(batch: Any, before: int = 0, path: Path = ()) -> int:
    """Of `batch`, after those whose checksum is `before`."""
    if not isinstance(batch, CONTAINERS):
        return zlib.crc32(_some_bytes(batch), before)
    if len(path) >= MAX_NESTING:
        check_nesting(batch, path)
    for key, part in children(batch):
        before = checksum(part, before, (*path, key))
    return before


def _some_bytes(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        try:
            leaf = leaf.numpy()
        except (TypeError, RuntimeError):  # It is on a GPU, needs a gradient, or NumPy has no such.
            if leaf.layout is not torch.strided or leaf.is_meta or leaf.is_nested:
                return b""  # Packing it will say why it cannot be served.
            some = leaf.detach().as_subclass(torch.Tensor).reshape(-1)[:: _step(leaf.numel())]
            return torch.cat([some, some[:0]]).cpu().view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, np.ndarray):
        values = leaf.reshape(-1) if leaf.flags.c_contiguous else leaf.flat
        return b"" if leaf.dtype.hasobject else values[:: _step(leaf.size)].tobytes()
    return leaf.tobytes() if isinstance(leaf, np.generic) else ascii(leaf).encode()


def _step(size: int) -> int:
    return size // _SUMMED | 1  # Odd, so that it does not keep to one column.
