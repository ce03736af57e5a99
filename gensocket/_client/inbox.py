"""All that a server sends one trainer, and the requests that it answers."""

import logging
import os
import secrets
import threading
from collections import deque
from typing import Any

from gensocket._base.checks import one_line
from gensocket._base.waits import Wait
from gensocket._schedule.position import Position
from gensocket._wire import protocol
from gensocket._wire.connection import Connection

log = logging.getLogger("gensocket")
_SILENCE = 30.0
_PART = 2**15
_SALT = secrets.randbits(60)  # Processes in different PID namespaces may have one id.


class Inbox:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.description: protocol.StreamInfo | None = None
        self.number = 0
        """Of its latest pass."""
        self.records: deque[protocol.Record] = deque()
        self._started: protocol.Started | None = None
        self._answer: protocol.Answer | None = None
        self._silence: Wait | None = None

    def describe(self, *, fields: bool = False) -> protocol.StreamInfo:
        """Wait until the source is set up, or with `fields` until it has made a batch."""
        while self.read(wait=False):
            pass
        while self.description is None or (fields and "fields" not in self.description.info):
            self.read()
        return self.description

    def ask(self, position: Position, exact: bool, passes: int) -> protocol.Started:
        """Begin a pass, and wait until the server has."""
        self.number += 1
        self._started = None
        self.records.clear()
        end = self._tell_start(protocol.encode(position))
        self.connection.tell(protocol.Ask(self.number, end, exact, passes, thread_id()))
        while self._started is None:
            self.read()
        return self._started

    def question(self, message: protocol.Remake | protocol.Uncut) -> Any:
        self.connection.send(message)
        return self._next_answer()

    def renew(self, record: protocol.Record, publisher: int) -> protocol.Record | None:
        self.connection.tell(protocol.Renew(record.id, publisher, self._tell_start(record.samples)))
        return self._next_answer()

    def read(self, wait: bool = True) -> bool:
        """File the next message, if one comes soon."""
        message = self.connection.receive(wait)
        if message is None:
            if wait and self.description is None:
                self._note_silence()
            return False
        if not isinstance(message, (protocol.Warn, protocol.Report)):
            self._silence = None
        match message:
            case protocol.Ready(records) if self._started is not None:
                self.records.extend(records)
            case protocol.Started(self.number):
                self._started = message
            case protocol.Answer():
                self._answer = message
            case protocol.StreamInfo():
                self._pass_on_warnings(message)
                self.description = message
            case protocol.Warn() if self._silence:
                self._silence.report_at = 4 * self._silence.seconds
        return True

    def _tell_start(self, data: bytes) -> bytes:
        """Send as much of `data` as leaves a rest that fits in a packet, and return that."""
        *parts, end = (data[at : at + _PART] for at in range(0, len(data) + 1, _PART))
        for part in parts:
            self.connection.tell(protocol.Part(part))
        return end

    def _next_answer(self) -> Any:
        self._answer = None
        while self._answer is None:
            self.read()
        return self._answer.value

    def _pass_on_warnings(self, new: protocol.StreamInfo) -> None:
        """Log each of the producer's `info()["warnings"]` once, where the trainer's user looks."""
        known = self.description.info.get("warnings") if self.description else None
        texts = new.info.get("warnings")
        for text in texts if isinstance(texts, list) else ():
            if not (isinstance(known, list) and text in known):
                log.warning("Stream %r: %s", new.info["name"], one_line(text))

    def _note_silence(self) -> None:
        """The server explains long waits, but not before its set-up."""
        silence = self._silence = self._silence or Wait(_SILENCE)
        if silence.is_due():
            name = self.connection.name
            log.warning(
                "Stream %r: waited %.0f s for its producer to set up.", name, silence.seconds
            )


def thread_id() -> int:
    return hash((_SALT, os.getpid(), threading.get_ident()))
