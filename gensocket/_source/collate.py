"""Letting a DataLoader's workers collate into memory that they reuse, and say if they cannot send.

Torch gives each batch fresh shared memory, whose page faults cost ten times the stacking, because
it cannot know how long a batch is kept. A server is done with one before it asks for the next.
"""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from gensocket._base.errors import UsageError
from gensocket._memory.shm import SharedMemory

_WORTH_REUSING = 2**20
_MOST_MAPPED = 256  # Each holds a descriptor.
_Buffers = dict[tuple[int, int, int], torch.UntypedStorage]
"""By worker, place in its rotation, and tensor of the batch."""
_adopt: Any = getattr(torch.UntypedStorage, "_new_shared_fd_cpu", None)
"""Torch's private way to a storage that it passes by descriptor. Without it, nothing is reused."""


def reuse_memory(loader: DataLoader) -> None:
    """Change the server's own `loader`, where that is safe. Read it only through `batches`."""
    takes_turns = not isinstance(loader.dataset, IterableDataset) and loader.in_order
    is_stock = loader.collate_fn is default_collate
    if loader.num_workers and loader.prefetch_factor and takes_turns and is_stock and _adopt:
        # While the server reads one of a worker's batches, that worker makes `prefetch_factor`.
        loader.collate_fn = _Collate(rotation=loader.prefetch_factor + 1)
    if loader.num_workers:
        loader.collate_fn = _Sending(loader.collate_fn)


def batches(loader: DataLoader) -> Iterator[Any]:
    """One epoch. A batch may change as soon as the next is asked for."""
    if not isinstance(loader.collate_fn, _Sending):
        yield from loader
        return
    if not isinstance(loader.collate_fn.collate, _Collate):
        yield from map(_received, loader)
        return
    mapped: _Buffers = {}  # Torch maps a storage again only if it has been let go.
    for batch, buffers in map(_received, loader):
        if len(mapped) < _MOST_MAPPED:
            mapped |= buffers
        yield batch


@dataclass
class _Sending:
    """A worker's `collate_fn`, whose batch or error always reaches the server."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        try:
            return _Parcel(self.collate(samples))
        except RuntimeError as error:
            if _is_about_shm(error):
                return _unsent(error)
            raise


@dataclass
class _Parcel:
    """Arrives as its batch. A queue drops what it cannot pickle, and torch then waits for ever."""

    batch: Any

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return pickle.loads, (bytes(ForkingPickler.dumps(self.batch)),)
        except Exception as error:
            return _Unsent, (_unsent(error).reason,)


@dataclass
class _Unsent:
    reason: str


def _is_about_shm(error: Exception) -> bool:
    return "</torch_" in str(error)


def _unsent(error: Exception) -> _Unsent:
    fix = "Have collate_fn return tensors and plain data"
    if "Too many open files" in str(error):
        fix = "Raise `ulimit -n`"
    elif _is_about_shm(error):
        fix = "Give /dev/shm more room (in Docker, --shm-size), use producer=dataset"
    return _Unsent(
        f"A DataLoader worker cannot send its batch ({type(error).__name__}: {error}). "
        f"{fix}, or set num_workers=0."
    )


def _received(batch: Any) -> Any:
    if isinstance(batch, _Unsent):
        raise UsageError(batch.reason)
    return batch


class _Collate:
    """`default_collate` in a worker. It also returns the buffers that the batch lies in."""

    def __init__(self, rotation: int) -> None:
        self._rotation = rotation
        self._place = 0
        self._buffers: _Buffers = {}

    def __call__(self, samples: list[Any]) -> tuple[Any, _Buffers]:
        worker = get_worker_info()
        assert worker is not None
        # The other strategy counts references, and would never free what a worker holds at exit.
        if torch.multiprocessing.get_sharing_strategy() != "file_descriptor":
            return default_collate(samples), {}
        self._place = (self._place + 1) % self._rotation
        used: _Buffers = {}

        def stack(rows: list[torch.Tensor], **options: Any) -> Any:
            first = rows[0]
            is_plain = first.is_cpu and first.layout is torch.strided
            is_plain = is_plain and not (first.is_nested or first.is_quantized)
            if not is_plain or (size := first.nbytes * len(rows)) < _WORTH_REUSING:
                return default_collate_fn_map[torch.Tensor](rows, **options)
            key = worker.id, self._place, len(used)
            used[key] = self._fit(key, size)
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(used[key])
            out = memory[:size].view(first.dtype).view(len(rows), *first.shape)
            return torch.stack(rows, out=out)

        return collate(samples, collate_fn_map=default_collate_fn_map | {torch.Tensor: stack}), used

    def _fit(self, key: tuple[int, int, int], size: int) -> torch.UntypedStorage:
        held = self._buffers.get(key)
        if held is None or held.nbytes() < size:
            # A memfd, so that holding a batch more than torch would cannot fill /dev/shm.
            block = SharedMemory().allocate(size if held is None else size + size // 4)
            self._buffers[key] = _adopt(block.fd, block.size)
            block.close()
        return self._buffers[key]
