"""One run of a server, from claiming the name to freeing the pool."""

import atexit
import os
import threading
from typing import Any

from gensocket._base import waits
from gensocket._base.errors import ProducerError
from gensocket._base.signals import signals_raise
from gensocket._server.control import Control
from gensocket._server.produce import ProducerLoop, explain
from gensocket._server.source import Source
from gensocket._server.stream import Options, Stream

_PATIENCE = 10.0
"""Seconds that `close` waits for a batch in the making, which may take an hour."""


class Engine:
    """The name is claimed, and trainers can attach, as soon as this is constructed."""

    def __init__(self, source: Any, options: Options, *, background: bool) -> None:
        self.stream = Stream(options)
        try:
            self._loop = ProducerLoop(self.stream, Source(source, self.stream))
            self.control = Control(self.stream, exit_on_failure=not background)
        except BaseException:
            self.stream.close()
            raise
        self._pid = os.getpid()
        self._threads = [threading.Thread(target=self.control.run, name="gensocket", daemon=True)]
        if background:
            self._threads.append(
                threading.Thread(target=self._work, name="gensocket-producer", daemon=True)
            )
        atexit.register(self.close)
        for thread in self._threads:
            thread.start()

    def run(self) -> None:
        """Make batches in this thread, where Ctrl-C can interrupt them, until the stream ends."""
        try:
            with signals_raise(self.stream.interrupt):
                self._work()
        finally:
            self.close()
        self._raise_failure()

    def wait_for_setup(self) -> None:
        """Until the producer's `setup` has returned or raised."""
        try:
            waits.get(self._loop.set_up)
        except BaseException:
            self.stream.stop()
            raise

    def wait(self, timeout: float | None) -> bool:
        waits.wait(self.stream.ended, timeout)
        if self.stream.stopping:
            self.close()
        self._raise_failure()
        return self.stream.stopping

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        atexit.unregister(self.close)
        self.stream.stop()
        for thread in self._threads:
            thread.join(_PATIENCE)
        self.stream.close()

    def _work(self) -> None:
        self._loop.run()
        if self.stream.stopping:
            self.stream.stop()  # A signal handler could only set the flag.
        waits.join(self._threads[0])
        self.stream.close()

    def _raise_failure(self) -> None:
        if error := self._loop.error or self.control.error:
            name = self.stream.options.name
            raise ProducerError(
                f"The source of stream {name!r} failed:\n{explain(error)}"
            ) from None
