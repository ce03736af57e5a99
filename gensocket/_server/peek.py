"""Copying the newest samples out of the pool, for `peek`."""

import contextlib

import torch

from gensocket._base.errors import UsageError
from gensocket._batch.layout import Packing
from gensocket._batch.samples import Splitter
from gensocket._memory.copy import Copier
from gensocket._memory.pool import Pool, write_packed


def newest(pool: Pool, wanted: int) -> list[tuple[bytes, tuple[int, int], int]]:
    """Up to `wanted` samples, newest batch first: memory, skeleton and sample count of each."""
    parts = []
    copier = Copier(side_streams=True)
    with pool.lock:
        for stored in reversed(pool.intact.values()):
            if wanted <= 0:
                break
            batch, count = stored.views(), stored.count
            if count > wanted:
                with contextlib.suppress(UsageError):  # A batch that cannot be cut goes whole.
                    batch = Splitter().split(batch, count).take(slice(-wanted, None)).batch()
                    count = wanted
            packing = Packing(batch, lambda _: None)
            memory = torch.zeros(packing.sizes[0], dtype=torch.uint8, device="cpu")
            write_packed(packing, [memory], copier)
            parts.append((memory.numpy().tobytes(), packing.skeleton_span, count))
            wanted -= count
    return parts
