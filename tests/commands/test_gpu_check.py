"""`python -m benchmarks.gpu`: its rehearsal, and how it copes with parts that go wrong."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
from processes import ROOT, eventually, is_running

from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu import delivery, mps, page, parts, suites, trainers
from benchmarks.gpu.parts import Bench, Part, Result, Verdict
from benchmarks.harness import Row
from benchmarks.report import is_met


def statuses(report):
    return dict(re.findall(r"^\| (\w+) \| \**([a-z ]+)\** \|.*\| \d+ \|$", report, re.MULTILINE))


@pytest.mark.timeout(600)
def test_the_rehearsal_reaches_its_end_with_no_model_and_no_network(processes, tmp_path):
    for package in ("transformers", "torchvision"):
        pytest.importorskip(package)
    path, env = tmp_path / "report.md", {"HF_HOME": str(tmp_path / "empty")}
    words = ("-m", "benchmarks.gpu", "--rehearse", f"--report={path}")
    code = processes.command(*words, cwd=ROOT, env=env).wait(560)
    report = path.read_text()
    found = statuses(report)
    assert code == 0 and list(found) == [part.name for part in gpu.PARTS], report
    assert found.pop("broadcast") in ("passed", "partly run")  # As tensorsocket is there or not.
    need_a_gpu = {name for name, status in found.items() if status != "passed"}
    assert need_a_gpu == {"host_copies", "other_tests", "sweep_mps", "compile_tests"}, report
    for contender in ("stock pipeline, float16", "NCHW", "without", "uint8", "an encoder each"):
        assert re.search(rf"{contender}: \d", report), contender
    assert "A rehearsal" in report and "≥" not in report


def row(ours, **options):
    return Row("Some work", "u/s", {"ours": [ours], "theirs": [1.0]}, "theirs", 2, **options)


def fine(bench):
    yield row(3.0)


def slow(bench):
    yield row(1.0)


def raises(bench):
    raise ValueError("the reason")


def crashes(bench):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(bench):
    yield row(5.0, note="Before the hang")
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    (bench.scratch / "pid").write_text(f"{os.getpid()} {daemon.pid}")
    (bench.scratch / "pid").rename(bench.scratch / "pids")
    signal.pause()


def check(folder, works, seconds):
    gpu._MACHINE = Part("machine", 60, lambda bench: [Verdict(parts.PASSED)])
    plan = [Part(work.__name__, 1, work) for work in works]
    plan.append(Part("lacking", 1, fine, ("no_such_package",)))
    report, deadline = folder / "report.md", time.monotonic() + seconds
    return gpu.check(plan, Bench(folder, rehearsal=False), report, "the command", deadline)


def hung(folder):
    eventually((folder / "pids").exists, "the part to hang")
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def check_briefly(folder):
    parts.limit = lambda plan, left: 3 if plan[0].work is hangs else 60
    return check(folder, [raises, crashes, hangs, slow, fine], 0)


def test_a_part_that_fails_or_hangs_stops_no_other(processes, tmp_path):
    assert processes.call(check_briefly, tmp_path).receive() == 1
    report = (tmp_path / "report.md").read_text()
    assert statuses(report) == {
        "raises": "failed",
        "crashes": "failed",
        "hangs": "out of time",
        "slow": "missed a target",
        "fine": "passed",
        "lacking": "not run",
    }
    for text in ("ValueError: the reason", "Before the hang", "in hangs", "no_such_package"):
        assert text in report
    assert not any(map(is_running, hung(tmp_path)))


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, "running"), (signal.SIGINT, "stopped")]
)
def test_an_ended_check_leaves_its_report_and_no_process(processes, tmp_path, number, status):
    child = processes.call(check, tmp_path, [fine, hangs], 300)
    pids = hung(tmp_path)
    child.signal(number)
    child.wait()
    eventually(lambda: not any(map(is_running, pids)), "the part's processes to end")
    found = statuses((tmp_path / "report.md").read_text())
    assert found == {"fine": "passed", "hangs": status, "lacking": "not run"}


@pytest.mark.parametrize("hanging", [part.name for part in gpu.PARTS])
def test_after_any_hang_the_others_have_their_time_within_nine_minutes(hanging):
    left = gpu.SECONDS - 15  # Imports, and describing the machine.
    for place, part in enumerate(gpu.PARTS):
        seconds = parts.limit(gpu.PARTS[place:], left)
        assert part.seconds <= seconds <= left
        left -= seconds if part.name == hanging else 0.6 * part.seconds
    assert gpu.SECONDS + parts.GRACE < 9 * 60


@pytest.mark.parametrize(
    ("status", "on_a_gpu", "rehearsed"),
    [(parts.PASSED, 0, 0), (parts.NOT_RUN, 3, 0), (parts.INCOMPLETE, 3, 0), (parts.LATE, 1, 1)],
)
def test_the_exit_status(status, on_a_gpu, rehearsed):
    results = [Result(parts.PASSED), Result(status)]
    assert [gpu.exit_status(results, rehearsal) for rehearsal in (0, 1)] == [on_a_gpu, rehearsed]


def test_with_no_gpu_it_says_so_and_keeps_the_last_report(processes, tmp_path):
    (path := tmp_path / "report.md").write_text("earlier")
    assert processes.call(gpu.main, [f"--report={path}"]).receive() == 2
    assert path.read_text() == "earlier"


@pytest.mark.parametrize(
    ("word", "message"), [("difusion", "no part named difusion"), ("--report=.", "cannot write")]
)
def test_bad_arguments(capsys, monkeypatch, tmp_path, word, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        gpu.main([word])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("bodies", "verdict"),
    [
        (["pass"], Verdict(parts.PASSED, "1 passed")),
        (["pass", "pytest.skip()"], Verdict(parts.INCOMPLETE, "1 passed, 1 skipped")),
        (["pytest.skip()"], Verdict(parts.NOT_RUN, "1 skipped")),
        (["1 / 0", "pass"], Verdict(parts.FAILED, "1 failed, 1 passed")),
        ([], Verdict(parts.FAILED, "pytest's exit status was 5")),
    ],
)
def test_skipped_tests_are_not_a_pass(processes, tmp_path, bodies, verdict):
    tests = [f"def test_{number}(): {body}" for number, body in enumerate(bodies)]
    (path := tmp_path / "test_some.py").write_text("\n".join(["import pytest", *tests]))
    child = processes.call(suites.pytest_verdict, Bench(tmp_path, False), "", [path], 60)
    assert child.receive() == verdict


def test_one_host_copy_misses_the_target_and_an_empty_profile_proves_nothing():
    within, down = "Memcpy DtoD (Device -> Device)", "Memcpy DtoH (Device -> Pinned)"
    clean, dirty, empty = (
        delivery.copies_row((1,), events) for events in ([within], [within, down], ["aten::copy_"])
    )
    assert clean.figures and is_met(clean) and not is_met(dirty) and not empty.figures


@pytest.mark.parametrize(
    ("start", "servers", "detail"),
    [(0, "123", None), (0, "", "no process connected"), (1, "", "would not start")],
)
def test_a_row_counts_as_under_mps_only_if_it_was(monkeypatch, tmp_path, start, servers, detail):
    (control := tmp_path / mps.CONTROL).write_text(
        f'#!/bin/sh\n[ "$1" = -d ] && exit {start}\n'
        f'cat >> "$CUDA_MPS_PIPE_DIRECTORY/asked"\necho {servers}\n'
    )
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(trainers, "_sweep", lambda *_: os.environ["CUDA_MPS_PIPE_DIRECTORY"])
    (found,) = trainers.with_mps(Bench(tmp_path, rehearsal=False))
    if detail:
        assert found.status == parts.NOT_RUN and detail in found.detail
    else:
        assert found == str(tmp_path / "mps")
    assert start or "quit" in (tmp_path / "mps/asked").read_text()


def test_a_parts_output_stays_text():
    report = page.render("c", "m", {"a": Result(parts.PASSED, output="```\n\x1b[2J")}, False)
    assert report.endswith("````text\n```\n\\x1b[2J\n````\n")


WATCH_FORKS = """
import os, torch
asked, count = [], getattr(torch._C, "_cuda_getDeviceCount", None)
torch._C._cuda_getDeviceCount = lambda: asked.append(1) or count()
os.register_at_fork(before=lambda: os.write(1, b"forked late " if asked else b"forked in time "))
"""
SWEEP = """
from benchmarks import sweep

def job(*arguments):
    return {"accuracy": 1, "samples": 1, "began": 0, "ended": 1}

if __name__ == "__main__":
    import os
    import benchmarks.gpu.__main__
    from benchmarks.gpu import models

    os.fork() or os._exit(0)  # As the GPU check does by now.
    sweep.job = job
    sweep.compare("work", sweep.Sweep([], sweep.DIMMING), "cuda:0", 3, 1)
"""


def test_jobs_are_forked_before_anything_starts_cuda(processes, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WATCH_FORKS)
    (tmp_path / "main.py").write_text(SWEEP)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT), *filter(None, sys.path)])}
    output = processes.command("main.py", env=env).succeeds()
    assert output.count("forked in time") >= 5 and "forked late" not in output, output
