"""Shared memory on the host: a memfd, which vanishes with its last user and ignores /dev/shm."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from gensocket._base.linux import forbid_shrinking, memory_file
from gensocket._memory.block import Block

_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""For cgroup v2 and v1, by controller: the limit, the usage, and the prefix in memory.stat."""


class SharedMemory:
    def allocate(self, size: int) -> Block:
        size = max(1, -(-size // mmap.PAGESIZE)) * mmap.PAGESIZE
        fd = memory_file("gensocket")
        try:
            os.fchmod(fd, 0o600)
            os.ftruncate(fd, size)
            forbid_shrinking(fd)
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


def available_bytes(root: Path = Path("/")) -> int:
    """How much more memory this process can take, within the limits of its control groups."""
    available = _counters(root / "proc/meminfo")["MemAvailable:"] * 1024
    for group, (limit_file, usage_file, prefix) in _groups(root):
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit = int((group / limit_file).read_text())
            available = min(available, limit)  # A sandbox may tell no more than this.
            stats = _counters(group / "memory.stat")
            cache = stats[f"{prefix}active_file"] + stats[f"{prefix}inactive_file"]
            available = min(available, limit - int((group / usage_file).read_text()) + cache)
    return max(0, available)


def _groups(root: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """This process's memory cgroup and those above it. In a container only the top may exist."""
    paths: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths |= dict.fromkeys(controllers.split(","), path)
    for controller, files in _CGROUP_FILES.items():
        own = Path(paths.get(controller, "").lstrip("/"))
        for group in (own, *own.parents):
            yield root / "sys/fs/cgroup" / controller / group, files


def _counters(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}
