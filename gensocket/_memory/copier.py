"""Copying tensors into and out of blocks, on any pair of devices.

Ordering needs no IPC events: a batch is announced, and a slot released, only after `wait`.
"""

from typing import Any

import numpy as np
import torch

from gensocket._core.layout import is_dense
from gensocket._memory import runtime
from gensocket._memory.move import move_bytes
from gensocket._memory.recycle import LARGE, Recycler


def same_bytes(source: torch.Tensor, strides: tuple[int, ...]) -> bool:
    """Whether the host memory of `source` can be copied as it is to a tensor with `strides`."""
    return (
        source.is_cpu
        and source.stride() == strides
        and is_dense(source)
        and not (source.is_conj() or source.is_neg())
    )


class Copier:
    """Queues copies, and waits for those copies alone.

    A reader copies on side streams, so that it never waits for its own training kernels. A
    writer copies on the current streams, behind the kernels that make the batch.
    """

    def __init__(self, *, side_streams: bool) -> None:
        self.recycler = Recycler()
        self._side: dict[int, Any] | None = {} if side_streams else None
        self._busy: dict[int, Any] = {}

    def empty(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, gpu: int | None
    ) -> torch.Tensor:
        if gpu is not None:
            return runtime.empty(shape, strides, dtype, self._stream(gpu))
        size = torch.Size(shape).numel() * dtype.itemsize
        if size < LARGE:
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        return self.recycler.take(size).view(dtype).as_strided(shape, strides).detach()

    def clone(self, source: torch.Tensor, gpu: int | None) -> torch.Tensor:
        """A private copy, on a GPU or the host."""
        if gpu is None and source.nbytes < LARGE and runtime.index_of(source) is None:
            return source.clone()
        like = source if is_dense(source) else torch.empty_like(source, device="meta")
        target = self.empty(tuple(source.shape), like.stride(), source.dtype, gpu)
        self.copy(target, source)
        return target

    def clone_array(self, source: np.ndarray) -> np.ndarray:
        if source.nbytes < LARGE:
            return source.copy(order="K")
        memory = self.recycler.take_array(source.nbytes)
        target = np.ndarray(
            source.shape, source.dtype, memory, order="F" if np.isfortran(source) else "C"
        )
        if target.strides == source.strides:
            move_bytes(target.ctypes.data, source.ctypes.data, source.nbytes)
        else:
            target[...] = source
        return target

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        gpus = [gpu for gpu in map(runtime.index_of, (source, target)) if gpu is not None]
        if gpus:
            streams = [self._busy.setdefault(gpu, self._stream(gpu)) for gpu in gpus]
            runtime.queue_copy(target, source, streams)
        elif same_bytes(source, target.stride()):
            move_bytes(target.data_ptr(), source.data_ptr(), source.nbytes)
        else:
            target.copy_(source)

    def wait(self) -> None:
        """Return when every queued copy is done."""
        while self._busy:
            self._busy.popitem()[1].synchronize()

    def _stream(self, gpu: int) -> Any:
        if self._side is None:
            return runtime.current_stream(gpu)
        if gpu not in self._side:
            self._side[gpu] = runtime.new_stream(gpu)
        return self._side[gpu]
