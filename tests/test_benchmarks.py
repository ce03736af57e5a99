"""The short form of the soak, and the tables that benchmarks write. Nothing here is timed."""

from support import ROOT

from benchmarks import report
from benchmarks.__main__ import NAMES
from benchmarks.harness import Row


def test_a_short_soak(processes):
    output = processes.command("-m", "benchmarks.soak", "--seconds=8", cwd=ROOT).succeeds(280)
    assert output.endswith("\n0 faults\n") and "kills: 0\n" not in output


def test_a_table_tells_met_from_missed_and_not_run():
    figures = {"ours": [5.0, 7.0, 30.0], "theirs": [2.0]}
    rows = [Row("a", "u", figures, "theirs", at_least=n) for n in (3, 4)]
    lines = report.table([*rows, Row("b", "u", against="theirs", at_least=2)]).splitlines()[2:]
    assert "ours: 7 (5–30)" in lines[0] and "**3.5** | ≥ 3: met" in lines[0]
    assert "**missed**" in lines[1] and "**not run**" in lines[2] and "met" not in lines[2]


def test_every_benchmark_has_its_place_in_the_docs():
    page = report.PAGE.read_text()
    for name in NAMES:
        page = report.replace_section(page, name, "FIGURES")
    assert page.count("FIGURES") == len(NAMES)
