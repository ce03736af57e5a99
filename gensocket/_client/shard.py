"""Which rank of which job a consumer is."""

import contextlib
import itertools
import os
import secrets
import socket
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from gensocket._base import checks
from gensocket._base.errors import UsageError
from gensocket._base.limits import MAX_TRAINERS

_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
"""What torchrun, mpirun and srun tell the processes that they start."""
_numbers: defaultdict[str, set[int]] = defaultdict(set)
"""By stream, the numbers that this process's sharded consumers have had."""
_first_passes = itertools.count()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def agree(topic: str, proposal: str) -> str:
    """What the first rank proposed. It is no collective call, so no rank waits for another."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # The store outlives a restart.
    store = dist.distributed_c10d._get_default_store()
    return store.compare_set(f"gensocket/{attempt}/{topic}", "", proposal).decode()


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
        self._number: int | None = None
        self._checked = False

    @contextlib.contextmanager
    def attaching(self) -> Iterator[Seat]:
        """A consumer that fails to attach is not counted: another rank may need fewer tries."""
        try:
            yield self.seat()
        except BaseException:
            if self._number is not None:
                _numbers[self._stream].discard(self._number)
            raise

    def check_known(self) -> None:
        """Raise if this process was launched as a rank, and has no group yet to say which."""
        if self._shard != "auto" or self._seat or (dist.is_available() and dist.is_initialized()):
            return
        for name in _WORLD_SIZES:
            if (size := os.environ.get(name, "")).isdecimal() and int(size) > 1:
                raise UsageError(
                    f"shard='auto' found {name}={size} but no process group, so every rank would "
                    "get every sample. Call torch.distributed.init_process_group before len() or "
                    "a pass, or pass shard=(rank, world_size). For separate runs, pass shard=False."
                )

    def check_together(self, run: str) -> None:
        """Before a pass on the server `run`: raise if the ranks would wait for each other for ever.

        A pass begins only once all have asked, so they must begin their consumers in one order.
        Threads have none.
        """
        if self._checked or self._shard != "auto" or not is_distributed():
            return
        self._checked = True
        if threading.current_thread() is not threading.main_thread():
            return
        seat = self.seat()
        ours = (
            f"{run} {seat.job}",
            f"Rank {seat.rank} reads {self._stream!r} on {socket.gethostname()}",
        )
        theirs = agree(f"pass/{next(_first_passes)}", "\0".join(ours)).split("\0")
        if theirs[0] == ours[0]:
            return
        if theirs[0].startswith(run):
            raise UsageError(
                f"The ranks read stream {self._stream!r} as different jobs, so each would wait for "
                "the other. Give them one job= name, and make each sharded consumer on every rank. "
                "For one that only some ranks make, pass shard=False."
            )
        raise UsageError(
            f"The ranks read from different servers, so each would wait for the other. "
            f"{theirs[1]}. {ours[1]}. They need one machine, GENSOCKET_DIR and stream name, and "
            "for share one config, seed (not seed + rank), late_join and working directory. For a "
            "stream to each rank, pass shard=False."
        )

    def seat(self) -> Seat:
        if self._seat is not None:
            return self._seat
        distributed = is_distributed()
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
        # The ranks make their consumers in the same order, so the count tells two apart.
        taken = _numbers[self._stream]
        self._number = next(number for number in itertools.count() if number not in taken)
        taken.add(self._number)
        return f"{agree('job', secrets.token_hex(4))}-{self._number}"
