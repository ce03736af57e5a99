"""The soak of `share` and `reconnect` notices faults. tests/stream covers what it does to runs."""

import signal
import subprocess
import time

import pytest

from benchmarks.soak import Stopped
from benchmarks.soak_processes import exit_on_sigterm
from benchmarks.soak_share import ShareSoak


def _preempted_in_a_finalizer():
    def batches():
        try:
            yield
        finally:
            signal.raise_signal(signal.SIGTERM)

    exit_on_sigterm()
    next(batches())
    with pytest.raises(SystemExit):
        time.sleep(10)


def test_a_sigterm_that_lands_in_a_finalizer_still_ends_a_trainer(processes):
    assert processes.call(_preempted_in_a_finalizer).wait() == 0


def test_a_process_or_socket_that_stays_is_a_fault(tmp_path):
    (tmp_path / "streams").mkdir()
    with pytest.raises(Stopped) as fault, ShareSoak(0, 0.1, tmp_path).leaving_nothing():
        (tmp_path / "streams/train.door").touch()
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    child.communicate()
    assert "train.door" in str(fault.value) and f"pid={child.pid}" in str(fault.value)
