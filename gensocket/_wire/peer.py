"""The process at the other end of a Unix socket."""

import contextlib
import os
import re
import select
import socket
import struct
from pathlib import Path


def _process_of(task: int) -> int:
    """Older gVisor names the thread that made the socket, which may end long before the process."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"^Tgid:\s*(\d+)", Path(f"/proc/{task}/status").read_bytes(), re.M):
            return int(found[1])
    return task


class Peer:
    """Tells whether that process has died. A busy or stopped one is alive.

    A closed socket usually tells first, but not if a child forked from C keeps it open.
    """

    def __init__(self, door: socket.socket) -> None:
        credentials = door.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
        task, self.uid, _ = struct.unpack("iII", credentials)
        self.pid = _process_of(task)
        """The pid is 0 from another PID namespace, where only the socket can tell."""
        self._poll = select.poll()
        self._pidfd: int | None = None
        try:
            self._pidfd = os.pidfd_open(self.pid)
            self._poll.register(self._pidfd)
        except (AttributeError, OSError):
            pass

    def is_dead(self) -> bool:
        if self._pidfd is not None:
            return bool(self._poll.poll(0))
        if self.pid == 0:
            return False
        try:
            return Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b") ")[2][:1] == b"Z"
        except (FileNotFoundError, ProcessLookupError):
            return True

    def answered(self) -> None:
        """It has just spoken. If it looks dead, its id was that of a thread which has ended."""
        if self.is_dead():
            self.close()

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
        self._pidfd, self.pid = None, 0
