"""A batch as one array of bytes, for `peek` and for Ray, which maps it without a copy."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from gensocket._batch.layout import Packing, unpack
from gensocket._memory.copy import Copier
from gensocket._memory.pool import write_packed

Flat = tuple[np.ndarray, int]
"""The bytes, and where the skeleton starts among them."""


def flatten(batch: Any, copier: Copier | None = None) -> Flat:
    """Copy `batch` to the host. It is refused if a server would refuse it."""
    packing = Packing(batch, lambda tensor: None)
    memory = torch.zeros(packing.sizes[0], dtype=torch.uint8, device="cpu")
    write_packed(packing, [memory], copier or Copier(side_streams=False))
    return memory.numpy(), packing.skeleton_span[0]


def unflatten(flat: Flat) -> Any:
    """The batch, as views that must not be written to."""
    data, start = flat
    # Ray's arrays are read-only, which torch has no notion of and warns about.
    interface = {**data.__array_interface__, "data": (data.ctypes.data, False)}
    memory = np.asarray(SimpleNamespace(__array_interface__=interface, keeps_alive=data))
    return unpack(data[start:].tobytes(), [torch.from_numpy(memory)])
