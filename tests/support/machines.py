"""A server and a trainer that run alike on shared memory, a simulated GPU and a real one."""

import collections
import contextlib
import ctypes
import gc
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import simulated_gpu
import torch
from processes import parent
from sources import Numbers, indices, status, take

import gensocket
from gensocket import Consumer
from gensocket._memory import runtime
from gensocket._memory.copy import Copier
from gensocket._memory.cuda import finish_with_blocks

SIZE, BATCHES = 96, 12
WHOLE = list(range(SIZE))
# In GPU cycles. A reader without its wait tears a batch only if the writer overtakes it.
WRITER_DELAY, READER_DELAY = 50_000_000, 300_000_000


@dataclass
class Machine:
    """What a child process runs on."""

    kind: str
    library: str | None = None

    @property
    def gpu(self):
        return None if self.kind == "shm" else 0

    @property
    def transport(self):
        return "shm" if self.kind == "shm" else "cuda-ipc"

    @property
    def wide(self):
        """A row width at which a slot stands out from whatever else a GPU allocates."""
        return 2**21 if self.kind == "cuda" else 16

    def enter(self, visible=("gpu-a", "gpu-b"), late=False):
        """From now on `counts` is kept. With `late`, a real GPU dawdles before each copy."""
        if self.kind == "simulated":
            self.simulated = simulated_gpu.install(self.library, visible)
        elif not visible:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self.counts = counts = collections.Counter()
        stream = simulated_gpu.Stream if self.kind == "simulated" else torch.cuda.Stream
        queue_copy, empty_pinned, wait = (
            runtime.queue_copy,
            runtime.empty_pinned,
            stream.synchronize,
        )

        def counted_copy(target, source, streams):
            for tensor in (target, source):
                if runtime.index_of(tensor) is None:
                    counts["transfers"] += 1
                    counts["blocking"] += not (runtime.is_pinned(tensor) and tensor.is_contiguous())
            if late and self.kind == "cuda":
                with torch.cuda.stream(streams[0]):
                    torch.cuda._sleep(READER_DELAY // 2)  # A batch has two tensors.
            queue_copy(target, source, streams)

        def counted_wait(self):
            counts["waits"] += sys._getframe(1).f_code is not finish_with_blocks.__code__
            wait(self)

        runtime.queue_copy = counted_copy
        runtime.empty_pinned = lambda *layout: counts.update(["staged"]) or empty_pinned(*layout)
        stream.synchronize = counted_wait

    def place(self, tensor):
        """Put a tensor on the device, late."""
        if self.kind == "simulated":
            return self.simulated.upload(tensor, 0)
        if self.kind == "cuda":
            tensor = tensor.cuda()
            target = torch.zeros_like(tensor)
            torch.cuda._sleep(WRITER_DELAY)
            return target.copy_(tensor)
        return tensor

    def driver_count(self, name):
        return ctypes.c_int.in_dll(self.simulated.driver, f"fake_{name}").value

    def shared_bytes(self):
        """The memory that blocks hold. A real GPU tells only its total outside torch."""
        if self.kind == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info()
            return total - free - torch.cuda.memory_reserved()
        names, held = ("memfd:gensocket", "memfd:fake-gpu"), 0
        for line in Path("/proc/self/maps").read_text().splitlines():
            if any(name in line for name in names):
                start, end = line.split()[0].split("-")
                held += int(end, 16) - int(start, 16)
        for fd in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if any(name in os.readlink(fd) for name in names):
                    held += fd.stat().st_size
        return held


class OnDevice(Numbers):
    """`data` is made on the device, and `index` on the host."""

    def __init__(self, machine, width=16):
        super().__init__(SIZE, shuffle=False, width=width)
        self.machine = machine

    def make(self, indices, epoch):
        batch = super().make(indices, epoch)
        return batch | {"data": self.machine.place(batch["data"])}


class OnHost(Numbers):
    """Every batch is made in the memory of the last."""

    def __init__(self):
        super().__init__(SIZE, shuffle=False)
        self.batch = super().make(WHOLE[:8], 0)

    def make(self, indices, epoch):
        fresh = super().make(indices, epoch)
        return {key: value.copy_(fresh[key]) for key, value in self.batch.items()}


def on_host(batch):
    return {key: value.cpu() for key, value in batch.items()}


def serve(machine, on_device=True, env=(), sabotage=False, width=16, **options):
    """Serves until it is told to stop, and returns its counts."""
    os.environ.update(env)
    machine.enter()
    if sabotage:
        Copier.wait = lambda self: None
    with gensocket.Server(OnDevice(machine, width) if on_device else OnHost(), slots=2, **options):
        parent().receive()
        return machine.counts.copy()


def train(machine, visible=("gpu-a", "gpu-b"), env=(), sabotage=False, late=False, **options):
    """Returns the samples, the GPU that `data` came on, and the transport."""
    os.environ.update(env)
    machine.enter(visible, late)
    if sabotage:
        Copier.wait = lambda self: None
    with Consumer(**options) as loader:
        batches = take(rest := iter(loader), 1)
        # Asked early, since a job's ranks all go from the status once one has left.
        trainers = status(options.get("name", "default"))["trainers"]
        batches += rest
    (transport,) = [trainer["transport"] for trainer in trainers if trainer["pid"] == os.getpid()]
    gpu = runtime.index_of(batches[0]["data"])
    if sabotage:
        runtime.finish_all(0)
    return indices(map(on_host, batches)), gpu, transport


def in_one_process(machine):
    """Returns the samples, and how much was left behind."""
    machine.enter()
    gc.disable()
    for _ in range(2):  # The first round loads kernels, which take GPU memory for good.
        before = machine.shared_bytes()
        with gensocket.Server(OnDevice(machine, machine.wide), slots=2), Consumer() as loader:
            samples = indices(map(on_host, take(loader, 5)))
    left = (machine.shared_bytes() - before) // (16 * machine.wide)  # In halves of a slot.
    if machine.kind == "simulated":
        left += sum(map(machine.driver_count, ("mappings", "handles", "pins")))
    return samples, max(0, left)
