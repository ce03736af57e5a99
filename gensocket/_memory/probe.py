"""Counting the GPUs that CUDA can start, without starting it here.

NVML lists GPUs that torch cannot use, as when they or their driver are too old. Only starting
CUDA tells, and a process that has done so cannot fork children that use it. So another one tries.
"""

import ctypes
import functools
import logging
import os
import subprocess
import sys

import torch

log = logging.getLogger("gensocket")
_TIMEOUT = 120

# It asks the driver itself, since importing torch would take seconds.
_SCRIPT = """
import ctypes, re, sys
driver, version, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
status = (
    driver.cuInit(0)
    or driver.cuDriverGetVersion(ctypes.byref(version))
    or driver.cuDeviceGetCount(ctypes.byref(count))
)
if status:
    sys.exit(f"the driver gave error {status}")
if version.value // 1000 < int(sys.argv[1]):
    sys.exit(f"the driver is for CUDA {version.value // 1000}, and torch needs {sys.argv[1]}")
builds = [re.match(r"(sm|compute)_(\\d+)", flag).groups() for flag in sys.argv[2].split()]
for index in range(count.value):
    gpu, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(gpu), index)
    driver.cuDeviceGetAttribute(ctypes.byref(major), 75, gpu)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, gpu)
    has = 10 * major.value + minor.value
    # Machine code runs within its major version, and PTX on anything newer.
    if not any(
        int(built) <= has and (kind == "compute" or int(built) // 10 == major.value)
        for kind, built in builds
    ):
        if index == 0:
            sys.exit(f"the GPU is sm_{has}, and this torch was built for {sys.argv[2]}")
        count.value = index  # The driver lists the fastest first.
        break
print(count.value)
"""


def usable_gpus() -> int:
    if torch.version.cuda is None or torch.cuda.is_initialized():
        return torch.cuda.device_count()
    # Where NVML cannot tell, this is negative, and `device_count` would start CUDA.
    listed = torch.cuda._device_count_nvml()
    if listed == 0 or (listed < 0 and not _has_driver()):
        return 0
    return _ask_a_child(torch.version.cuda, os.environ.get("CUDA_VISIBLE_DEVICES"))


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@functools.cache
def _ask_a_child(version: str, visible: str | None) -> int:
    """The child inherits `visible`, which is an argument so that each value has its own answer."""
    builds = torch._C._cuda_getArchFlags() or ""  # `get_arch_list` would start CUDA.
    command = [sys.executable, "-I", "-S", "-c", _SCRIPT, version.partition(".")[0], builds]
    try:
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        reason = f"the driver gave no answer in {_TIMEOUT} s"
    else:
        if child.returncode == 0 and child.stdout:
            return int(child.stdout.split()[-1])
        reason = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
    log.warning(
        "CUDA cannot start (%s), so no GPU is used. Check the driver with nvidia-smi, "
        "install a torch that suits both, or set CUDA_VISIBLE_DEVICES to nothing.",
        reason,
    )
    return 0
