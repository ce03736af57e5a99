"""`python -m gensocket.doctor`: versions, devices, and a checked round trip on each transport."""

import argparse
import multiprocessing
import os
import platform
import shutil
import signal
import sys
from collections.abc import Iterator
from importlib import metadata

import torch

import gensocket
from gensocket._base import startup
from gensocket._base.signals import handlers_restored
from gensocket._cli.terminal import table
from gensocket._memory import runtime
from gensocket._memory.shm import available_bytes
from gensocket._wire.address import stream_dir
from gensocket.status import streams

__all__: list[str] = []

_PACKAGES = ("gensocket", "torch", "pyzmq", "msgspec", "hydra-core", "diffusers", "cuda-bindings")
_BATCHES = 24
_TIMEOUT = 120


def _batch(number: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(number)
    return torch.randint(256, (16, 2**16), dtype=torch.uint8, generator=generator)


def _serve(name: str, device: str) -> None:
    gensocket.serve(map(_batch, range(_BATCHES)), name, device=device, slots=2)


def _round_trip(served_on: str, read_on: str, expected: str) -> str | None:
    """Serve from another process and compare every byte. Returns what went wrong, if anything."""
    name = f"doctor-{os.getpid()}"
    context = multiprocessing.get_context("spawn")
    server = context.Process(target=_serve, args=(name, served_on), daemon=True)
    with handlers_restored([signal.SIGINT]):  # It inherits this, and leaves Ctrl-C to us.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        server.start()
    try:
        with gensocket.Consumer(name, device=read_on, connect_timeout=_TIMEOUT) as loader:
            batches = []
            for batch in loader:
                batches.append(batch)
                if len(batches) == 1:
                    status = next(stream for stream in streams() if stream["name"] == name)
        if len(batches) != _BATCHES:
            return f"{len(batches)} of {_BATCHES} batches arrived"
        if not all(torch.equal(batch.cpu(), _batch(n)) for n, batch in enumerate(batches)):
            return "the bytes that arrived are not those that were sent"
        used = status["trainers"][0]["transport"]
        return None if used == expected else f"it fell back to {used}"
    except (gensocket.GensocketError, RuntimeError) as error:
        return str(error)
    finally:
        server.terminate()
        server.join(_TIMEOUT)


def _routes() -> Iterator[tuple[str, str, str]]:
    yield "cpu", "cpu", "shm"
    gpus = [f"cuda:{index}" for index in range(len(runtime.uuids()))]
    for gpu in gpus:
        yield gpu, gpu, "cuda-ipc"
    if gpus:
        yield gpus[0], "cpu", "host-copy"
        yield "cpu", gpus[0], "shm"
    if len(gpus) > 1:
        yield gpus[0], gpus[1], "cuda-ipc"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _facts() -> Iterator[list[str]]:
    yield ["python", f"{platform.python_version()} on Linux {platform.release()}"]
    for package in _PACKAGES:
        yield [package, _version(package)]
    cores, memory = len(os.sched_getaffinity(0)), available_bytes() / 2**30
    yield ["cpu", f"{cores} cores, {memory:.1f} GiB of memory free"]
    for index, uuid in enumerate(runtime.uuids()):
        yield [f"cuda:{index}", f"{runtime.name(index)} ({uuid})"]
        if runtime.is_exclusive(index):
            yield ["", "is in EXCLUSIVE_PROCESS mode: start MPS, or serve with device=cpu"]
    if os.path.isdir("/dev/shm"):
        free = shutil.disk_usage("/dev/shm").free / 2**20
        yield ["/dev/shm", f"{free:,.0f} MiB free (only DataLoader workers use it)"]
    yield ["streams", str(stream_dir())]


def _main() -> int:
    argparse.ArgumentParser(
        "python -m gensocket.doctor",
        description="Show versions and devices, and send batches between two processes on each "
        "transport. Exits with 1 if any fails.",
    ).parse_args()
    try:
        print(table(list(_facts())), end="\n\n", flush=True)
    except gensocket.GensocketError as error:
        sys.exit(f"error: {error}")
    failures = 0
    for served_on, read_on, transport in _routes():
        problem = _round_trip(served_on, read_on, transport)
        failures += problem is not None
        outcome = f"FAILED: {problem}" if problem else "ok"
        print(f"{transport}, {served_on} to {read_on}: {outcome}", flush=True)
    if not runtime.uuids():
        print("cuda-ipc: not tried, since torch sees no GPU")
    return min(failures, 1)


if __name__ == "__main__":
    try:
        startup.finish()
        sys.exit(_main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
