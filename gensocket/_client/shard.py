"""Which rank of which job a consumer is."""

import itertools
import secrets
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._base.limits import MAX_TRAINERS

_made: defaultdict[str, "itertools.count[int]"] = defaultdict(itertools.count)


@dataclass(frozen=True)
class Seat:
    rank: int = 0
    world_size: int = 1
    job: str | None = None


class Shard:
    """The `shard` and `job` options. A framework may start `torch.distributed` later."""

    def __init__(self, shard: Any, job: str | None, stream: str) -> None:
        if isinstance(shard, (tuple, list)) and len(shard) == 2:
            world_size = checks.whole("shard's world size", shard[1], most=MAX_TRAINERS)
            shard = checks.whole("shard's rank", shard[0], 0, world_size - 1), world_size
        elif not (shard is None or shard is False or shard == "auto"):
            raise UsageError(f"shard must be (rank, world_size), 'auto' or False, not {shard!r}.")
        if job is not None and not shard:
            raise UsageError("job names the ranks that share batches. Pass shard too, or no job.")
        self._shard = shard
        self._job = None if job is None else str(job)
        self._stream = stream
        self._seat: Seat | None = None

    def seat(self) -> Seat:
        if self._seat is not None:
            return self._seat
        distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if self._shard is None and distributed:
            raise UsageError(
                "This process is one rank of a distributed job. Pass shard='auto' to give each "
                "rank its own samples, or shard=False to give every rank all of them."
            )
        if not self._shard or (self._shard == "auto" and not distributed):
            return Seat()
        auto = self._shard == "auto"
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if auto else self._shard
        job = self._job or (self._name_job() if distributed else "default")
        self._seat = Seat(rank, world_size, job) if world_size > 1 else Seat()
        return self._seat

    def _name_job(self) -> str:
        """A name that all ranks agree on without a collective call, and no other job has."""
        store = dist.distributed_c10d._get_default_store()
        name = store.compare_set("gensocket/job", "", secrets.token_hex(4)).decode()
        # The ranks make their consumers in the same order, so the count tells two apart.
        return f"{name}-{next(_made[self._stream])}"
