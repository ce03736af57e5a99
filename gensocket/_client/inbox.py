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
_SALT = secrets.randbits(60)  # Processes in different PID namespaces may have one id.


class Inbox:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.description: protocol.StreamInfo | None = None
        self.number = 0
        """Of its latest pass."""
        self.records: deque[protocol.Record] = deque()
        self.is_alone = False
        self._started: protocol.Started | None = None
        self._answer: Any = None
        self._unanswered = 0

    def describe(self, *, fields: bool = False) -> protocol.StreamInfo:
        """Wait until the source is set up, or with `fields` until it has made a batch."""
        while self.read(wait=False):
            pass
        wait = Wait(_SILENCE)
        while self.description is None or (fields and "fields" not in self.description.info):
            self.read()
            if wait.is_due():  # The server explains only the waits of those who have asked.
                text = "Stream %r: waited %.0f s for its producer to set up."
                log.warning(text, self.connection.name, wait.seconds)
        return self.description

    def ask(self, position: Position, exact: bool, passes: int) -> protocol.Started:
        """Begin a pass, and wait until the server has."""
        self.number += 1
        self._started = None
        self.records.clear()
        self.connection.send(protocol.Ask(self.number, position, exact, passes, thread_id()))
        while self._started is None:
            self.read()
        return self._started

    def question(self, message: protocol.Question) -> Any:
        self._unanswered += 1  # One that Ctrl-C has interrupted is still answered.
        self.connection.send(message)
        while self._unanswered:
            self.read()
        return self._answer

    def read(self, wait: bool = True) -> bool:
        """File the next message, if one comes soon."""
        match message := self.connection.receive(wait):
            case protocol.Ready(records, is_alone) if self._started is not None:
                self.records.extend(records)
                self.is_alone = is_alone
            case protocol.Started(self.number):
                self._started = message
            case protocol.Answer(value):
                self._answer, self._unanswered = value, self._unanswered - 1
            case protocol.StreamInfo():
                self._pass_on_warnings(message)
                self.description = message
        return message is not None

    def _pass_on_warnings(self, new: protocol.StreamInfo) -> None:
        """Log each of the producer's `info()["warnings"]` once, where the trainer's user looks."""
        known = self.description.info.get("warnings") if self.description else None
        texts = new.info.get("warnings")
        for text in texts if isinstance(texts, list) else ():
            if not (isinstance(known, list) and text in known):
                log.warning("Stream %r: %s", new.info["name"], one_line(text))


def thread_id() -> int:
    return hash((_SALT, os.getpid(), threading.get_ident()))
