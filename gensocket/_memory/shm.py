"""Shared memory on the host: a memfd, which vanishes with its last user and ignores /dev/shm."""

import contextlib
import fcntl
import mmap
import os
from pathlib import Path

import torch

from gensocket._memory.block import Block


class SharedMemory:
    name = "shm"

    def allocate(self, size: int) -> Block:
        size = max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE
        fd = os.memfd_create("gensocket", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.fchmod(fd, 0o600)
            os.ftruncate(fd, size)
            # Reading a mapping that someone has truncated is a SIGBUS. Not all kernels can seal.
            with contextlib.suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            return Block(_map(fd, size), fd)
        except BaseException:
            os.close(fd)
            raise

    def attach(self, fd: int, size: int) -> Block:
        return Block(_map(fd, size))


@torch.inference_mode(False)  # It outlives whatever mode the caller is in.
def _map(fd: int, size: int) -> torch.Tensor:
    mapping = mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    # Through a memoryview, the mapping cannot be closed under a live tensor.
    return torch.frombuffer(memoryview(mapping), dtype=torch.uint8)


def available_bytes() -> int:
    """How much more memory this process can take, within its container's limit."""
    available = _counters(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    group = Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError, ValueError, KeyError):
        limit, used = (int((group / f"memory.{key}").read_text()) for key in ("max", "current"))
        stats = _counters(group / "memory.stat")
        available = min(available, limit - used + stats["active_file"] + stats["inactive_file"])
    return available


def _counters(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}
