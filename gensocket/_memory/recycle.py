"""Private buffers that are used again, since page faults cost ten times more than the copy."""

import weakref
from collections import deque

import numpy as np
import torch

_ALIGNMENT = 64
LARGE = 2**17
"""From this many bytes on, the allocator maps fresh pages rather than reusing its own."""


def keep_freed_batches() -> None:
    """Have glibc reuse a freed batch's pages, rather than return them and fault them in again.

    It keeps up to twice the largest block that was ever freed, if that was under 32 MiB. So this
    frees one, untouched. A process that has set glibc's thresholds itself keeps its settings.
    """
    np.empty(2**25 - 2**16, np.uint8)


class Recycler:
    """Hands out host memory, and takes it back when the last view of it is gone."""

    def __init__(self, keep: int = 0) -> None:
        """`keep` is how many buffers may be idle, unless `end_batch` works that out."""
        self._idle: deque[np.ndarray] = deque()
        self._taken = 0
        self._keep = keep

    def take(self, size: int) -> torch.Tensor:
        """`size` bytes that nothing else refers to."""
        self._taken += 1
        buffer = self._find(size + _ALIGNMENT)
        skip = -buffer.ctypes.data % _ALIGNMENT
        owner = buffer[skip : skip + size]
        weakref.finalize(owner, self._give_back, buffer).atexit = False
        return torch.from_numpy(owner)

    def take_array(self, size: int) -> np.ndarray:
        # Going through a tensor makes every view of the array keep the owner alive.
        return np.empty(size, np.uint8) if size < LARGE else self.take(size).numpy()

    def end_batch(self) -> None:
        """Keep enough idle buffers for two batches like the one just made."""
        self._keep, self._taken = 2 * self._taken, 0

    def clear(self) -> None:
        self._keep = 0
        self._idle.clear()

    def _find(self, size: int) -> np.ndarray:
        # Finalizers append at any moment, so the queue is rotated rather than iterated.
        for _ in range(len(self._idle)):
            buffer = self._idle.popleft()
            if size <= len(buffer) <= 2 * size:
                return buffer
            self._idle.append(buffer)
        if self._idle:
            self._idle.popleft()
        return np.empty(size + size // 8, np.uint8)

    def _give_back(self, buffer: np.ndarray) -> None:
        if len(self._idle) < self._keep:
            self._idle.append(buffer)
