"""Running a job in a process of its own.

When a worker dies, joblib kills the others. A job that is forked from its worker can run out of
memory or crash in native code at no cost to them, and it frees its GPU as it ends.
"""

import ctypes
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from typing import Any

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def isolated(job: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What `job` returns in a forked child, or `{"error": ...}` if that child dies."""
    _flush()
    with tempfile.TemporaryFile("w+") as answer:
        if (pid := os.fork()) == 0:
            code = 1
            try:
                die_with_parent()
                json.dump(job(), answer)
                answer.flush()
                code = 0
            finally:
                _flush()
                os._exit(code)
        try:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        answer.seek(0)
        if code == 0 and (text := answer.read()):
            return json.loads(text)
    how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"
    return {"error": f"Its process {how}."}


def _flush() -> None:
    for output in (sys.stdout, sys.stderr):
        try:
            output.flush()
        except OSError:  # A closed pipe must not let the child run on in its parent's code.
            continue
