"""One pass as the server announces it: records come in, and releases go out."""

import logging
import os
import secrets
import threading
import time
from collections import deque
from typing import Any

from gensocket._base.checks import one_line
from gensocket._base.errors import ProducerError
from gensocket._base.waits import Wait
from gensocket._client.progress import Progress
from gensocket._client.slots import Slots
from gensocket._schedule.members import Position, Resume
from gensocket._schedule.window import Mark
from gensocket._source.order import Lineage
from gensocket._wire import protocol
from gensocket._wire.connection import Connection

log = logging.getLogger("gensocket")
_CHECK_INTERVAL = 0.05
_BRISK_STEP = 0.001
_SILENCE = 30.0
_PART = 2**15
_SALT = secrets.randbits(60)  # Processes in different PID namespaces may have one id.


class Inbox:
    """Everything that a server sends one trainer."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.description: protocol.Description | None = None
        self.number = 0
        self.started: protocol.Started | None = None
        self.records: deque[protocol.Record] = deque()
        self.lineages: dict[int, Lineage] = {}
        self._silence: Wait | None = None

    def describe(self, *, fields: bool = False) -> protocol.Description:
        """Wait until the source is set up, or with `fields` until it has made a batch."""
        while self.read(wait=False):
            pass
        while self.description is None or (fields and "fields" not in self.description.info):
            self.read()
        return self.description

    def begin(self, resume: Resume | None) -> None:
        self.number += 1
        self.started = None
        self.records.clear()
        self.lineages = {}
        if resume is not None and (resume.had or resume.script):
            data, resume = protocol.encode(resume), None
            for at in range(0, len(data), _PART):
                self.connection.tell(protocol.Saved(data[at : at + _PART]))
        self.connection.tell(protocol.Ask(self.number, resume, _thread()))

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
            case protocol.Ready(self.number, records, lineages):
                self.records.extend(records)
                if lineages:
                    oldest = self.records[0].mark[0] - 1
                    kept = {e: line for e, line in self.lineages.items() if e >= oldest}
                    self.lineages = kept | lineages
            case protocol.Started(self.number):
                self.started = message
            case protocol.Description():
                self._pass_on_warnings(message)
                self.description = message
            case protocol.Warn() if self._silence:
                self._silence.report_at = 4 * self._silence.seconds
        return True

    def _pass_on_warnings(self, new: protocol.Description) -> None:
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


class PassReader:
    """The records of one pass, in order."""

    has_rejoined = False

    def __init__(self, inbox: Inbox, slots: Slots, resume: Resume | None, *, pull: bool) -> None:
        """With `pull`, the server sends nothing until it is asked."""
        inbox.begin(resume)
        self.number = inbox.number
        self._inbox = inbox
        self._connection = inbox.connection
        self._slots = slots
        self._pull = pull
        self.progress: Progress | None = None
        """It is shown each record that is read."""
        self._done: Mark = (0, 0)
        self._unsent = 0
        self._checked = self._stepped = 0.0
        self._brisk = self._stopped = False

    @property
    def lineages(self) -> dict[int, Lineage]:
        return self._inbox.lineages

    def views(self, record: protocol.Record) -> Any:
        return self._slots.views(record)

    def start(self) -> protocol.Started:
        """Wait until the pass has begun, and has a record."""
        while self._inbox.started is None:
            self._inbox.read()
        self._done = self._inbox.started.position[0]
        self._wait()
        return self._inbox.started

    def next(self) -> protocol.Record:
        """The next record. All before it must have been released."""
        self._wait()
        record = self._inbox.records.popleft()
        if self.progress is not None:
            self.progress.see(record)
        return record

    def _wait(self) -> None:
        inbox = self._inbox
        if not inbox.records:
            if self._unsent or self._pull:
                self._flush(waiting=self._pull)
            said = self._pull
            while not inbox.records:
                # Only a wait that lasts is reported, which keeps it off the fast path.
                if not inbox.read() and not said:
                    said = True
                    self._flush(waiting=True)

    def release(self, mark: Mark) -> None:
        """Let go of all before `mark`.

        A trainer whose steps take under a millisecond would spend its time on messages, so it
        saves releases up while it has more batches waiting than it has saved up.
        """
        self._done = mark
        self._unsent += 1
        if not self._brisk or self._unsent > len(self._inbox.records):
            self._flush(waiting=False)

    def check(self) -> None:
        """Raise if the stream is over, even if batches are left. Called for every step."""
        now = time.monotonic()
        self._brisk, self._stepped = now - self._stepped < _BRISK_STEP, now
        if now - self._checked >= _CHECK_INTERVAL:
            self._checked = now
            try:
                self._connection.check()
            except ProducerError:  # It is raised in its turn, after the batches before it.
                return

    def stop(self, position: Position | None, finished: bool, borrowed: Mark | None) -> None:
        if not self._stopped and self._connection.is_ours:
            self._stopped = True
            self._connection.tell(protocol.Stop(position, finished, borrowed))

    def _flush(self, waiting: bool) -> None:
        self._unsent = 0
        self._connection.send(protocol.Release(self.number, self._done, waiting, _thread()))


def _thread() -> int:
    return hash((_SALT, os.getpid(), threading.get_ident()))
