"""Shared loaders and `reconnect` under kills: `python -m benchmarks.soak_share`.

Each part has a count, and 0 leaves it out. The run fails if a pass is not whole, if anything hangs,
if a shared batch is not the plain loader's or comes 1 s late, if a trainer's memory or open files
grow over the restarts, or if a process, a stream's file or a file in /dev/shm stays.
"""

import argparse
import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks import soak_processes, soak_share_processes
from benchmarks.processes import CONTEXT, DEADLINE, running
from benchmarks.soak import MEMORY_SLACK, Rig, Seat, Stopped, is_over, print_outcome
from benchmarks.soak_share_processes import LEAVE, SOURCES, TAKEN, WAITS, run
from gensocket import ConsumerDropped
from gensocket.status import streams

LONGEST_WAIT = 1.0
_FILES_SLACK = 16
"""A trainer has a descriptor for each slot that it has read, which depends on timing."""
_PR_SET_CHILD_SUBREAPER = 36


class ShareSoak(Rig):
    def __init__(self, seed: int, deadline: float, folder: Path) -> None:
        super().__init__(seed, deadline, folder)
        self.figures: dict[str, float] = {}

    def kills(self, count: int) -> None:
        """Times to kill or stop one of three runs, spread over five kinds of loader."""
        for number, name in enumerate(SOURCES):
            with self._seated([Seat(name, 1, "own_pace", run) for _ in range(3)]):
                for _ in range(number, count, len(SOURCES)):
                    self._harm_a_run()
                self._leave(self._seats)
        for name, figure in ((WAITS, "longest wait, s"), (TAKEN, "most taken from others")):
            files = [file for job in self.jobs for file in job.folder.glob(name)]
            self.figures[figure] = max(float(n) for f in files for n in f.read_text().split())
        if self.figures["longest wait, s"] > LONGEST_WAIT:
            raise Stopped("a run waited too long")

    def restarts(self, count: int) -> None:
        """Times to stop or kill a server under four jobs with `reconnect`, and start another."""
        name, rng, usage = "restarted", self._rng, []
        plan = [(ranks, on_lag) for ranks in (1, 2) for on_lag in ("wait", "own_pace")]
        seats = [Seat(name, *job, reconnect=self._deadline) for job in plan]
        with contextlib.ExitStack() as serving:
            server = serving.enter_context(running(soak_processes.serve, name))
            with self._seated(seats):
                for number in range(1, count + 1):
                    time.sleep(rng.random() * 0.2)
                    ending = rng.choice([signal.SIGKILL, signal.SIGTERM])
                    self.counts[f"servers' {ending.name}s"] += 1
                    self._end([server], ending)
                    serving.close()
                    server = serving.enter_context(running(soak_processes.serve, name))
                    self._await(lambda: bool(streams()), "the new server")
                    if number < count and rng.random() < 0.2:
                        continue  # The next ends while the trainers are coming back.
                    self._await_passes(seats)
                    oldest = seats[0].processes[0]
                    usage.append((oldest.memory_info().rss / 2**20, oldest.num_fds()))
                    if rng.random() < 0.2:  # A new job has other options.
                        (seat := rng.choice(seats[1:])).job.expect(ConsumerDropped)
                        self._fill(seat)
                        self._await_passes([seat])
            self._end([server], signal.SIGTERM)
        fifth = max(1, len(usage) // 5)
        first, last = (
            [max(column) for column in zip(*part, strict=True)]
            for part in (usage[:fifth], usage[-fifth:])
        )
        for when, (memory, files) in (("first", first), ("last", last)):
            self.figures[f"a trainer's MiB, {when} fifth"] = memory
            self.figures[f"its open files, {when} fifth"] = files
        if last[0] > MEMORY_SLACK * first[0] or last[1] > first[1] + _FILES_SLACK:
            raise Stopped("a trainer's memory or open files grew")

    @contextlib.contextmanager
    def leaving_nothing(self) -> Iterator[None]:
        def found() -> set[object]:
            family = psutil.Process().children(recursive=True)
            # Semaphores there are other programs': a forked worker's have no name.
            memory = [path for path in Path("/dev/shm").iterdir() if path.stem != "sem"]
            files = [*self._folder.glob("streams*/*"), *memory]
            return {*files, *(process for process in family if not is_over(process))}

        with running(time.sleep, DEADLINE):  # The fork server stays.
            pass
        before = found()
        yield
        try:
            self._await(lambda: found() <= before, "everything to go")
        except Stopped:
            raise Stopped(f"left behind: {found() - before}") from None

    @contextlib.contextmanager
    def _seated(self, seats: list[Seat]) -> Iterator[None]:
        self._seats = seats
        with contextlib.ExitStack() as stack:
            for seat in seats:
                stack.enter_context(seat.stack)
                self._fill(seat)
            self._await_passes(seats)
            try:
                yield
            finally:  # Ranks are ended one after the other.
                for seat in seats:
                    seat.job.expect(ConsumerDropped)

    def _harm_a_run(self) -> None:
        time.sleep(self._rng.random() * 0.3)
        seat, *others = self._rng.sample(self._seats, len(self._seats))
        ending = self._rng.choice([signal.SIGKILL, signal.SIGSTOP])
        self.counts[f"runs' {ending.name}s"] += 1
        os.killpg(seat.processes[0].pid, ending)
        self._await_passes(others)
        if ending == signal.SIGKILL:
            self._fill(seat)
        else:
            os.killpg(seat.processes[0].pid, signal.SIGCONT)
        self._await_passes([seat])

    def _end(self, processes: list[psutil.Process], ending: signal.Signals) -> None:
        """Their forks and workers must end by themselves."""
        everyone = [kin for one in processes for kin in (one, *one.children(recursive=True))]
        for process in processes if ending == signal.SIGTERM else processes[:1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(ending)
        self._await(lambda: all(map(is_over, everyone)), f"the end of {everyone}")

    def _leave(self, seats: list[Seat]) -> None:
        for seat in seats:
            (seat.job.folder / LEAVE).touch()
        everyone = [process for seat in seats for process in seat.processes]
        self._await(lambda: all(map(is_over, everyone)), f"the end of {everyone}")


def _main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak_share", description=__doc__)
    parts = {"kills": 100, "restarts": 100}
    for part, count in parts.items():
        text = f"{getattr(ShareSoak, part).__doc__} (default: {count})"
        parser.add_argument(f"--{part.replace('_', '-')}", type=int, default=count, help=text)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--deadline", type=float, default=DEADLINE, help="seconds that are a hang")
    arguments = parser.parse_args()
    counts = {part: count for part in parts if (count := getattr(arguments, part))}
    if not counts or min(counts.values()) < 0:
        parser.error("the counts must be 0 or more, and one of them 1 or more.")
    # Orphans become our children, so that one which stays is seen.
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit("This kernel cannot hand orphans to the soak, which would not see them stay.")
    CONTEXT.set_forkserver_preload([soak_share_processes.__name__, "gensocket._share.api"])
    failed = False
    with TemporaryDirectory() as top:
        for part, count in counts.items():
            print(f"## {part}", flush=True)
            (folder := Path(top, "part")).mkdir()
            os.environ["GENSOCKET_DIR"] = str(folder / "streams")
            soak, faults, began = (
                ShareSoak(arguments.seed, arguments.deadline, folder),
                [],
                time.time(),
            )
            try:
                with soak.leaving_nothing():
                    getattr(soak, part)(count)
            except Stopped as reason:
                faults.append(str(reason))
            faults += [fault for job in soak.jobs for fault in job.faults()]
            passes = sum(job.passes for job in soak.jobs)
            figures = {"seconds": time.time() - began, "whole passes": passes}
            print_outcome({**figures, **soak.counts, **soak.figures}, faults)
            failed |= bool(faults)
            folder.rename(Path(top, part))  # The fork server keeps the first GENSOCKET_DIR.
    return failed


if __name__ == "__main__":
    sys.exit(_main())
