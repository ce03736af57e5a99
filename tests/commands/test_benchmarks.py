"""The short form of the soak, and the tables that benchmarks write. Nothing here is timed."""

import os
import signal

import pytest
from processes import ROOT, eventually, is_running, parent

from benchmarks import report, turns
from benchmarks.__main__ import NAMES
from benchmarks.harness import Row
from benchmarks.processes import running
from benchmarks.soak_processes import check_pass


def test_a_short_soak(processes):
    output = processes.command("-m", "benchmarks.soak", "--seconds=8", cwd=ROOT).succeeds(280)
    assert output.endswith("\n0 faults\n") and "servers' SIGTERMs: 4\n" in output


@pytest.mark.parametrize("ranks", [[[[0, 1]], [[1, 2]]], [[[0, 1]], [[2], [3]]], [[[0]], [[1]]]])
def test_the_soak_notices_repeats_unequal_steps_and_losses(ranks):
    with pytest.raises(AssertionError):
        check_pass(ranks, whole=ranks == [[[0]], [[1]]])


def test_a_table_tells_met_from_missed_and_not_run():
    figures = {"ours": [5.0, 7.0, 30.0], "theirs": [1.0, 2.0, 10.0]}
    rows = [Row("a", "u", figures, "theirs", at_least=n) for n in (3, 4)]
    lines = report.table([*rows, Row("b", "u", against="theirs", at_least=2)]).splitlines()[2:]
    assert "ours: 7 (5–30)" in lines[0] and "**3.5** (3–5) | ≥ 3: met" in lines[0]
    assert "**missed**" in lines[1] and "**not run**" in lines[2] and "met" not in lines[2]


def test_a_rate_counts_only_the_contenders_own_turns():
    starts, lengths = [10.0, 20.0, 30.0], [1.0, 1.0, 1.0]
    warm_up, unused = [1.0, 2.0], [0.0] * 3
    log = [start + (step + 0.5) / 4 for start in starts for step in range(4)]
    assert turns._rate(warm_up + log + unused, starts, lengths) == pytest.approx(4)


def test_a_contender_that_fails_is_an_error_and_not_a_figure():
    with pytest.raises(RuntimeError, match="has exited"):
        turns.take_turns({"broken": turns.Contender(int)}, seconds=1, warm_up=1)


def suspend_a_contender():
    with running(signal.pause) as contender:
        eventually(lambda: os.getpgid(contender.pid) == contender.pid, "its own process group")
        contender.suspend()
        parent().send(contender.pid)
        parent().receive()


def test_a_killed_benchmark_leaves_no_suspended_process(processes):
    benchmark = processes.call(suspend_a_contender)
    contender = benchmark.receive()
    benchmark.signal(signal.SIGKILL)
    eventually(lambda: not is_running(contender), "the contender to end")


def test_every_benchmark_has_its_place_in_the_docs():
    page = report.PAGE.read_text()
    for name in NAMES:
        page = report.replace_section(page, name, "FIGURES")
    assert page.count("FIGURES") == len(NAMES)
