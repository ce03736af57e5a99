"""A checksum that tells whether two iterators gave the same batches."""

import zlib
from typing import Any

import numpy as np
import torch

from gensocket._batch.tree import leaves

_DIGESTED = 2**16
"""Values of each array that go into a digest, evenly spaced."""


def digest(batch: Any, before: int) -> int:
    """Of `batch`, after those whose digest is `before`."""
    for _, leaf in leaves(batch):
        before = zlib.crc32(_some_bytes(leaf), before)
    return before


def _some_bytes(leaf: Any) -> bytes:
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return leaf.reshape(-1)[:: 1 + leaf.size // _DIGESTED].tobytes()
    if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and leaf.numel():
        some = leaf.detach().as_subclass(torch.Tensor).reshape(-1)[:: 1 + leaf.numel() // _DIGESTED]
        return torch.cat([some, some[:1]]).cpu().view(torch.uint8).numpy().tobytes()
    return ascii(leaf).encode()
