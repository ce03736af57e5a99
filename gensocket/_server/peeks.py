"""Answering `peek`. Samples go in a memfd: in a message they would be copied with the GIL held."""

from concurrent.futures import Future
from functools import partial
from typing import BinaryIO

from gensocket._base.forks import close_in_children
from gensocket._base.linux import memory_file
from gensocket._server.copies import CopyThread
from gensocket._server.stream import Stream
from gensocket._wire import protocol
from gensocket._wire.listener import Client, Listener

_Copy = tuple[BinaryIO, list[tuple[int, int, int]]]


class Peeks:
    """A peek waits for a batch, is copied, and is fetched. Only the control thread calls this."""

    def __init__(self, stream: Stream, listener: Listener) -> None:
        self.waiting: dict[Client, int] = {}
        self.ready: dict[Client, BinaryIO] = {}
        self._copying = 0
        self._stream = stream
        self._listener = listener
        self._thread = CopyThread(stream)

    def __bool__(self) -> bool:
        return bool(self.waiting or self._copying or self.ready)

    def advance(self) -> None:
        self._thread.finish()
        stream = self._stream
        made = stream.description is not None and "fields" in stream.description.info
        for client, samples in list(self.waiting.items()):
            if made and stream.pool.intact:
                self._copying += 1
                copy = partial(self._copy, samples)
                self._thread.submit(copy, partial(self._offer, client, samples))
            elif stream.scheduler.failure is not None:
                self._listener.disconnect(client, "failed", stream.scheduler.failure)
            else:
                continue
            del self.waiting[client]

    def hand_over(self, client: Client) -> None:
        with self.ready.pop(client) as file:
            self._listener.hand_over(client, protocol.Handover(0, file.tell()), file.fileno())

    def forget(self, client: Client) -> None:
        self.waiting.pop(client, None)
        if client in self.ready:
            self.ready.pop(client).close()

    def close(self) -> None:
        self._thread.close()
        for client in list(self.ready):
            self.forget(client)

    def _copy(self, samples: int) -> _Copy:
        file = close_in_children(open(memory_file("gensocket-peek"), "wb"))  # noqa: SIM115
        parts = []
        try:
            newest = self._stream.pool.newest(samples)
            for (data, start), count in newest + self._stream.first if newest else ():
                file.write(data.data)
                parts.append((len(data), start, count))
            file.flush()
        except BaseException:
            file.close()
            raise
        return file, parts

    def _offer(self, client: Client, samples: int, made: Future[_Copy]) -> None:
        self._copying -= 1
        if (error := made.exception()) is not None:
            self._listener.disconnect(client, "refused", f"It cannot copy a batch: {error!r}")
            return
        file, parts = made.result()
        if client.is_open and parts and (description := self._stream.description):
            self.ready[client] = file
            self._listener.send(
                protocol.Peeked(parts, description.info, bool(self._stream.first)), client
            )
            return
        file.close()
        if client.is_open:  # The batch was overwritten first.
            self.waiting[client] = samples
