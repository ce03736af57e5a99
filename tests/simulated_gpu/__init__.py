"""GPUs for a machine that has none.

The real `cuda-bindings` call a driver double (`driver.c`), and `gensocket._memory.runtime` is
replaced: a "GPU tensor" is a CPU tensor in memory that we know of, and a stream does its work
only when it is waited for, which is the latest that a real one may.
"""

import ctypes
import subprocess
import weakref
from pathlib import Path

import torch
from support import c_compiler

from gensocket._memory import runtime


def build(folder):
    """Compile the driver double, and return its path."""
    library = Path(folder) / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", str(library)]
    source = str(Path(__file__).with_name("driver.c"))
    subprocess.run([*c_compiler(), *flags, source, "-ldl"], check=True, timeout=280)
    return str(library)


class Stream:
    def __init__(self, index):
        self.index, self.queue = index, []

    def synchronize(self):
        while self.queue:
            self.queue.pop(0)()


class Runtime:
    def __init__(self, visible):
        self.visible = tuple(visible)
        self.streams = [Stream(index) for index in range(len(visible))]
        self.homes = {}
        self.host_copies = 0

    def uuids(self):
        return self.visible

    def any_gpu(self):
        return bool(self.visible)

    def current_index(self):
        return 0

    def select(self, index):
        return torch.device("cuda", index)

    def index_of(self, tensor):
        return self.homes.get(tensor.untyped_storage().data_ptr())

    def wrap(self, owner, index):
        interface = owner.__cuda_array_interface__
        assert (interface["typestr"], interface["data"][1], interface["version"]) == ("|u1", 0, 3)
        memory = (ctypes.c_uint8 * interface["shape"][0]).from_address(interface["data"][0])
        memory.owner = owner
        return self._adopt(memory, index)

    def current_stream(self, index):
        return self.streams[index]

    def new_stream(self, index):
        self.streams.append(Stream(index))
        return self.streams[-1]

    def empty(self, shape, strides, dtype, stream):
        memory = (ctypes.c_uint8 * max(16, torch.Size(shape).numel() * dtype.itemsize))()
        return self._adopt(memory, stream.index).view(dtype).as_strided(shape, strides)

    def queue_copy(self, target, source, streams):
        self.host_copies += None in (self.index_of(target), self.index_of(source))
        streams[0].queue.append(lambda: target.copy_(source))

    def finish_all(self, index):
        for stream in self.streams:
            if stream.index == index:
                stream.synchronize()

    def upload(self, tensor, index):
        """As a kernel would: the values arrive when the current stream gets there."""
        stream = self.streams[index]
        target = self.empty(tensor.shape, tensor.stride(), tensor.dtype, stream)
        stream.queue.append(lambda: target.copy_(tensor))
        return target

    def _adopt(self, memory, index):
        address = ctypes.addressof(memory)
        self.homes[address] = index
        weakref.finalize(memory, self.homes.pop, address, None)
        return torch.frombuffer(memory, dtype=torch.uint8)


def install(library, visible=("gpu-a", "gpu-b")):
    """Give this process simulated GPUs, for good. Call it in a child."""
    simulated = Runtime(visible)
    simulated.driver = ctypes.CDLL(library)
    for name in vars(Runtime):
        if hasattr(runtime, name) and not name.startswith("_"):
            setattr(runtime, name, getattr(simulated, name))
    return simulated
