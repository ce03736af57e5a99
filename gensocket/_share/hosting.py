"""Serving a stream from inside a run, whenever no other run does."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize

from gensocket._base.careful_fork import fork_worker
from gensocket._base.errors import GensocketError, ProducerError, ProducerLost
from gensocket._server.engine import Engine
from gensocket._server.produce import explain
from gensocket._server.stream import Options
from gensocket._wire.address import Address, NameTaken, is_live
from gensocket.producer import Producer
from gensocket.producers._dataset.seeding import seed_globals
from gensocket.producers._dataset.workers import reopen_files

_MAX_DEATHS, _DEATHS_WITHIN = 3, 60.0


class Host:
    """In a fork, the source needs no pickling, and takes neither the run's GIL nor its random
    numbers. But a fork cannot use CUDA, so what may need that runs in threads.
    """

    def __init__(self, make: Callable[[], Producer], options: Options, *, forks: bool) -> None:
        self.options = options
        self._make, self._forks = make, forks
        self._process: BaseProcess | None = None
        self._stop: Callable[[], object] = lambda: None
        self._deaths: list[float] = []

    def ensure(self) -> None:
        """Serve the stream unless it is being served. The name's lock settles a race."""
        if is_live(self.options.name):
            return
        self._count_death()
        self.close()
        if self._forks:
            self._fork()
            return
        with contextlib.suppress(NameTaken):
            engine = Engine(self._make(), self.options, background=True)
            self._stop = Finalize(self, engine.close, exitpriority=0)
            engine.wait_for_setup()

    def close(self) -> None:
        self._stop()
        self._process = None

    def _count_death(self) -> None:
        now = time.monotonic()
        self._deaths = [then for then in self._deaths if now - then < _DEATHS_WITHIN]
        self._deaths += [now] if self._process is not None else []
        if len(self._deaths) >= _MAX_DEATHS:
            raise ProducerLost(
                f"The process that loads stream {self.options.name!r} died {_MAX_DEATHS} times "
                "within a minute. If memory ran out, lower num_workers or batch_size. Otherwise "
                "look for a crash in the dataset's own code."
            )

    def _fork(self) -> None:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with ours:
            with theirs:
                process = fork_worker(lambda: self._serve(theirs), family=True)
            self._process = process
            self._stop = Finalize(self, _kill, (process, self.options.name), exitpriority=0)
            while not ours.poll(0.25) and process.is_alive():
                pass
            with contextlib.suppress(EOFError):  # It died, which the next call counts.
                if ours.poll() and (error := ours.recv()) is not None:
                    self.close()
                    if not isinstance(error, NameTaken):
                        raise error

    def _serve(self, parent: Connection) -> None:
        reopen_files()
        seed_globals(self.options.seed, self.options.name)
        try:
            options = dataclasses.replace(self.options, device="cpu")
            engine = Engine(self._make(), options, background=False)
        except Exception as error:
            known = isinstance(error, GensocketError)
            parent.send(error if known else ProducerError(explain(error)))
            return
        parent.send(None)
        try:
            engine.run()
        except ProducerError:  # Its trainers have been told.
            pass
        except BaseException:
            traceback.print_exc()


def _kill(process: BaseProcess, name: str) -> None:
    """The other runs must survive a kill anyway, so there is no gentler way to get wrong."""
    if process.pid and process.is_alive():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    process.join()
    # Claiming the name and letting it go removes the dead server's files.
    with contextlib.suppress(GensocketError), contextlib.closing(Address(name)) as address:
        address.claim()
