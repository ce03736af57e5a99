"""Trainers and servers under random joins and signals: `python -m benchmarks.soak`.

Single trainers and sharded jobs read a served stream and a shared one, in step or at their own
pace. The latter also resume: in mid-pass, and from where a killed one last saved. The run fails if
a sample is lost, repeated or torn, if anything hangs, or if the server's memory or open files grow.
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import psutil

from benchmarks import soak_processes
from benchmarks.processes import DEADLINE, running
from benchmarks.soak_processes import Job
from gensocket import ConsumerDropped, StreamEnded

SERVED = {"wait": (1, 1, 2), "own_pace": (1, 1, 2)}
SHARED = {"wait": (1, 2), "own_pace": (1,)}
"""The ranks in each seat of the two streams, by `on_lag`."""
MEMORY_SLACK = 1.05
SERVER_FAULTS_EVERY = 15.0


class Stopped(Exception):
    """Says why the run cannot go on."""


class Seat:
    """A place on a stream, which one job after another takes."""

    def __init__(
        self,
        stream: str | int,
        ranks: int,
        on_lag: str,
        train: Callable[[Job, int], None] = soak_processes.train,
        reconnect: float | None = None,
    ) -> None:
        self.stream, self.ranks, self.on_lag = stream, ranks, on_lag
        self._train, self._reconnect = train, reconnect
        self.stack = contextlib.ExitStack()

    def fill(self, seed: int, folder: Path) -> Job:
        self.stack.close()
        own, checkpoint = Path(mkdtemp(dir=folder)), folder / f"checkpoint-{id(self)}"
        self.job = Job(self.stream, self.ranks, self.on_lag, seed, own, checkpoint, self._reconnect)
        self.processes = [
            self.stack.enter_context(running(self._train, self.job, rank))
            for rank in range(self.ranks)
        ]
        return self.job


class Rig:
    """Fills seats, and waits for their jobs with a deadline."""

    def __init__(self, seed: int, deadline: float, folder: Path) -> None:
        self.counts: Counter[str] = Counter()
        self.jobs: list[Job] = []
        self._rng, self._deadline, self._folder = random.Random(seed), deadline, folder
        self._seats: list[Seat] = []

    def _fill(self, seat: Seat) -> None:
        self.counts["joins"] += 1
        self.jobs.append(seat.fill(self._rng.getrandbits(32), self._folder))

    def _await_passes(self, seats: list[Seat]) -> None:
        for seat, before in [(seat, seat.job.passes) for seat in seats]:
            self._await(lambda s=seat, n=before: s.job.passes > n, f"a pass of {seat.job}")  # type: ignore[misc]

    def _await(self, condition: Callable[[], bool], what: str) -> None:
        end = time.monotonic() + self._deadline
        while not condition():
            if any(seat.job.faults() for seat in self._seats):
                raise Stopped("a trainer failed")
            if time.monotonic() > end:
                raise Stopped(f"a hang: waited {self._deadline:g} s for {what}")
            time.sleep(0.05)


class Soak(Rig):
    def __init__(self, seed: int, deadline: float, folder: Path) -> None:
        super().__init__(seed, deadline, folder)
        self.usage: list[tuple[float, int]] = []
        self._name = f"soak-{os.getpid()}"
        self._shared = _seats(os.getpid(), SHARED)
        self._seats = _seats(self._name, SERVED) + self._shared

    def run(self, seconds: float) -> None:
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(running(soak_processes.serve, self._name))
            for seat in self._seats:
                stack.enter_context(seat.stack)
                self._fill(seat)
            self._await_passes(self._seats)
            end, due = time.monotonic() + seconds, time.monotonic() + seconds / 2
            due = min(due, time.monotonic() + SERVER_FAULTS_EVERY)
            while time.monotonic() < end:
                self._harm_a_trainer(self._rng.choice(self._seats))
                self.usage.append((server.memory_info().rss / 2**20, server.num_fds()))
                if time.monotonic() > due:
                    self._stop_a_forking_server()
                    self._stop_the_shared_producer()
                    for seat in self._shared:  # They race to start it again.
                        self._fill(seat)
                    self._await_passes(self._seats)
                    due = time.monotonic() + SERVER_FAULTS_EVERY
            self._await_passes(self._seats)
            self._stop_the_shared_producer()
            self._stop_server(server, self._seats)

    def _harm_a_trainer(self, seat: Seat) -> None:
        rng = self._rng
        # Most must show first that they do not hang. A rank that dies before it has attached
        # is missed only by a launcher.
        if rng.random() < 0.8 or (seat.ranks > 1 and not seat.job.passes):
            self._await_passes([seat])
            time.sleep(rng.random() * 0.1)
        victim = rng.choice(seat.processes)
        if suspended := rng.random() < 0.4:
            self.counts["stops"] += 1
            victim.suspend()
            time.sleep(rng.random() * 0.5)
            if rng.random() < 0.7:
                victim.resume()
                return
        if seat.ranks > 1:
            seat.job.expect(ConsumerDropped)
            self.counts["ranks lost"] += 1
        polite = not suspended and rng.random() < 0.5
        self.counts["trainers' SIGTERMs" if polite else "kills"] += 1
        victim.send_signal(signal.SIGTERM if polite else signal.SIGKILL)
        self._await(lambda: all(map(is_over, seat.processes)), f"the end of {seat.job}")
        self._fill(seat)

    def _stop_the_shared_producer(self) -> None:
        self._await_passes(self._shared)
        with soak_processes.share(os.getpid()) as loader:
            producer = psutil.Process(loader.info["pid"])
        self._stop_server(producer, self._shared)

    def _stop_server(self, server: psutil.Process, seats: list[Seat]) -> None:
        for seat in seats:
            seat.job.expect(StreamEnded)
            if seat.ranks > 1:  # One rank may hear of it, and leave, before the other.
                seat.job.expect(ConsumerDropped)
        self._terminate(server, [process for seat in seats for process in seat.processes])

    def _stop_a_forking_server(self) -> None:
        name = f"{self._name}-{self.counts.total()}"
        with (
            running(soak_processes.serve_and_fork, name) as server,
            running(soak_processes.read_until_stopped, name, self._folder) as trainer,
        ):
            self._await((self._folder / name).exists, "a pass over a DataLoader")
            time.sleep(self._rng.random() * 0.3)
            self._terminate(server, [trainer])

    def _terminate(self, server: psutil.Process, trainers: list[psutil.Process]) -> None:
        self.counts["servers' SIGTERMs"] += 1
        everyone = [server, *server.children(recursive=True), *trainers]
        server.terminate()
        try:
            self._await(lambda: all(map(is_over, everyone)), "a server's end, and its trainers'")
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                server.kill()


def _seats(stream: str | int, plan: Mapping[str, tuple[int, ...]]) -> list[Seat]:
    return [Seat(stream, ranks, on_lag) for on_lag, sizes in plan.items() for ranks in sizes]


def is_over(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def soak(seconds: float, seed: int, deadline: float) -> tuple[dict[str, float], list[str]]:
    """The run's figures, and its faults."""
    faults = []
    with TemporaryDirectory() as folder:
        run = Soak(seed, deadline, Path(folder))
        try:
            run.run(seconds)
        except Stopped as reason:
            faults.append(str(reason))
        faults += [path.read_text() for path in Path(folder).rglob("fault-*")]
        figures: dict[str, float] = {"whole passes": sum(job.passes for job in run.jobs)}
        for what in soak_processes.OWN_PACE_TALLIES:
            figures[what] = sum(job.count(what) for job in run.jobs)
    figures |= run.counts
    if faults:
        return figures, faults
    fifth = max(1, len(run.usage) // 5)
    for when, part in (("first", run.usage[:fifth]), ("last", run.usage[-fifth:])):
        figures[f"server MiB, {when} fifth"] = statistics.median(memory for memory, _ in part)
        figures[f"open files, {when} fifth"] = max(files for _, files in part)
    if figures["server MiB, last fifth"] > MEMORY_SLACK * figures["server MiB, first fifth"]:
        faults.append("the server's memory grew")
    # A rank has three descriptors, and new ones may come before the old are noticed gone. Each
    # own-pace job also holds up to eight slots, as it falls behind the others.
    slack = 3 * 4 + 8 * len(SERVED["own_pace"])
    if figures["open files, last fifth"] > figures["open files, first fifth"] + slack:
        faults.append("the server's open files grew")
    return figures, faults


def print_outcome(figures: Mapping[str, float], faults: list[str]) -> None:
    for name, value in figures.items():
        print(f"{name}: {value:,.5g}")
    print(*faults, f"{len(faults)} faults", sep="\n", flush=True)


def _main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--deadline", type=float, default=DEADLINE, help="seconds that are a hang")
    arguments = parser.parse_args()
    figures, faults = soak(arguments.seconds, arguments.seed, arguments.deadline)
    print_outcome(figures, faults)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(_main())
