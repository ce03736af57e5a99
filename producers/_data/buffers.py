"""Memory for batches, reused because fresh pages cost more than filling them."""

import ctypes
import weakref
from collections import deque

import numpy as np

_SMALL = 1 << 17  # Below this, malloc reuses memory by itself.


class Buffers:
    """Hands out byte arrays, and takes one back only when its last view is gone."""

    def __init__(self, keep: int = 8) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=keep)

    def take(self, size: int) -> np.ndarray:
        """`size` uninitialised bytes that nothing else refers to."""
        if size < _SMALL:
            return np.empty(size, np.uint8)
        memory = self._reuse(size)
        # Every array, tensor and memoryview derived from the result keeps this object alive.
        owner = (ctypes.c_ubyte * len(memory)).from_buffer(memory.data)
        weakref.finalize(owner, self._idle.append, memory)
        return np.frombuffer(owner, np.uint8, size)

    def _reuse(self, size: int) -> np.ndarray:
        # Finalizers append from any thread at any time, so the deque is never iterated.
        for _ in range(len(self._idle)):
            memory = self._idle.popleft()
            if size <= len(memory) <= 2 * size:
                return memory
            self._idle.append(memory)
        return np.empty(size, np.uint8)
