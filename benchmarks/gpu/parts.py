"""Running one part of the check: in its own process group, for a limited time, leaving nothing.

The check forks a keeper, and the keeper forks the part. The keeper adopts the part's orphans, such
as a shared server or an MPS daemon, and ends them all when the part ends, when its time is up, or
when the check goes away, even by `kill -9`.
"""

import contextlib
import ctypes
import faulthandler
import importlib.util
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import processes
from benchmarks.harness import Row
from benchmarks.report import is_met

PASSED, INCOMPLETE, NOT_RUN, RUNNING = "passed", "partly run", "not run", "running"
MISSED, FAILED, LATE, STOPPED = "missed a target", "failed", "out of time", "stopped"
GRACE = 3
"""Seconds past a part's limit that the check waits for its processes to end."""
_FORK = multiprocessing.get_context("fork")
_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Bench:
    """What every part is given."""

    scratch: Path
    rehearsal: bool

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda:0"

    def repeats(self, count: int) -> int:
        return 1 if self.rehearsal else count


@dataclass
class Verdict:
    status: str
    detail: str = ""


@dataclass(frozen=True)
class Part:
    name: str
    seconds: float
    """Its share of the time, which `limit` stretches."""
    work: Callable[[Bench], Iterable[Row | Verdict]]
    needs: tuple[str, ...] = ()
    """Optional packages."""


@dataclass
class Result:
    status: str = NOT_RUN
    detail: str = "not reached"
    seconds: float = 0
    rows: list[Row] = field(default_factory=list)
    output: str = ""


def limit(parts: list[Part], left: float) -> float:
    """Seconds for the first of `parts`. It matters most, so its share counts double.

    If it hangs, the rest keep their shares or shrink alike, and none is left with nothing.
    """
    share, owed = 2 * parts[0].seconds, sum(part.seconds for part in parts[1:])
    return max(left - owed, left * share / (share + owed))


def run(part: Part, bench: Bench, seconds: float) -> Result:
    """Run a part for at most `seconds` and `GRACE`. Ctrl-C gives a result that says so."""
    if missing := [name for name in part.needs if importlib.util.find_spec(name) is None]:
        return Result(NOT_RUN, f"not installed: {', '.join(missing)}")
    if seconds <= 0:
        return Result(LATE, "no time was left for it")
    log, found = (bench.scratch / f"{part.name}.{kind}" for kind in ("log", "found"))
    log.write_bytes(b"")
    found.write_bytes(b"")
    began = time.monotonic()
    ours, theirs = _FORK.Pipe()
    sys.stdout.flush()
    if not (keeper := os.fork()):
        try:
            ours.close()
            _keep(_FORK.Process(target=_work, args=(part, bench, found)), log, seconds, theirs)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        try:
            ended = ours.poll(seconds + GRACE)
            ending = ours.recv() if ended else Verdict(LATE, "its processes would not end")
            os.waitpid(keeper, 0 if ended else os.WNOHANG)
        except EOFError:
            ending = Verdict(FAILED, "the process that watched it died")
        except KeyboardInterrupt:
            with contextlib.suppress(ConnectionError):
                ours.send("stop")
                ours.poll(GRACE)
            ending = Verdict(STOPPED)
    items = list(_read(found))
    verdict = ending or _judge(items, bench)
    rows = [item for item in items if isinstance(item, Row)]
    output = log.read_text(errors="replace")
    return Result(verdict.status, verdict.detail, time.monotonic() - began, rows, output)


def _judge(items: list[Row | Verdict], bench: Bench) -> Verdict:
    if not items:
        return Verdict(FAILED, "it reported nothing")
    if isinstance(items[-1], Verdict):
        return items[-1]
    rows = [item for item in items if isinstance(item, Row)]
    if not bench.rehearsal and not all(map(is_met, rows)):
        return Verdict(MISSED)
    if reasons := [row.note for row in rows if not row.figures]:
        return Verdict(NOT_RUN if len(reasons) == len(rows) else INCOMPLETE, "; ".join(reasons))
    return Verdict(PASSED)


def _read(found: Path) -> Iterator[Row | Verdict]:
    # A part that is killed may leave half of its last item.
    with found.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(file)


def _keep(worker: Any, log: Path, seconds: float, check: Connection) -> None:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = open(output, "w", buffering=1)  # noqa: SIM115
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        print("This kernel lets no process adopt orphans, so a daemon may outlive this part.")
    deadline = time.monotonic() + seconds
    worker.start()
    while worker.is_alive() and time.monotonic() < deadline and not check.poll(0.05):
        _reap_orphans(worker.pid)
    ending = None
    if worker.is_alive():
        ending = Verdict(LATE, f"ended after {seconds:.0f} s")
        os.kill(worker.pid, signal.SIGUSR1)
        time.sleep(0.2)  # For it to print where it is.
    elif worker.exitcode:
        ending = Verdict(FAILED, f"exit status {worker.exitcode}")
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    while children := _children():
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)
    with contextlib.suppress(ConnectionError):
        check.send(ending)


def _reap_orphans(worker: int) -> None:
    """As init would: a test may be waiting for one to vanish."""
    ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
    while (child := os.waitid(os.P_ALL, 0, ended)) and child.si_pid != worker:
        os.waitpid(child.si_pid, 0)


def _children() -> list[int]:
    children = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if int(fields[1]) == os.getpid():
                children.append(int(pid))
    return children


def _work(part: Part, bench: Bench, found: Path) -> None:
    os.setpgrp()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    # Its servers and trainers share these imports. So a part that starts any must not touch CUDA
    # itself, nor import diffusers or transformers, which do.
    processes.CONTEXT = _FORK
    with found.open("wb", buffering=0) as file:
        for item in part.work(bench):
            file.write(pickle.dumps(item))
