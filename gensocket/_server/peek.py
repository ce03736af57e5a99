"""Copying the newest samples out of the pool, for `peek`."""

import contextlib

from gensocket._base.errors import UsageError
from gensocket._batch.samples import Splitter
from gensocket._memory.copy import Copier
from gensocket._memory.flat import flatten
from gensocket._memory.pool import Pool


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
            data, start = flatten(batch, copier)
            parts.append((data.tobytes(), (start, len(data)), count))
            wanted -= count
    return parts
