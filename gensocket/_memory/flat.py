"""A batch as bytes: in the blocks of a slot, or in one array for Ray."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from gensocket._batch.layout import Packing, unpack, view
from gensocket._memory import runtime
from gensocket._memory.copy import Copier, move_bytes, same_bytes

Flat = tuple[np.ndarray, int]
"""The bytes, and where the skeleton starts among them."""


def flatten(batch: Any) -> Flat:
    """Copy `batch` to the host. It is refused if a server would refuse it."""
    packing = Packing(batch, lambda tensor: None)
    memory = torch.zeros(packing.sizes[0], dtype=torch.uint8, device="cpu")
    write_packed(packing, [memory], Copier(side_streams=False))
    return memory.numpy(), packing.skeleton_span[0]


def unflatten(flat: Flat) -> Any:
    """The batch, as views that must not be written to."""
    data, start = flat
    # Ray's arrays are read-only, which torch has no notion of and warns about.
    interface = {**data.__array_interface__, "data": (data.ctypes.data, False)}
    memory = np.asarray(SimpleNamespace(__array_interface__=interface, keeps_alive=data))
    return unpack(data[start:].tobytes(), [torch.from_numpy(memory)])


def write_packed(packing: Packing, memory: list[torch.Tensor], copier: Copier) -> None:
    """Carry out `packing` into one stretch of bytes per region."""
    host = memory[0].data_ptr()
    for placed in packing.placed:
        source = placed.source
        if isinstance(source, np.ndarray):
            move_bytes(host + placed.offset, source.ctypes.data, source.nbytes)
        elif (
            placed.region == 0
            and runtime.index_of(source) is None
            and same_bytes(source, placed.strides)
        ):
            move_bytes(host + placed.offset, source.data_ptr(), source.nbytes)
        else:
            region = memory[placed.region]
            target = view(region, placed.offset, source.dtype, source.shape, placed.strides)
            copier.copy(target, source)
    move_bytes(host + packing.skeleton_span[0], packing.skeleton, len(packing.skeleton))
    copier.wait()
