"""Producers for shared streams, which leave a trace of each start in the working directory."""

import contextlib
import os
import random
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from gensocket import Producer, Server
from gensocket.kit import Learner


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


class Mortal(torch.nn.Module):
    """Draws from every generator. `DIE` in the environment names a step or a save that kills it."""

    def __init__(self, in_channels, num_classes, width=8):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))
        self.layers = torch.nn.Sequential(
            *(torch.nn.Conv2d(in_channels, width, 3), torch.nn.BatchNorm2d(width)),
            *(torch.nn.AdaptiveMaxPool2d(1), torch.nn.Flatten(), torch.nn.Dropout()),
            torch.nn.Linear(width, num_classes),
        )

    def forward(self, images):
        self.steps += self.training
        if os.environ.get("DIE") == f"step {self.steps}":
            os.kill(os.getpid(), 9)
        return self.layers(images + random.random() * np.random.rand() * torch.rand(()))

    def get_extra_state(self):
        return Fatal() if os.environ.get("DIE") == f"save {self.steps}" else 0

    def set_extra_state(self, state):
        pass


class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), 9)


class Steered(Traced):
    """Notes in `steered` each batch's process, publisher and version, and its learner's size."""

    def __init__(self, learner, max_staleness=None):
        super().__init__()
        self.learner = Learner(learner, max_staleness) if learner else None

    def make(self, indices, epoch):
        batch = super().make(indices, epoch)
        if not self.learner:
            return batch
        size = sum(weight.numel() for weight in self.learner.latest().parameters())
        batch = self.learner.stamp(batch)
        with open("steered", "a") as trace:
            print(
                os.getpid(), *(int(batch[k][0]) for k in ("publisher", "version")), size, file=trace
            )
        return batch


def digits(split="train", ignores=False, channels=1, named=False):
    random = torch.Generator().manual_seed(0 if ignores else len(split))
    images = torch.rand(40, channels, 4, 4, generator=random)
    pairs = torch.utils.data.TensorDataset(images, torch.arange(40) % 2)
    return [{"image": image, "label": label} for image, label in pairs] if named else pairs


@contextlib.contextmanager
def producers_in_threads():
    """For `gensocket.train`'s jobs in this process. One of their own would import torch again."""
    servers = {}

    def serve(config, seed, device, slots, late_join):
        if (key := repr((config, seed))) not in servers:
            producer, servers[key] = build(config, "producer"), f"job-{len(servers)}"
            stack.enter_context(Server(producer, servers[key], seed=seed, slots=slots))
        return servers[key]

    from gensocket._cli.hydra_app import build

    with contextlib.ExitStack() as stack, mock.patch("gensocket._train.data.StreamConfig", serve):
        yield


def stop_shared_streams():
    """End the test's shared producers, which would otherwise outlive it by 10 s."""
    from gensocket.status import streams

    for status in streams():
        if status.get("pid") not in (None, os.getpid()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(status["pid"], signal.SIGKILL)
