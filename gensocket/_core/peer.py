"""The process at the other end of a Unix socket."""

import os
import select
import socket
import struct
from pathlib import Path


class Peer:
    """Tells whether that process has died. A busy or stopped one is alive.

    A closed socket usually tells first, but not if a child forked from C keeps it open.
    """

    def __init__(self, door: socket.socket) -> None:
        credentials = door.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
        self.pid, self.uid, _ = struct.unpack("iII", credentials)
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

    def close(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
        self._pidfd, self.pid = None, 0
