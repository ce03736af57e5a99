"""Which GPU is used, if any: by the product, and by these tests."""

import logging.handlers
import os
from pathlib import Path

import pytest
import torch
from conftest import gpus_hidden
from optional import OPTIONAL
from processes import ROOT
from sources import Numbers, indices

from gensocket import Consumer, Server
from gensocket._base.errors import UsageError
from gensocket._memory import runtime
from gensocket._memory.probe import usable_gpus
from gensocket._train.job import choose_device


class Placed(Numbers):
    """Notes the device that it is given, and the GPU that plain `cuda` means in its thread."""

    def setup(self, device, seed):
        self.given, self.current = str(device), runtime.chosen_index()


def list_a_gpu(library, refuse="", needs="13.0", major="8"):
    """NVML lists one GPU, and new processes get the simulated driver. Returns the log."""
    os.environ.update(LD_LIBRARY_PATH=str(Path(library).parent), FAKE_CUDA_REFUSE=refuse)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Now `is_available` believes NVML too.
    os.environ["FAKE_CUDA_MAJOR"] = major
    torch.version.cuda = needs
    torch._C._cuda_getArchFlags = lambda: "sm_75 sm_80 sm_90a compute_120"
    torch.cuda._device_count_nvml = lambda: 1
    torch._C._cuda_getDeviceCount = torch._C._cuda_init = None  # Either would spoil later forks.
    logging.getLogger("gensocket").addHandler(log := logging.handlers.BufferingHandler(100))
    return log.buffer


def count(library, major):
    log = list_a_gpu(library, major=major)
    return usable_gpus(), runtime.any_gpu(), len(log)


@pytest.mark.parametrize("major", ["8", "9", "13"])
def test_gpus_are_counted_by_the_driver_in_another_process(processes, library, major):
    assert processes.call(count, library, major).receive() == (2, True, 0)


def with_a_broken_driver(library, **fault):
    log = list_a_gpu(library, **fault)
    with Server(source := Placed(16, shuffle=False)), Consumer() as loader:
        assert indices(loader) == list(range(16))
    with pytest.raises(UsageError, match="needs a GPU"):
        Server(source, device="cuda")
    said = [record.getMessage() for record in log if record.levelno >= logging.WARNING]
    return source.given, str(choose_device("auto", 0)), said


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"refuse": "cuInit"}, "error 801"),
        ({"needs": "14.1"}, "CUDA 13, and torch needs 14"),
        ({"major": "7"}, "the GPU is sm_70"),
        ({"major": "10"}, "the GPU is sm_100"),
    ],
)
def test_a_gpu_that_cannot_start_means_the_cpu_and_one_warning(processes, library, fault, reason):
    served, trained, (said,) = processes.call(with_a_broken_driver, library, **fault).receive()
    assert served == trained == "cpu" and reason in said


def on_the_second_gpu(machine, device):
    machine.enter()
    runtime.select(1)
    with Server(source := Placed(16), device=device), Consumer(device="cuda") as loader:
        homes = {runtime.index_of(batch["data"]) for batch in loader}
    return source.given, source.current, homes


@pytest.mark.parametrize(
    ("device", "given", "current"),
    [(None, "cuda:1", 1), ("cuda", "cuda:1", 1), ("cpu", "cpu", 1), ("cuda:0", "cuda:0", 0)],
)
def test_plain_cuda_is_the_callers_gpu(processes, gpu_machine, device, given, current):
    if gpu_machine.kind == "cuda" and usable_gpus() < 2:
        pytest.skip("needs two GPUs")
    assert processes.call(on_the_second_gpu, gpu_machine, device).receive() == (given, current, {1})


def test_an_unmarked_test_sees_no_gpu(processes, monkeypatch):
    assert processes.call(os.getenv, "CUDA_VISIBLE_DEVICES").receive() == ""
    answers = {"init": None, "is_initialized": True, "is_available": True, "device_count": 1}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    with gpus_hidden(has_gpu=True):
        assert not (runtime.any_gpu() or runtime.uuids() or torch.cuda.is_available())
    assert runtime.any_gpu()


def test_the_cuda_tests_reach_their_end_offline_with_no_optional_package(processes, tmp_path):
    script = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({OPTIONAL}))\n"
        "sys.exit(pytest.main(['-m', 'cuda', '-q', '-p', 'no:cacheprovider']))"
    )
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    output = processes.command("-c", script, cwd=ROOT, env=env).succeeds(240)
    assert "no GPU" in output and "needs nbformat" in output
