"""`python` commands that start at once, forked from a process that has imported the slow libraries.

That process has no GPU and none of gensocket, so a command still imports and starts all of ours.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time

LIBRARIES = (
    *("torch", "torch._dynamo", "hydra", "sklearn.datasets", "torchvision"),
    *("transformers.modeling_utils", "transformers.models.auto.modeling_auto"),
    *("transformers.models.auto.tokenization_auto", "diffusers.pipelines.pipeline_utils"),
    *("diffusers.models.unets.unet_2d", "diffusers.loaders"),
)


class Process:
    """As much of `subprocess.Popen` as tests use."""

    def __init__(self, arguments, log, cwd, env):
        self.returncode = None
        self.pid = _ask([list(map(str, arguments)), str(log), os.path.abspath(cwd), env])

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(self.pid)
        return self.returncode

    def wait(self, timeout):
        end = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < end, "the command did not exit"
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    terminate = functools.partialmethod(send_signal, signal.SIGTERM)
    kill = functools.partialmethod(send_signal, signal.SIGKILL)


@functools.cache
def _parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    parent = subprocess.Popen([sys.executable, __file__], cwd="/", **pipes)
    atexit.register(parent.communicate)
    atexit.register(parent.kill)
    return parent


def _ask(request):
    print(json.dumps(request), file=_parent().stdin, flush=True)
    return json.loads(_parent().stdout.readline())


def _serve():
    """Answer a pid with its exit status, and a command with its pid. Returns in each fork."""
    with open(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)
        sys.modules["triton"] = None  # It needs a GPU, and at exit reports frozen objects as leaks.
        for library in LIBRARIES:
            with contextlib.suppress(ImportError):
                importlib.import_module(library)
        gc.freeze()
        for request in map(json.loads, sys.stdin):
            if isinstance(request, int):
                ended, status = os.waitpid(request, os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if ended else None
            elif not (answer := os.fork()):
                return request
            print(json.dumps(answer), file=answers)
    os._exit(0)


def _run(arguments, log, cwd, env):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for fd, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), fd)
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    is_module = arguments[0] == "-m"
    paths = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:1] = [cwd if is_module else os.path.dirname(os.path.abspath(arguments[0])), *paths]
    sys.orig_argv = [sys.executable, *arguments]
    if is_module:
        sys.argv = ["-m", *arguments[2:]]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _run(*_serve())
