"""The parts that pass or fail: the doctor and the tests."""

import collections
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.gpu.parts import FAILED, INCOMPLETE, NOT_RUN, PASSED, Bench, Verdict

ROOT = Path(__file__).resolve().parents[2]


def doctor(bench: Bench) -> Iterator[Verdict]:
    code = subprocess.run([sys.executable, "-m", "gensocket.doctor"]).returncode
    yield Verdict(FAILED, f"exit status {code}") if code else Verdict(PASSED)


def first_tests(bench: Bench) -> Iterator[Verdict]:
    markers = "first and not cuda" if bench.rehearsal else "first and cuda"
    yield pytest_verdict(bench, markers, _files_with(b"mark.first"), seconds_each=45)


def other_tests(bench: Bench) -> Iterator[Verdict]:
    markers = "cuda and not first and not compiles"
    yield pytest_verdict(bench, markers, _files_with(b"cuda", b"machine"), seconds_each=45)


def compile_tests(bench: Bench) -> Iterator[Verdict]:
    yield pytest_verdict(bench, "compiles", _files_with(b"mark.compiles"), seconds_each=120)


def _files_with(*words: bytes) -> list[Path]:
    """Collecting the other files would import every framework first."""
    files = sorted(ROOT.glob("tests/*/test_*.py"))
    return [path for path in files if any(word in path.read_bytes() for word in words)]


def pytest_verdict(bench: Bench, markers: str, paths: list[Path], seconds_each: int) -> Verdict:
    """Run pytest in this process. It exits with 0 when it skips everything, so count too."""
    import pytest

    os.chdir(ROOT)
    os.environ.pop("PYTEST_ADDOPTS", None)
    tally = _Tally()
    options = ["-m", markers, "-v", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
    options += ["--continue-on-collection-errors", f"--basetemp={bench.scratch / 'tests'}"]
    options += ["-W", "ignore::pytest.PytestAssertRewriteWarning"]  # We imported its plugins first.
    if not bench.rehearsal:
        options += ["-o", f"timeout={seconds_each}"]  # Without pytest-timeout, only a warning.
    code = pytest.main([*options, *map(str, paths)], plugins=[tally])
    counts = tally.counts
    detail = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    if code != pytest.ExitCode.OK:
        return Verdict(FAILED, detail or f"pytest's exit status was {int(code)}")
    if not counts["passed"]:
        return Verdict(NOT_RUN, detail)
    return Verdict(INCOMPLETE if counts["skipped"] else PASSED, detail)


class _Tally:
    """A pytest plugin."""

    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()

    def pytest_configure(self, config: Any) -> None:
        config.addinivalue_line("markers", "timeout: known even without pytest-timeout")

    def pytest_collectreport(self, report: Any) -> None:
        # A file that skips itself counts only if that hides a test of a GPU.
        if report.failed or (report.skipped and b"mark.cuda" in _source(report)):
            self.counts[report.outcome] += 1

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if report.failed:  # Now, since time may run out before pytest's own summary.
            print(f"\n{report.longreprtext}", flush=True)


def _source(report: Any) -> bytes:
    path = ROOT / report.fspath
    return path.read_bytes() if path.is_file() else b""
