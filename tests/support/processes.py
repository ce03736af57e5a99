"""Real processes for tests, with a deadline on every wait.

`processes.call(function, ...)` runs a module-level function in a new process, forked from a
server that has already imported torch, so it starts in milliseconds. `processes.command(...)`
runs a real `python` command line. With `warm=True`, as `processes.serve` has, it is forked too:
see `warm.py`. A test of how a command starts needs a new interpreter.
"""

import contextlib
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
from warm import Process as WarmProcess

DEADLINE = 120
ROOT = Path(__file__).parents[2]

_forkserver = multiprocessing.get_context("forkserver")
_forkserver.set_forkserver_preload(["torch", "gensocket", "pytest"])


def eventually(condition, what="the condition", deadline=DEADLINE):
    """Poll until `condition()` is true, and return its value."""
    end = time.monotonic() + deadline
    while not (value := condition()):
        assert time.monotonic() < end, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value


class Channel:
    """One end of a pipe between a test and a child. Tensors go by value."""

    def __init__(self, connection):
        self._connection = connection

    def send(self, value=None):
        self._connection.send_bytes(pickle.dumps(("value", value)))

    def receive(self, deadline=DEADLINE):
        assert self._connection.poll(deadline), "the other process said nothing in time"
        kind, value = pickle.loads(self._connection.recv_bytes())
        if kind == "error":
            raise value[0] from RuntimeError(f"in the child:\n{value[1]}")
        return value


_parent = None


def parent():
    """In a child: the channel to the test."""
    return _parent


def _run(connection, environment, payload):
    global _parent
    os.setpgrp()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    _parent = Channel(connection)
    try:
        function, arguments, keywords = pickle.loads(payload)
        _parent.send(function(*arguments, **keywords))
    except Exception as error:
        connection.send_bytes(pickle.dumps(("error", (error, traceback.format_exc()))))


class Child(Channel):
    """`receive` gives what it sends, then what its function returns or raises."""

    def __init__(self, function, arguments, keywords):
        ours, theirs = _forkserver.Pipe()
        super().__init__(ours)
        payload = pickle.dumps((function, arguments, keywords))
        self.process = _forkserver.Process(target=_run, args=(theirs, dict(os.environ), payload))
        self.process.start()
        self.pid = self.process.pid
        theirs.close()

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self.process.kill()
        self.wait()

    def wait(self):
        self.process.join(DEADLINE)
        assert self.process.exitcode is not None, "the child did not exit"
        return self.process.exitcode


class Command:
    """`python` with some arguments. `output` is all that it has printed so far."""

    def __init__(self, arguments, log, cwd, env, warm):
        self._log = log
        env = dict(env or {})
        if "PYTHONPATH" in env and "PYTHONPATH" in os.environ:  # It may be how gensocket is found.
            env["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        env = {**os.environ, **env}
        with log.open("wb") as file:
            if warm and env.get("CUDA_VISIBLE_DEVICES") == "":
                self.process = WarmProcess(arguments, log, cwd, env)
            else:
                self.process = subprocess.Popen(
                    [sys.executable, *map(str, arguments)],
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=subprocess.STDOUT,
                    cwd=cwd,
                    env=env,
                    start_new_session=True,
                )
        self.pid = self.process.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, text, deadline=DEADLINE):
        eventually(lambda: text in self.output or self.process.poll() is not None, text, deadline)
        assert text in self.output, self.output

    def wait(self, deadline=DEADLINE):
        return self.process.wait(deadline)

    def succeeds(self, deadline=DEADLINE):
        """Wait for a clean exit, and return the output."""
        assert self.wait(deadline) == 0, self.output
        return self.output


class Processes:
    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def call(self, function, *arguments, **keywords):
        self._started.append(Child(function, arguments, keywords))
        return self._started[-1]

    def command(self, *arguments, cwd=None, env=None, warm=False):
        log = self._folder / f"command-{len(self._started)}.log"
        self._started.append(Command(arguments, log, cwd or self._folder, env, warm))
        return self._started[-1]

    def serve(self, *overrides, warm=True, **keywords):
        """`python -m gensocket`, once it has made its first batch."""
        server = self.command("-m", "gensocket", *overrides, warm=warm, **keywords)
        server.wait_for("Serving")
        return server

    def close(self):
        for started in self._started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(started.pid, signal.SIGKILL)
            started.process.kill()
            started.wait()


def c_compiler():
    if shutil.which("cc"):
        return ["cc"]
    return [sys.executable, "-m", pytest.importorskip("ziglang").__name__, "cc"]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] != b"Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
