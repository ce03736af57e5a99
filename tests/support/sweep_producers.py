"""Producers for shared streams, which leave a trace of each start in the working directory."""

import contextlib
import os
import signal
from pathlib import Path

import torch

from gensocket import Producer


def starts(folder):
    """The pid of each producer that has been built in `folder`."""
    trace = Path(folder, "starts")
    return [int(pid) for pid in trace.read_text().split()] if trace.exists() else []


class Traced(Producer):
    """Endless. A bright picture has label 1."""

    batch_size = 8

    def __init__(self, fail=None, extra=None):
        with open("starts", "a") as trace:
            print(os.getpid(), file=trace)
        self._fail, self._extra = fail, extra
        self._reach("__init__")

    def setup(self, device, seed):
        self._reach("setup")

    def make(self, indices, epoch):
        index = torch.tensor(indices)
        image = (index % 2)[:, None, None, None] + index[:, None, None, None].sin() * torch.eye(4)
        return {"image": image, "label": index % 2, "index": index}

    def info(self):
        threads = os.environ.get("MKL_NUM_THREADS")
        launcher = sorted({"RANK", "LOCAL_RANK", "WORLD_SIZE", "OMP_NUM_THREADS"} & set(os.environ))
        facts = {"pid": os.getpid(), "threads": threads, "launcher": launcher}
        return {"classes": ["dark", "bright"], **facts}

    def _reach(self, stage):
        if self._fail == f"raise in {stage}":
            raise OSError("the weights are missing")
        if self._fail == f"die in {stage}":
            print("out of memory", flush=True)
            os._exit(9)


class Fragile(torch.nn.Module):
    """A model that meets its `fate` on its third step."""

    def __init__(self, fate, in_channels=1):
        super().__init__()
        self.linear, self.fate, self.steps = torch.nn.Linear(16, 2), fate, 0

    def forward(self, images):
        self.steps += 1
        if self.steps == 3 and self.fate == "raise":
            raise ArithmeticError("a bad \x1b[31mstep")
        if self.steps == 3 and self.fate == "kill":
            os.kill(os.getpid(), 9)
        return self.linear(images.flatten(1))


def stop_shared_streams():
    """End the test's shared producers, which would otherwise outlive it by 10 s."""
    from gensocket.status import streams

    for status in streams():
        if status.get("pid") not in (None, os.getpid()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(status["pid"], signal.SIGKILL)
