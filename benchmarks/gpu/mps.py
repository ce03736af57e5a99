"""A private daemon of NVIDIA's Multi-Process Service, which lets processes overlap on a GPU."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

CONTROL = "nvidia-cuda-mps-control"


@contextlib.contextmanager
def daemon(folder: Path) -> Iterator[bool]:
    """Gives whether it started. Its only clients are those that start CUDA in this block."""
    folder.mkdir()
    private = {"CUDA_MPS_PIPE_DIRECTORY": str(folder), "CUDA_MPS_LOG_DIRECTORY": str(folder)}
    with mock.patch.dict(os.environ, private):
        is_up = subprocess.run([CONTROL, "-d"]).returncode == 0
        try:
            # Clients see the daemon's GPUs, numbered afresh.
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
            yield is_up
        finally:
            if is_up:
                _ask("quit -t 2")
            for log in sorted(folder.glob("*.log")):
                print(log.read_text(errors="replace"))


def was_used() -> bool:
    """CUDA silently does without MPS if it cannot connect. A server starts with a first client."""
    return any(map(str.isdigit, _ask("get_server_list").splitlines()))


def _ask(command: str) -> str:
    return subprocess.run([CONTROL], input=f"{command}\n", stdout=subprocess.PIPE, text=True).stdout
