"""The server's sockets: it accepts peers, reads their messages and notices when they go."""

import contextlib
import logging
import os
import resource
import secrets
import select
import socket
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import zmq

from gensocket._base.errors import GensocketError
from gensocket._base.forks import close_in_children
from gensocket._base.limits import MAX_REQUEST_BYTES, MAX_TRAINERS
from gensocket._schedule.jobs import Ending
from gensocket._wire import protocol
from gensocket._wire.address import Address, Peer

log = logging.getLogger(__name__)
_MAX_CLIENTS = MAX_TRAINERS + 64
_MAX_FAREWELL = 2**14
_MAX_READS = 256
_BACK_OFF = 0.2
_SPARE_FILES = 16
_RIGHTS = socket.CMSG_SPACE(8), int(socket.MSG_CMSG_CLOEXEC)
# Plain integers, since arithmetic on enums is slow.
_NOBLOCK, _MORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


@dataclass(eq=False)
class Client:
    """The two connections to one peer."""

    token: bytes
    door: socket.socket
    peer: Peer
    is_open: bool = True
    has_spoken: bool = False
    """Over ZeroMQ. Until then, that connection may have yet to take its descriptor."""
    fds: Sequence[int] = ()
    """What came with the message that is being handled."""


class Listener:
    """Used by one thread. A peer that goes, or talks nonsense, yields the message `None`."""

    def __init__(self, name: str, wake_fd: int) -> None:
        self.clients: dict[bytes, Client] = {}
        self._is_lost = False
        self._by_fd: dict[int, Client] = {}
        self._buffer = memoryview(bytearray(MAX_REQUEST_BYTES))
        with contextlib.ExitStack() as stack:
            self._address = stack.enter_context(contextlib.closing(Address(name)))
            self._address.claim()
            self._router = stack.enter_context(
                stack.enter_context(zmq.Context()).socket(zmq.ROUTER)
            )
            self._router.linger = 0
            self._router.router_mandatory = True
            self._router.sndhwm = 0  # What a peer can be owed is bounded by the pool.
            self._router.maxmsgsize = MAX_REQUEST_BYTES
            self._epoll = select.epoll()
            self._socket = self._bind()
            stack.callback(lambda: self._socket.close())
            for fd in (self._router.getsockopt(zmq.FD), wake_fd):
                self._epoll.register(fd, select.EPOLLIN)  # type: ignore[arg-type]
            self._resources = stack.pop_all()

    def poll(self, timeout: float | None) -> Iterator[tuple[Client, Any]]:
        """Wait for news, and yield each message with its client."""
        # ZeroMQ's descriptor only signals changes, so ask before sleeping on it.
        events = self._epoll.poll(0 if self._has_request() else timeout)
        for _ in range(_MAX_READS):
            if not self._has_request():
                break
            token, *frames = self._router.recv_multipart(_NOBLOCK)
            if (client := self.clients.get(token)) is not None:
                client.has_spoken = True
                yield client, self._decode(client, protocol.decode_request, frames[0])
        for fd, _ in events:
            if fd == self._socket.fileno():
                self._accept()
            elif (client := self._by_fd.get(fd)) is not None:
                yield from self._read_door(client)

    def reap(self) -> Iterator[tuple[Client, Any]]:
        """Find the peers that died while something else kept their sockets open."""
        for client in list(self.clients.values()):
            if client.peer.is_dead():
                yield from self._read_door(client)
                if client.is_open:
                    yield client, None

    def keep_address(self) -> None:
        """Put the stream's files back if a cleaner has deleted any. Connections are unaffected."""
        address = self._address
        if address.is_intact() and not self._is_lost:
            return
        try:
            address.refresh()
            address.claim()
            door = self._bind()
        except (GensocketError, OSError, zmq.ZMQError) as error:
            if not self._is_lost:
                log.warning("New trainers cannot find this stream: its files are gone. %s", error)
            self._is_lost = True
            return
        self._accept()
        self._epoll.unregister(self._socket)
        self._socket.close()
        self._socket, self._is_lost = door, False
        log.warning("This stream's files in %s were deleted, and are back.", address.folder)

    def send(self, message: Any, *clients: Client) -> None:
        data = protocol.encode(message)
        for client in clients:
            # A peer that cannot be reached has gone, which its door is about to tell.
            with contextlib.suppress(zmq.ZMQError):
                self._router.send(client.token, _MORE | _NOBLOCK)
                self._router.send(data, _NOBLOCK)

    def hand_over(self, client: Client, message: protocol.Handover, fd: int) -> None:
        try:
            socket.send_fds(client.door, [protocol.encode(message)], [fd], socket.MSG_NOSIGNAL)
        except OSError:  # It has gone, or reads nothing. The next poll finds the door shut.
            client.door.shutdown(socket.SHUT_RDWR)

    def disconnect(self, client: Client, ending: Ending | None = None, text: str = "") -> None:
        """Close both connections, with a last word if `ending` is given."""
        if not client.is_open:
            return
        client.is_open = False
        del self.clients[client.token], self._by_fd[client.door.fileno()]
        self._epoll.unregister(client.door)
        if ending is not None:
            if len(text) > _MAX_FAREWELL:
                text = f"{text[: _MAX_FAREWELL // 2]}\n[...]\n{text[-_MAX_FAREWELL // 2 :]}"
            text = text.encode(errors="backslashreplace").decode()
            with contextlib.suppress(OSError):
                farewell = protocol.encode(protocol.Farewell(ending, text))
                client.door.send(farewell, socket.MSG_NOSIGNAL)
        client.door.close()
        client.peer.close()

    def close(self, ending: Ending, text: str) -> None:
        # The name is let go first, so that whoever hears of the end can serve it again.
        self._accept()
        self._resources.close()
        for client in list(self.clients.values()):
            self.disconnect(client, ending, text)
        self._epoll.close()

    def _bind(self) -> socket.socket:
        # An earlier endpoint stays bound, since unbinding it would cut off its peers.
        self._router.bind(self._address.control)
        with contextlib.ExitStack() as stack:
            door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            stack.enter_context(close_in_children(door))
            door.bind(self._address.door)
            door.listen(_MAX_CLIENTS)
            door.setblocking(False)
            self._epoll.register(door, select.EPOLLIN)
            stack.pop_all()
        return door

    def _lack_of_files(self) -> str | None:
        """ZeroMQ aborts the process if it cannot accept a peer, and the source needs files too."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare = max(_SPARE_FILES, limit // 8) if self.clients else _SPARE_FILES // 4
        spare += sum(not client.has_spoken for client in self.clients.values())
        with contextlib.suppress(OSError):
            if len(os.listdir("/proc/self/fd")) + spare <= limit:
                return None
        return (
            f"Its server is near its limit of {limit} open files. "
            "Start it with a higher `ulimit -n`, or attach fewer trainers."
        )

    def _has_request(self) -> bool:
        return bool(self._router.getsockopt(_EVENTS) & _READABLE)  # type: ignore[operator]

    def _accept(self) -> None:
        while True:
            try:
                door = close_in_children(self._socket.accept()[0])
            except BlockingIOError:
                return
            except OSError as error:  # Those who are attached can go on.
                log.warning("Cannot accept a connection (%s). Raise `ulimit -n`.", error.strerror)
                time.sleep(_BACK_OFF)
                return
            door.setblocking(False)
            if (lack := self._lack_of_files()) is not None:
                log.warning("This stream refused a newcomer. %s", lack)
                with door, contextlib.suppress(OSError):
                    refusal = b"gensocket %d refused %s" % (protocol.VERSION, lack.encode())
                    door.send(refusal, socket.MSG_NOSIGNAL)
                continue
            client = Client(secrets.token_hex(8).encode(), door, Peer(door))
            self.clients[client.token] = self._by_fd[door.fileno()] = client
            self._epoll.register(door, select.EPOLLIN)
            with contextlib.suppress(OSError):
                door.send(
                    b"gensocket %d %s" % (protocol.VERSION, client.token), socket.MSG_NOSIGNAL
                )
            if client.peer.uid != os.getuid():
                self.disconnect(client, "refused", "It belongs to another user.")
            elif len(self.clients) > _MAX_CLIENTS:
                self.disconnect(
                    client, "refused", f"It has {_MAX_CLIENTS} connections. Close some."
                )

    def _read_door(self, client: Client) -> Iterator[tuple[Client, Any]]:
        for _ in range(_MAX_READS):
            if not client.is_open:
                return
            try:
                size, rights, *_ = client.door.recvmsg_into([self._buffer], *_RIGHTS)
            except BlockingIOError:
                return
            except ConnectionResetError:  # It left a message unread. Its own may still be here.
                continue
            data, client.fds = self._buffer[:size], array("i", rights[0][2]) if rights else ()
            yield client, self._decode(client, protocol.decode_door_request, data) if size else None
            for fd in client.fds:
                os.close(fd)

    def _decode(self, client: Client, decode: Any, data: Any) -> Any:
        try:
            return decode(data)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            log.warning("Process %d sent a bad message (%s). Disconnected.", client.peer.pid, error)
            self.disconnect(client, "refused", f"It could not read a message ({error}).")
            return None
