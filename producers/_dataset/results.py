"""Passing a result from a forked worker to its parent, through memory that is reused."""

import io
import os
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gensocket.kit import Recycler, memory_file


class Mailbox:
    """Holds one value. It is a memfd, so the size of /dev/shm does not matter.

    Only a process and its own fork share one, which is why pickle is safe here.
    """

    def __init__(self) -> None:
        self._fd = memory_file("gensocket-worker")

    def put(self, value: Any) -> list[int]:
        """Store `value`, and return the sizes that `get` needs."""
        arrays: list[pickle.PickleBuffer] = []
        parts = [dumps(value, arrays.append), *(array.raw() for array in arrays)]
        at = 0
        for rest in parts:
            while rest:
                done = os.pwrite(self._fd, rest, at)
                rest, at = rest[done:], at + done
        return [len(part) for part in parts]

    def get(self, sizes: list[int], buffers: Recycler) -> Any:
        """The stored value, in memory of its own."""
        parts = [buffers.take_array(size).data for size in sizes]
        at = 0
        for rest in parts:
            while rest:
                done = os.preadv(self._fd, [rest], at)
                rest, at = rest[done:], at + done
        return pickle.loads(parts[0], buffers=parts[1:])

    def close(self) -> None:
        os.close(self._fd)


def dumps(value: Any, set_aside: Callable[[Any], None] | None = None) -> memoryview:
    """A pickle of `value`. The bytes of its arrays go to `set_aside` if that is given."""
    out = io.BytesIO()
    _Pickler(out, protocol=5, buffer_callback=set_aside).dump(value)
    return out.getbuffer()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Send a tensor's bytes as they are: torch's own way serialises its whole storage."""
        is_plain = (
            type(value) is torch.Tensor
            and value.is_cpu
            and value.layout == torch.strided
            and not (value.is_quantized or value.is_nested)
            and value.numel() > 0
        )
        if not is_plain:
            return NotImplemented
        dense = value.detach().resolve_conj().resolve_neg().contiguous()
        flat = dense.as_strided((dense.numel(),), (1,))
        return _tensor, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _tensor(data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)
