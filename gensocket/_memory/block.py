"""The interface that both transports implement."""

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
import torch

from gensocket._base.forks import close_in_children

_ids = itertools.count()
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


class Region(msgspec.Struct, array_like=True, frozen=True):
    """The part of a batch that belongs on one device."""

    block: int
    gpu: str | None
    """The UUID of the GPU that it belongs on."""
    on_gpu: bool
    """False if the server's driver could not share GPU memory."""


class Block:
    """Shared bytes, mapped into this process for as long as any view of `data` lives."""

    def __init__(self, data: torch.Tensor, fd: int | None = None) -> None:
        self.id = next(_ids)
        self.data = data
        self.size = len(data)
        self.fd = fd
        """What another process needs to map it. Only the process that made it keeps that."""
        self.is_pinned = False
        self._finalizers: list[weakref.finalize] = []
        if fd is not None:
            self.on_close(os.close, fd)
        close_in_children(self)

    def on_close(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call `function` once, when this is closed or dropped. An exit frees all anyway."""
        finalizer = weakref.finalize(self, function, *arguments)
        finalizer.atexit = False
        self._finalizers.append(finalizer)

    def close(self) -> None:
        for finalizer in self._finalizers:
            finalizer()
        self.data, self.fd = _NOTHING, None


class Transport(Protocol):
    def allocate(self, size: int) -> Block:
        """A new block of at least `size` bytes."""

    def attach(self, fd: int, size: int) -> Block:
        """Map another process's block. It outlives that process. The caller closes `fd`."""
