"""The interface that both transports implement."""

import itertools
import os
import weakref
from typing import Protocol

import torch

from gensocket._core.forks import close_in_children

_ids = itertools.count()
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


class Block:
    """Shared bytes, mapped into this process for as long as any view of `data` lives."""

    def __init__(self, data: torch.Tensor, fd: int | None = None) -> None:
        self.id = next(_ids)
        self.data = data
        self.size = len(data)
        self.fd = fd
        """What another process needs to map it. Only its maker keeps that."""
        self._close_fd = None if fd is None else weakref.finalize(self, os.close, fd)
        close_in_children(self)

    def close(self) -> None:
        if self._close_fd is not None:
            self._close_fd()
        self.data, self.fd = _NOTHING, None


class Transport(Protocol):
    name: str

    def allocate(self, size: int) -> Block:
        """A new block of at least `size` bytes."""

    def attach(self, fd: int, size: int) -> Block:
        """Map another process's block. It outlives that process. The caller closes `fd`."""
