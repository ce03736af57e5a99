"""The hardware, the driver and the versions."""

import platform
import shutil
import subprocess
from collections.abc import Iterator
from importlib import metadata

import torch

from benchmarks.gpu.parts import NOT_RUN, PASSED, Bench, Verdict
from benchmarks.gpu.suites import ROOT
from benchmarks.report import hardware

_PACKAGES = ("gensocket", "cuda-bindings", "diffusers", "transformers", "tensorsocket", "pytest")
_QUERY = "name,driver_version,compute_mode,mig.mode.current,memory.total,memory.used"


def describe(bench: Bench) -> Iterator[Verdict]:
    """A part, because it starts CUDA, which the check's own process never may."""
    if not bench.rehearsal and not torch.cuda.is_available():
        yield Verdict(NOT_RUN, f"torch {torch.__version__} sees no GPU")
        return
    print(hardware())
    print(f"Python {platform.python_version()}, Linux {platform.release()}")
    print(", ".join(f"{package} {_version(package)}" for package in _PACKAGES))
    if (ROOT / ".git").exists():
        _show("git", "-C", str(ROOT), "log", "-1", "--format=commit %h")
    if not bench.rehearsal:
        print(f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}")
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            memory = f"{gpu.total_memory / 2**30:.0f} GiB"
            print(f"cuda:{index}: {gpu.name}, {memory}, capability {gpu.major}.{gpu.minor}")
        _show("nvidia-smi", f"--query-gpu={_QUERY}", "--format=csv")
    yield Verdict(PASSED)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _show(*command: str) -> None:
    if shutil.which(command[0]):
        subprocess.run(command)
    else:
        print(f"{command[0]}: not found")
