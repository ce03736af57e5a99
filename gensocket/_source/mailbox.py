"""Passing a result from a worker to its parent, in memory that both map and use again.

Torch gives each batch fresh shared memory, whose page faults cost ten times the stacking.
"""

import io
import mmap
import os
import pickle
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import numpy as np
import torch

from gensocket._base.forks import close_in_children
from gensocket._base.linux import memory_file
from gensocket._batch.layout import is_dense
from gensocket._memory.recycle import LARGE


class Outbox:
    """A worker's end, which holds one value. It is a memfd, so /dev/shm does not limit it."""

    def __init__(self) -> None:
        self._fd = memory_file("gensocket-worker")
        self._memory = np.empty(0, np.uint8)
        self._end = self._size_told = 0
        self._reserved: dict[int, tuple[int, np.ndarray]] = {}
        """By address: its offset, and a view, so that nothing else can come to lie there."""

    def reserve(self, size: int) -> np.ndarray:
        """Bytes that the next `put` need not copy, and that the one after may overwrite."""
        start = -(-self._end // 64) * 64
        self._end = start + size
        if self._end > len(self._memory):
            os.ftruncate(self._fd, self._end + self._end // 4)
            self._memory = np.frombuffer(mmap.mmap(self._fd, 0), np.uint8)
        memory = self._memory[start : self._end]
        self._reserved[memory.ctypes.data] = start, memory
        return memory

    def put(self, value: Any) -> None:
        self._spans: list[tuple[int, int]] = []
        """Where the large arrays lie, and last the pickle of the rest."""
        self._store(dumps(value, lambda array: len(raw := array.raw()) < LARGE or self._store(raw)))

    def announce(self, pipe: Connection) -> None:
        has_grown = len(self._memory) > self._size_told
        self._end, self._reserved, self._size_told = 0, {}, len(self._memory)
        pipe.send((self._spans, has_grown))
        if has_grown:
            send_handle(pipe, self._fd, os.getppid())

    def _store(self, buffer: Any) -> bool:
        data = np.frombuffer(buffer, np.uint8)
        if (address := data.ctypes.data) not in self._reserved:
            (memory := self.reserve(len(data)))[:] = data
            address = memory.ctypes.data
        start = self._reserved[address][0]
        self._spans.append((start, start + len(data)))
        return False


class Inbox:
    """The parent's end. Only its own child writes to it, which is why pickle is safe here."""

    def __init__(self) -> None:
        self._views: Callable[[], object] = lambda: None
        close_in_children(self)

    @property
    def is_lent(self) -> bool:
        """Whether some view of the last value is still alive."""
        return self._views() is not None

    def receive(self, pipe: Connection) -> None:
        self._spans, has_grown = pipe.recv()
        if has_grown:
            with open(recv_handle(pipe), "r+b", buffering=0) as file:
                self._mapping: Any = mmap.mmap(file.fileno(), 0)

    def get(self, lend: bool) -> Any:
        """The value. With `lend`, its large arrays are views of this, and not copies."""
        memory = np.frombuffer(self._mapping, np.uint8)
        self._views = weakref.ref(memory)
        *arrays, rest = (memory[start:end] for start, end in self._spans)
        return pickle.loads(rest.data, buffers=arrays if lend else map(np.copy, arrays))

    def close(self) -> None:
        self._mapping = None


def dumps(value: Any, keeps_inside: Callable[[Any], Any] | None = None) -> memoryview:
    """A pickle of `value`, less the bytes of each array for which `keeps_inside` is false."""
    out = io.BytesIO()
    _Pickler(out, protocol=5, buffer_callback=keeps_inside).dump(value)
    return out.getbuffer()


def is_plain(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.layout is not torch.strided
    return tensor.is_cpu and not is_special and tensor.numel() > 0


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Send a tensor's bytes as they are: torch's own way serialises its whole storage."""
        if type(value) is not torch.Tensor or not is_plain(value):
            return NotImplemented
        dense = value.detach().resolve_conj().resolve_neg()
        dense = dense if is_dense(dense) else dense.clone()
        data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
        return _tensor, (data, dense.dtype, tuple(dense.shape), dense.stride())


def _tensor(data: np.ndarray, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).as_strided(*layout)
