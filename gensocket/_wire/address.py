"""Who is where: a private folder with a lock and two sockets a name, and the process at each."""

import contextlib
import fcntl
import os
import re
import select
import socket
import stat
import struct
from pathlib import Path
from typing import BinaryIO

from gensocket._base.errors import GensocketError, UsageError
from gensocket._base.forks import close_in_children
from gensocket._base.linux import pidfd_open

_NAME = re.compile(r"\w[\w.+=@-]*")
_MAX_NAME_BYTES = 72


def stream_dir() -> Path:
    """The folder of this user's streams, made if need be, and checked to be private."""
    chosen = os.environ.get("GENSOCKET_DIR")
    path = Path(chosen or f"/tmp/gensocket-{os.getuid()}").expanduser().absolute()
    return _private(path)


def _private(path: Path) -> Path:
    chosen = path != Path(f"/tmp/gensocket-{os.getuid()}") or os.environ.get("GENSOCKET_DIR")
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Anyone can plant a link in /tmp, so only a path that the user chose may be one.
        found = path.stat() if chosen else path.lstat()
    except OSError as error:
        raise UsageError(
            f"Cannot use {path} for streams ({error.strerror}). "
            "Set GENSOCKET_DIR to a folder of your own."
        ) from None
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise UsageError(
            f"{path} is not a folder of your own, so others could read or inject batches. "
            "Set GENSOCKET_DIR to one that is."
        )
    if found.st_mode & 0o077:
        raise UsageError(
            f"{path} is open to other users (mode {stat.S_IMODE(found.st_mode):o}). "
            "Run chmod 700 on it, or set GENSOCKET_DIR to a new folder."
        )
    return path


def check_name(name: object) -> str:
    if isinstance(name, str) and _NAME.fullmatch(name) and len(name.encode()) <= _MAX_NAME_BYTES:
        return name
    raise UsageError(
        f"{name!r} cannot name a stream. Use up to {_MAX_NAME_BYTES} letters, digits, dots, "
        "dashes and underscores, such as 'cifar-train'."
    )


class Address:
    """The paths of one stream. They are short however deep the folder is."""

    def __init__(self, name: str) -> None:
        self.name = check_name(name)
        self.folder = stream_dir()
        self._fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        self._lock: BinaryIO | None = None
        # A socket's path holds 107 bytes at most, so reach the folder through its descriptor.
        self._stem = f"/proc/self/fd/{self._fd}/{name}"
        self.door = f"{self._stem}.door"
        self.control = f"ipc://{self._stem}.zmq"

    def claim(self) -> None:
        """Become the name's only server. The kernel lets go of the claim if this process dies."""
        path = f"{self._stem}.lock"
        while not self._holds(self._lock):
            is_new = not os.path.exists(path)
            with contextlib.ExitStack() as stack:
                lock = stack.enter_context(close_in_children(open(path, "ab")))  # noqa: SIM115
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise self._taken() from None
                # A cleaner may have deleted the lock of a server that still runs.
                if is_new and self._lock is None and (door := self.knock()) is not None:
                    door.close()
                    self._unlink("lock")
                    raise self._taken()
                # The last server unlinks the file as it leaves, so this may be a dead one.
                if self._holds(lock):
                    if self._lock is not None:
                        self._lock.close()
                    self._lock = lock
                    stack.pop_all()
        self._unlink("door", "zmq")

    def is_intact(self) -> bool:
        """Whether a newcomer would find the files of this claim."""
        paths = (self.folder / f"{self.name}.{suffix}" for suffix in ("door", "zmq"))
        return self._holds(self._lock) and all(map(os.path.exists, paths))

    def refresh(self) -> None:
        """Follow the folder if it has been deleted. The paths stay the same."""
        fd = os.open(_private(self.folder), os.O_RDONLY | os.O_DIRECTORY)
        os.dup2(fd, self._fd, inheritable=False)
        os.close(fd)

    def knock(self) -> socket.socket | None:
        """A connection to the stream's door, or `None` if no server is there."""
        door = close_in_children(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        door.setblocking(False)
        try:
            door.connect(self.door)
        except OSError:
            door.close()
            return None
        return door

    def close(self) -> None:
        if self._lock is not None:
            if self._holds(self._lock):  # Otherwise the files may be another server's.
                self._unlink("door", "zmq", "lock")
            self._lock.close()
            self._lock = None
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1

    def _holds(self, lock: BinaryIO | None) -> bool:
        if lock is None or lock.closed:
            return False
        try:
            return os.path.samestat(os.fstat(lock.fileno()), os.stat(f"{self._stem}.lock"))
        except OSError:
            return False

    def _taken(self) -> GensocketError:
        return NameTaken(
            f"A stream named {self.name!r} is already running. "
            "Stop it, or give this one another name."
        )

    def _unlink(self, *suffixes: str) -> None:
        for suffix in suffixes:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._stem}.{suffix}")


class NameTaken(GensocketError):
    """Another server has the name."""


def is_live(name: str) -> bool:
    with contextlib.closing(Address(name)) as address:
        door = address.knock()
    if door is not None:
        door.close()
    return door is not None


def live_streams() -> list[str]:
    """The names that are being served."""
    names = sorted(path.stem for path in stream_dir().glob("*.door") if path.is_socket())
    return [name for name in names if is_live(name)]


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
        with contextlib.suppress(OSError):  # Linux has had it since 5.3.
            self._pidfd = pidfd_open(self.pid)
            self._poll.register(self._pidfd)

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
