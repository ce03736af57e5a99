"""A connection to a stream."""

import contextlib
import logging
import os
import select
import socket
import struct
import threading
import time
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec
import zmq

from gensocket._base.errors import (
    ConsumerDropped,
    GensocketError,
    ProducerError,
    ProducerLost,
    StreamEnded,
    StreamNotFound,
    UsageError,
)
from gensocket._base.waits import Wait
from gensocket._wire import protocol
from gensocket._wire.address import Address, Peer, live_streams

log = logging.getLogger("gensocket")
_POLL_MS = 100
_GREETING_TIMEOUT = 5.0
_PROBE_AFTER = 6.0
_MUTE_AFTER = 8.0
# Plain integers, since arithmetic on enums is slow.
_NO_SIGNAL, _AT_ONCE = int(socket.MSG_NOSIGNAL), int(socket.MSG_DONTWAIT)
_RIGHTS, _PRIVATE = socket.CMSG_SPACE(4), int(socket.MSG_CMSG_CLOEXEC)
_ENDINGS = {
    "ended": (StreamEnded, "Stream {!r} has ended for this trainer. {}"),
    "stopped": (StreamEnded, "Stream {!r} has ended for this trainer. {}"),
    "lost": (ProducerLost, "Stream {!r} cannot go on from where this trainer was: {}."),
    "failed": (ProducerError, "The source of stream {!r} failed:\n{}"),
    "dropped": (ConsumerDropped, "Stream {!r} went on without this trainer. {}"),
    "refused": (UsageError, "Stream {!r} refused this trainer. {}"),
}


class Connection:
    """Any thread may use or close it: ZeroMQ would abort the process on a race."""

    def __init__(self, name: str, timeout: float) -> None:
        self.name = name
        self.ending: str | None = None
        """Once it is over: the server's last word, or "died"."""
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._end: tuple[type[GensocketError], str] | None = None
        self._quiet: Wait | None = None
        self._probed = False
        self._replies: deque[Any] = deque()
        self._handovers: deque[tuple[protocol.Handover, int]] = deque()
        self._fetches = 0
        """Those that have not been answered."""
        self._buffer = memoryview(bytearray(protocol.PACKET))
        with contextlib.ExitStack() as stack:
            address = stack.enter_context(contextlib.closing(Address(name)))
            door, token = _connect(address, timeout)
            self._door = stack.enter_context(door)
            self._peer = stack.enter_context(contextlib.closing(Peer(door)))
            self._peer.answered()
            stack.callback(self._drop_handovers)
            nap = struct.pack("ll", 0, 1000 * _POLL_MS)
            door.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, nap)
            self._dealer = stack.enter_context(
                stack.enter_context(zmq.Context()).socket(zmq.DEALER)
            )
            self._dealer.linger = 0
            self._dealer.identity = token
            self._dealer.rcvtimeo = _POLL_MS
            self._dealer.sndhwm = 0
            self._dealer.connect(address.control)
            self._resources = stack.pop_all()

    @property
    def is_ours(self) -> bool:
        """False in a forked child."""
        return self._pid == os.getpid()

    @property
    def is_lost(self) -> bool:
        """Whether the server is known to have gone with work left to do."""
        return self.ending in ("died", "stopped")

    def send(self, message: protocol.Request) -> None:
        # If the server has gone or the connection is closed, `check` will tell.
        with self._lock, contextlib.suppress(zmq.ZMQError):
            self._dealer.send(protocol.encode(message), zmq.NOBLOCK)

    def tell(self, message: protocol.DoorRequest, fds: Sequence[int] = ()) -> None:
        """Send a message that arrives even if this process exits next."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else ()
        with contextlib.suppress(OSError):
            self._door.sendmsg([protocol.encode(message)], rights, _NO_SIGNAL)

    def receive(self, wait: bool = True) -> Any:
        """The next reply, or `None` after a short while. Raises if none will ever come."""
        with self._lock:
            while not self._replies and self._read_door(wait):
                pass
            reply = self._replies[0] if self._replies else None
            if isinstance(reply, protocol.Long):
                reply = self._read_long(reply.number)
            if reply is not None:
                self._replies.popleft()
                self._quiet = None
            elif wait:
                if self._replies or self._end:
                    self.check()
                self._note_quiet()
        if isinstance(reply, protocol.Warn):
            log.warning("Stream %r: %s", self.name, reply.text)
        return reply

    def request(self, message: protocol.Request, kind: type, timeout: float | None = None) -> Any:
        """Send `message`, and return the first reply of that kind."""
        self.send(message)
        began = time.monotonic()
        while not isinstance(reply := self.receive(), kind):
            if timeout is not None and time.monotonic() - began > timeout:
                raise _no_answer(self.name)
        return reply

    def fetch(self, block: int, host_copy: bool) -> tuple[protocol.Handover, int]:
        """A block's descriptor, which the caller closes."""
        wait = Wait(_MUTE_AFTER)
        with self._lock:
            self.check()
            self._fetches += 1
            self.tell(protocol.Fetch(block, host_copy))
            while self._fetches:
                if not self._read_door(wait=True):
                    self.check()
                    _log_if_due(self.name, wait)
            handover = self._handovers.pop()
            self._drop_handovers()  # They answer fetches that were interrupted.
            return handover

    def check(self) -> None:
        """Raise if the stream is over for this peer."""
        with self._lock:
            while self._read_door(wait=False):
                pass
        if self._end is not None:
            raise self._end[0](self._end[1])

    def close(self) -> None:
        if self.is_ours:
            self._end = GensocketError, f"This Consumer of stream {self.name!r} is closed."
            with self._lock:
                self._resources.close()

    def _note_quiet(self) -> None:
        """A server with nothing to say still answers a query. A suspended one does not."""
        if self._quiet is None:
            self._quiet, self._probed = Wait(_MUTE_AFTER), False
        elif self._probed:
            _log_if_due(self.name, self._quiet)
        elif (waited := self._quiet.seconds) >= _PROBE_AFTER:
            self._probed, self._quiet.report_at = True, waited + _MUTE_AFTER - _PROBE_AFTER
            self.send(protocol.Query())

    def _drop_handovers(self) -> None:
        while self._handovers:
            os.close(self._handovers.pop()[1])

    def _read_door(self, wait: bool) -> bool:
        """File the next packet, if one comes soon."""
        if self._end is not None:
            return False
        flags = _PRIVATE if wait else _PRIVATE | _AT_ONCE
        try:
            size, rights, *_ = self._door.recvmsg_into([self._buffer], _RIGHTS, flags)
        except ConnectionResetError:  # It left a message unread. Its own may still be here.
            return True
        except BlockingIOError:
            if is_dead := self._peer.is_dead():  # Something else has kept its end open.
                self._door.shutdown(socket.SHUT_RDWR)
            return is_dead
        message = self._decode(self._buffer[:size]) if size else None
        if message is None:
            text = f"The server of stream {self.name!r} died. See its output, and start it again."
            self._end, self.ending = self._end or (ProducerLost, text), "died"
        elif isinstance(message, protocol.Farewell):
            kind, text = _ENDINGS[message.ending]
            self._end, self.ending = (kind, text.format(self.name, message.text)), message.ending
        elif isinstance(message, protocol.Handover):
            self._fetches -= 1
            if not rights:
                raise GensocketError("This process has too many open files. Raise `ulimit -n`.")
            self._handovers.append((message, array("i", rights[0][2])[0]))
        else:
            self._replies.append(message)
        return True

    def _read_long(self, number: int) -> Any:
        with contextlib.suppress(zmq.ZMQError):
            while int((frames := self._dealer.recv_multipart())[0]) != number:
                pass  # Ctrl-C took its announcement.
            return self._decode(frames[1])
        return None

    def _decode(self, data: Any) -> Any:
        try:
            return protocol.decode_reply(data)
        except msgspec.DecodeError as error:
            raise GensocketError(
                f"Cannot read a message from stream {self.name!r} ({error}). If gensocket has "
                "changed since its server started, restart that."
            ) from None


def _connect(address: Address, timeout: float) -> tuple[socket.socket, bytes]:
    """Wait for a server. Returns its door, and the token from its greeting."""
    wait = Wait()
    while True:
        waited = wait.seconds
        if (door := address.knock()) is not None:
            try:
                if token := _greeting(door, address.name, timeout - waited):
                    return door, token
            except BaseException:
                door.close()
                raise
            door.close()
        if waited >= timeout:
            running = ", ".join(map(repr, live_streams())) or f"none in {address.folder}"
            raise StreamNotFound(
                f"No stream named {address.name!r} after {timeout:g} s. Running: {running}. "
                f"Start it with: python -m gensocket name={address.name}"
            )
        if wait.is_due():
            log.warning("Waiting up to %g s for a stream named %r.", timeout, address.name)
        time.sleep(0.02)
        address.refresh()


def _greeting(door: socket.socket, name: str, timeout: float) -> bytes | None:
    wait, poll = Wait(_MUTE_AFTER), select.poll()
    poll.register(door, select.POLLIN)
    while not poll.poll(_POLL_MS):
        if wait.seconds > max(timeout, _GREETING_TIMEOUT):
            raise _no_answer(name)
        _log_if_due(name, wait)
    door.setblocking(True)
    try:
        words = door.recv(256).split()
    except ConnectionError:
        return None
    if words[2:3] == [b"refused"]:
        kind, text = _ENDINGS["refused"]
        raise kind(text.format(name, b" ".join(words[3:]).decode(errors="replace")))
    if not words:  # That server was just leaving.
        return None
    if words[:2] != [b"gensocket", b"%d" % protocol.VERSION] or len(words) != 3:
        theirs = b" ".join(words[1:2]).decode(errors="replace")
        raise GensocketError(
            f"Stream {name!r} speaks protocol version {theirs!r}, and this process speaks "
            f"{protocol.VERSION}. Install the same gensocket release on both sides."
        )
    return words[2]


def _log_if_due(name: str, wait: Wait) -> None:
    if wait.is_due():
        log.warning(
            "Stream %r: waited %.0f s for its server to answer. "
            "If it is suspended (Ctrl-Z, a debugger), let it continue.",
            *(name, wait.seconds),
        )


def _no_answer(name: str) -> StreamNotFound:
    return StreamNotFound(
        f"The server of stream {name!r} is there but does not answer. "
        "If it is suspended (Ctrl-Z, a debugger), let it continue."
    )
