"""Copying tensors into and out of blocks, on any pair of devices.

Ordering needs no IPC events: a batch is announced, and a slot released, only after `wait`.
"""

import ctypes
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from gensocket._batch.layout import is_dense
from gensocket._memory import runtime
from gensocket._memory.cuda import streams_in_use
from gensocket._memory.pinning import staging_for
from gensocket._memory.recycle import LARGE, Recycler

_PER_THREAD = 2**24
_memmove_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memmove", ctypes.PyDLL(None))
)


def move_bytes(target: int, source: int | bytes, size: int) -> None:
    """Copy on one thread. Torch's threads would spin on cores that trainers need."""
    # For a small copy, letting go of the GIL would cost more than the copy.
    (_memmove_with_gil if size < LARGE else ctypes.memmove)(target, source, size)


def same_bytes(source: torch.Tensor, strides: tuple[int, ...]) -> bool:
    """Whether the host memory of `source` can be copied as it is to a tensor with `strides`."""
    return (
        source.is_cpu
        and source.stride() == strides
        and is_dense(source)
        and not (source.is_conj() or source.is_neg())
    )


def overwrite(targets: Iterable[torch.Tensor], sources: Iterable[torch.Tensor]) -> bool:
    """Copy host tensors over others of their shapes and layouts, or say that they are not such.

    It has threads of its own. Torch's meet after each tensor, which took 25 times as long while
    another process kept the cores busy.
    """
    moves = []
    for target, source in zip(targets, sources, strict=True):
        is_on_host = runtime.index_of(target) is runtime.index_of(source) is None
        if not (
            is_on_host and source.dtype == target.dtype and same_bytes(source, target.stride())
        ):
            return False
        moves.append((target.data_ptr(), source.data_ptr(), source.nbytes))
    ways = min(torch.get_num_threads(), 1 + sum(size for _, _, size in moves) // _PER_THREAD)

    def move(way: int) -> None:
        for target, source, size in moves:
            start, stop = size * way // ways, size * (way + 1) // ways
            move_bytes(target + start, source + start, stop - start)

    with ThreadPoolExecutor(ways) as threads:
        threads.map(move, range(1, ways))
        move(0)
    return True


def _copy_on_host(target: torch.Tensor, source: torch.Tensor) -> None:
    if same_bytes(source, target.stride()):
        move_bytes(target.data_ptr(), source.data_ptr(), source.nbytes)
    else:
        target.copy_(source)


class Copier:
    """Queues copies, and waits for those copies alone.

    A reader copies on side streams, so that it never waits for its own training kernels. A
    writer copies on the current streams, behind the kernels that make the batch.

    Until `wait` returns, a source must not change and a target must not be read.
    """

    def __init__(self, *, side_streams: bool) -> None:
        self.recycler = Recycler()
        self._side: dict[int, Any] | None = {} if side_streams else None
        self._busy: dict[int, Any] = {}
        self._in_use: list[torch.Tensor] = []
        self._downloads: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Targets that are not pinned, each with the pinned tensor that its values arrive in."""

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
        """`target` is dense, and has the shape and dtype of `source`."""
        origin, home = runtime.index_of(source), runtime.index_of(target)
        if origin is None and home is None:
            _copy_on_host(target, source)
        elif source.numel() == 0:
            return
        elif origin is None:
            self._upload(target, source)
        elif home is None:
            self._download(target, source, origin)
        elif origin == home:
            self._queue(target, source)
        else:
            # Torch's peer access does not cover a block, so only its own GPU may touch it.
            gpu = home if self._side is None else origin
            self._queue(target, self._laid_out_like(target, source, gpu))

    def wait(self) -> None:
        """Return when every queued copy is done."""
        while self._busy:
            self._busy.popitem()[1].synchronize()
        while self._downloads:
            _copy_on_host(*self._downloads.pop())
        self._in_use.clear()

    def _upload(self, target: torch.Tensor, source: torch.Tensor) -> None:
        # Torch would gather a strided source, pinned or not, into pageable memory.
        direct = same_bytes(source, target.stride()) and runtime.is_pinned(source)
        if not direct and (staged := staging_for(target)) is not None:
            _copy_on_host(staged, source)
            source = staged
        self._queue(target, source)

    def _download(self, target: torch.Tensor, source: torch.Tensor, gpu: int) -> None:
        if source.stride() != target.stride():
            # Torch may reorder on the host, and does not wait for the values before it does.
            source = self._laid_out_like(target, source, gpu)
        if not runtime.is_pinned(target) and (staged := staging_for(target)) is not None:
            self._downloads.append((target, staged))
            target = staged
        self._queue(target, source)

    def _laid_out_like(self, target: torch.Tensor, source: torch.Tensor, gpu: int) -> torch.Tensor:
        between = self.empty(tuple(target.shape), target.stride(), target.dtype, gpu)
        self._queue(between, source)
        return between

    def _queue(self, target: torch.Tensor, source: torch.Tensor) -> None:
        gpus = [gpu for gpu in map(runtime.index_of, (source, target)) if gpu is not None]
        streams = [self._busy.setdefault(gpu, self._stream(gpu)) for gpu in gpus]
        self._in_use.append(source)
        streams_in_use.update(streams)
        runtime.queue_copy(target, source, streams)

    def _stream(self, gpu: int) -> Any:
        if self._side is None:
            return runtime.current_stream(gpu)
        if gpu not in self._side:
            self._side[gpu] = runtime.new_stream(gpu)
        return self._side[gpu]
