"""The server's sockets: it accepts peers, reads their messages and notices when they go."""

import contextlib
import itertools
import logging
import os
import resource
import secrets
import select
import socket
import time
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import zmq

from gensocket._base.errors import GensocketError
from gensocket._base.forks import close_in_children
from gensocket._base.limits import MAX_TRAINERS
from gensocket._memory.block import Block
from gensocket._schedule.jobs import Ending
from gensocket._wire import protocol
from gensocket._wire.address import Address, Peer

log = logging.getLogger(__name__)
_MAX_CLIENTS = MAX_TRAINERS + 64
_MAX_FAREWELL = 2**14
_MAX_REQUEST = 2**30
_MAX_READS = 256
_SHORT = 2**15
_BACK_OFF = 0.2
_SPARE_FILES = 16
_RIGHTS = socket.CMSG_SPACE(8), int(socket.MSG_CMSG_CLOEXEC)
# Plain integers, since arithmetic on enums is slow.
_NOBLOCK, _NO_SIGNAL = int(zmq.NOBLOCK), int(socket.MSG_NOSIGNAL)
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
    unsent: deque[tuple[bytes, Block | None]] = field(default_factory=deque)
    """What its door has had no room for."""


News = tuple[Client, Any, Sequence[int]]
"""A message, with descriptors that stay open until the next poll."""


class Listener:
    """Used by one thread. A peer that goes, or talks nonsense, yields the message `None`."""

    def __init__(self, name: str, wake_fd: int) -> None:
        self.clients: dict[bytes, Client] = {}
        self._is_lost, self._may_have_request = False, True
        self._by_fd: dict[int, Client] = {}
        self._buffer = memoryview(bytearray(protocol.PACKET))
        self._fds: list[int] = []
        self._numbers = itertools.count()
        with contextlib.ExitStack() as stack:
            self._address = stack.enter_context(contextlib.closing(Address(name)))
            self._address.claim()
            self._router = stack.enter_context(
                stack.enter_context(zmq.Context()).socket(zmq.ROUTER)
            )
            self._router.linger = 0
            self._router.router_mandatory = True
            self._router.sndhwm = 0  # What a peer can be owed is bounded by the pool.
            self._router.maxmsgsize = _MAX_REQUEST
            self._epoll = select.epoll()
            self._socket = self._bind()
            stack.callback(lambda: self._socket.close())
            stack.callback(self._close_fds)
            self._bells = self._router.getsockopt(zmq.FD), wake_fd
            for fd in self._bells:
                self._epoll.register(fd, select.EPOLLIN | select.EPOLLET)  # type: ignore[arg-type]
            self._resources = stack.pop_all()

    def poll(self, timeout: float) -> list[News]:
        """Wait for news. With any message come all that doors had been given before it.

        So no trainer seems further behind another than it is.
        """
        self._close_fds()
        news: list[News] = []
        requests: list[News] = []
        for _ in range(_MAX_READS):
            # ZeroMQ's descriptor only signals changes, so ask before sleeping on it.
            if self._may_have_request:
                self._read_requests(requests)
            if not (events := self._epoll.poll(0 if requests else timeout)):
                break
            timeout = 0
            for fd, kind in events:
                if (client := self._by_fd.get(fd)) is None:
                    self._may_have_request |= fd == self._bells[0]
                    if fd not in self._bells:
                        self._accept()
                elif kind == select.EPOLLOUT:
                    self._flush(client)
                else:
                    self._read_door(client, news)
        return news + requests

    def reap(self) -> None:
        """Shut the doors of peers that died while something else kept their sockets open."""
        for client in self.clients.values():
            if client.peer.is_dead():
                client.door.shutdown(socket.SHUT_RDWR)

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
        self._socket, self._is_lost, self._may_have_request = door, False, True
        log.warning("This stream's files in %s were deleted, and are back.", address.folder)

    def send(self, message: Any, *clients: Client, block: Block | None = None) -> None:
        """With the descriptor of `block`, if there is one."""
        packet = data = protocol.encode(message)
        if len(data) > _SHORT:
            packet = protocol.encode(protocol.Long(number := next(self._numbers)))
            self._may_have_request = True  # Sending may use up the descriptor's signal.
            for client in clients:
                # A peer that cannot be reached has gone, which its door is about to tell.
                with contextlib.suppress(zmq.ZMQError):
                    self._router.send_multipart([client.token, b"%d" % number, data], _NOBLOCK)
        for client in clients:
            if client.is_open and (client.unsent or not _put(client, packet, block)):
                client.unsent.append((packet, block))
                self._epoll.modify(client.door, select.EPOLLIN | select.EPOLLOUT)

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
                client.door.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)  # If it is full.
            _put(client, protocol.encode(protocol.Farewell(ending, text)))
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
                    door.send(f"gensocket {protocol.VERSION} refused {lack}".encode(), _NO_SIGNAL)
                continue
            client = Client(secrets.token_hex(8).encode(), door, Peer(door))
            self.clients[client.token] = self._by_fd[door.fileno()] = client
            self._epoll.register(door, select.EPOLLIN)
            _put(client, b"gensocket %d %s" % (protocol.VERSION, client.token))
            if client.peer.uid != os.getuid():
                self.disconnect(client, "refused", "It belongs to another user.")
            elif len(self.clients) > _MAX_CLIENTS:
                self.disconnect(
                    client, "refused", f"It has {_MAX_CLIENTS} connections. Close some."
                )

    def _flush(self, client: Client) -> None:
        while client.unsent and _put(client, *client.unsent[0]):
            client.unsent.popleft()
        if not client.unsent:
            self._epoll.modify(client.door, select.EPOLLIN)

    def _read_requests(self, news: list[News]) -> None:
        while self._router.getsockopt(_EVENTS) & _READABLE:  # type: ignore[operator]
            token, data, *_ = self._router.recv_multipart(_NOBLOCK)
            if (client := self.clients.get(token)) is not None:
                client.has_spoken = True
                news.append((client, self._decode(client, data), ()))
            if len(news) >= _MAX_READS:
                return
        self._may_have_request = False

    def _read_door(self, client: Client, news: list[News]) -> None:
        try:
            size, rights, *_ = client.door.recvmsg_into([self._buffer], *_RIGHTS)
        except (BlockingIOError, ConnectionResetError):  # It left a message unread, and its own.
            return
        fds = array("i", rights[0][2]) if rights else ()
        self._fds += fds
        news.append((client, self._decode(client, self._buffer[:size]) if size else None, fds))
        if not size:
            self.disconnect(client)

    def _close_fds(self) -> None:
        while self._fds:
            os.close(self._fds.pop())

    def _decode(self, client: Client, data: Any) -> Any:
        try:
            return protocol.decode_request(data)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            log.warning("Process %d sent a bad message (%s). Disconnected.", client.peer.pid, error)
            self.disconnect(client, "refused", f"It could not read a message ({error}).")
            return None


def _put(client: Client, packet: bytes, block: Block | None = None) -> bool:
    """Send a packet through the door, unless that is full."""
    try:
        if block is None:
            client.door.send(packet, _NO_SIGNAL)
        elif block.fd is not None:
            socket.send_fds(client.door, [packet], [block.fd], _NO_SIGNAL)
    except BlockingIOError:
        return False
    except OSError:  # The next poll finds the door shut.
        with contextlib.suppress(OSError):
            client.door.shutdown(socket.SHUT_RDWR)
    return True
