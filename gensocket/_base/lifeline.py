"""Child processes that the kernel kills when their parent ends, however and whenever it does.

The parent holds the only writing end of a pipe, and the child has asked for SIGKILL when that
closes. No code has to run in either, so a held GIL or SIGSTOP makes no difference. Linux's own
parent-death signal would not do: it comes when the *thread* that forked ends.
"""

import fcntl
import multiprocessing
import os
import signal
import weakref
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize

from gensocket._base.forks import close_in_children
from gensocket._base.signals import raise_put_off


class TiedProcess(BaseProcess):
    """A base for any start method. If `start` raises, as for a signal, no child is left."""

    def start(self) -> None:
        Finalize(self, _terminate, (weakref.ref(self),), exitpriority=0)
        self._line, held = multiprocessing.Pipe(duplex=False)
        with self._line:
            try:
                close_in_children(held)
                super().start()
                raise_put_off()
            except BaseException:
                held.close()
                raise
        self._held = held

    def run(self) -> None:
        fd = self._line.fileno()
        fcntl.fcntl(fd, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC)
        if self._line.poll():  # It closed before the kernel was asked.
            os._exit(1)
        self.prepare()
        super().run()

    def prepare(self) -> None:
        """In the child, once it is tied."""


def _terminate(reference: "weakref.ref[TiedProcess]") -> None:
    """At exit, multiprocessing sends a bare SIGTERM and waits. This calls the class's own way."""
    if (process := reference()) is not None and process in multiprocessing.active_children():
        process.terminate()
