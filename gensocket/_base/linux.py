"""Kernel calls that `os` and `fcntl` lack in a Python built on an old glibc, as conda's is."""

import contextlib
import ctypes
import fcntl
import os

_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2
_SYS_PIDFD_OPEN = 434  # glibc has a function for it only from 2.36.


def memory_file(name: str) -> int:
    """The descriptor of an empty file in memory, which /dev/shm does not limit: a memfd."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def forbid_shrinking(fd: int) -> None:
    """Reading a mapping that someone has truncated is a SIGBUS. Not all kernels can seal."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK)


def pidfd_open(pid: int) -> int:
    """A descriptor that is readable once every thread of the process has ended."""
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
