"""One run of a server, from claiming the name to freeing the pool."""

import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from gensocket._errors import ProducerError
from gensocket._server.control import Control
from gensocket._server.maker import Maker, Terminated, explain
from gensocket._server.source import Source
from gensocket._server.stream import Options, Stream

_PATIENCE = 10.0
"""Seconds that `close` waits for a batch in the making, which may take an hour."""


class Engine:
    """The name is claimed, and trainers can attach, as soon as this is constructed."""

    def __init__(self, source: Any, options: Options, *, background: bool) -> None:
        self.stream = Stream(options)
        try:
            self._maker = Maker(self.stream, Source(source, options.seed, options.late_join))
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
            with sigterm_raises(self.stream):
                self._work()
        finally:
            self.close()
        self._raise_failure()

    def wait_for_setup(self) -> None:
        """Until the producer's `setup` has returned or raised."""
        try:
            self._maker.set_up.get()
        except BaseException:
            self.stream.stop()
            raise

    def wait(self, timeout: float | None) -> bool:
        self.stream.ended.wait(timeout)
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
        self._maker.run()
        if self.stream.stopping:
            self.stream.stop()  # A signal handler could only set the flag.
        self._threads[0].join()
        self.stream.close()

    def _raise_failure(self) -> None:
        if error := self._maker.error or self.control.error:
            name = self.stream.options.name
            raise ProducerError(
                f"The source of stream {name!r} failed:\n{explain(error)}"
            ) from None


@contextlib.contextmanager
def sigterm_raises(stream: Stream | None = None) -> Iterator[None]:
    """Let SIGTERM unwind the stack as Ctrl-C does, unless the program handles it already."""
    pid, caught = os.getpid(), []

    def terminate(number: int, frame: object) -> None:
        if os.getpid() != pid:  # A forked worker has inherited this handler.
            os._exit(128 + number)
        # Python discards the exception if it lands in a finalizer, so set the flag too.
        caught.append(number)
        if stream is not None:
            stream.stopping = True
            stream.nudge()
        raise Terminated(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    ours = is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if caught:
        raise Terminated(128 + caught[0])
