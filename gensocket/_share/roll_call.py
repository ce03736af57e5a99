"""The jobs of a sweep that run side by side, and their roll call.

A sweep may vary the producer too, so how many jobs want a stream is known only once each has
said. They say so with empty files in the sweep's folder:

    3.began             job 3 has begun
    3.0.<stream>        the first stream that it asked for
    3.ended             it has finished or failed, and no one need wait for it
"""

import itertools
import logging
import os
import time
from pathlib import Path

from gensocket._base.waits import Wait
from gensocket._schedule.members import Cohort

log = logging.getLogger("gensocket")
_POLL = 0.05


class RollCall:
    def __init__(self, folder: Path, number: int, jobs: range) -> None:
        self.name = f"{folder.name}/{jobs.start}"
        self._folder, self._number, self.jobs = folder, number, jobs
        self._calls = itertools.count()
        folder.mkdir(parents=True, exist_ok=True)
        self._say("began")

    def wait_for_earlier(self) -> None:
        """Let the jobs before these finish, so that their streams empty and rewind."""
        wait = Wait()
        while True:
            said = set(os.listdir(self._folder))
            earlier = range(self.jobs.start)
            busy = [n for n in earlier if f"{n}.began" in said and f"{n}.ended" not in said]
            if not busy:
                return
            if wait.is_due():
                log.warning("Job %d waits for jobs %s, to see the same data.", self._number, busy)
            time.sleep(_POLL)

    def cohort(self, stream: str, timeout: float) -> Cohort | None:
        """Answer the next roll call, and wait to hear who else wants `stream`."""
        call = self.answer(stream)
        wait = Wait()
        while True:
            said = set(os.listdir(self._folder))
            running = [n for n in self.jobs if f"{n}.ended" not in said]
            silent = [n for n in running if not any(s.startswith(f"{n}.{call}.") for s in said)]
            if not silent:
                break
            if wait.seconds > timeout:
                log.warning(
                    "Jobs %s did not ask for a stream within %g s (start_timeout). Starting "
                    "without them, so they may see other samples.",
                    *(silent, timeout),
                )
                break
            if wait.is_due():
                log.info("Job %d waits for jobs %s to start.", self._number, silent)
            time.sleep(_POLL)
        size = sum(f"{n}.{call}.{stream}" in said for n in running)
        return Cohort(f"{self.name}/{call}", size, timeout) if size > 1 else None

    def answer(self, stream: str = "") -> int:
        """Answer the next roll call, by default with "none". Returns the call's number."""
        call = next(self._calls)
        self._say(f"{call}.{stream}")
        return call

    def leave(self) -> None:
        self._say("ended")

    def _say(self, what: str) -> None:
        (self._folder / f"{self._number}.{what}").touch()
