"""Passing a result from a worker to its parent, in memory that both map and use again.

Torch gives each batch fresh shared memory, whose page faults cost ten times the stacking.
"""

import io
import mmap
import os
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gensocket._base.forks import close_in_children
from gensocket._batch.layout import is_dense
from gensocket._memory.recycle import LARGE

Spans = list[tuple[int, int]]
"""Where the large arrays lie, and last the pickle of the rest."""


class Mailbox:
    """Holds one value. It is a memfd, so the size of /dev/shm does not matter.

    Only a process and its own child share one, which is why pickle is safe here.
    """

    def __init__(self, fd: int) -> None:
        self.file = io.FileIO(fd, "r+")
        self._mapping: Any = b""
        self._end = 0
        self._reserved: dict[int, int] = {}
        """By address, the offsets of what has been made in place for the next `put`."""
        self._views: Callable[[], object] = lambda: None
        close_in_children(self)

    @property
    def is_lent(self) -> bool:
        """Whether some view of the last value is still alive."""
        return self._views() is not None

    def reserve(self, size: int) -> np.ndarray:
        """Bytes that the next `put` need not copy, and that the one after may overwrite."""
        start = -(-self._end // 64) * 64
        self._end = start + size
        memory = self._bytes(self._end)[start : self._end]
        self._reserved[memory.ctypes.data] = start
        return memory

    def put(self, value: Any) -> Spans:
        spans: Spans = []

        def store(buffer: Any) -> None:
            data = np.frombuffer(buffer, np.uint8)
            if (address := data.ctypes.data) not in self._reserved:
                (memory := self.reserve(len(data)))[:] = data
                address = memory.ctypes.data
            spans.append((self._reserved[address], self._reserved[address] + len(data)))

        try:
            store(dumps(value, lambda array: len(raw := array.raw()) < LARGE or store(raw)))
            return spans
        finally:
            self._end, self._reserved = 0, {}

    def get(self, spans: Spans, lend: bool) -> Any:
        """The value. With `lend`, its large arrays are views of this, and not copies."""
        memory = self._bytes(spans[-1][1])
        self._views = weakref.ref(memory)
        *arrays, rest = (memory[start:end] for start, end in spans)
        return pickle.loads(rest.data, buffers=arrays if lend else map(np.copy, arrays))

    def close(self) -> None:
        self._mapping = b""
        self.file.close()

    def _bytes(self, least: int) -> np.ndarray:
        if len(self._mapping) < least:
            if os.fstat(self.file.fileno()).st_size < least:
                self.file.truncate(least + least // 4)
            self._mapping = mmap.mmap(self.file.fileno(), 0)
        return np.frombuffer(self._mapping, np.uint8)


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
