"""GPUs for a machine that has none.

The real `cuda-bindings` call a driver double (`driver.c`), and `gensocket._memory.runtime` is
replaced: a "GPU tensor" is a CPU tensor in memory that we know of, and a stream does its work
only when it is waited for, which is the latest that a real one may. Pageable memory is
the exception: the driver copies it at once. FAKE_CUDA_REFUSE also takes `cudaHostAlloc`.
"""

import ctypes
import os
import subprocess
import threading
import weakref
from pathlib import Path

import torch
from processes import c_compiler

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
        self.run()

    def run(self):
        while self.queue:
            self.queue.pop(0)()


class Runtime:
    def __init__(self, visible):
        self.visible = tuple(visible)
        self.streams = [Stream(index) for index in range(len(visible))]
        self.homes = {}
        self.shared, self.pinned = set(), set()
        self.thread = threading.local()

    def uuids(self):
        return self.visible

    def any_gpu(self):
        return bool(self.visible)

    def current_index(self):
        return getattr(self.thread, "index", 0)

    def chosen_index(self):
        return self.current_index()

    def select(self, index):
        self.thread.index = index
        return torch.device("cuda", index)

    def index_of(self, tensor):
        return self.homes.get(tensor.untyped_storage().data_ptr())

    def wrap(self, owner, index):
        interface = owner.__cuda_array_interface__
        assert (interface["typestr"], interface["data"][1], interface["version"]) == ("|u1", 0, 3)
        memory = (ctypes.c_uint8 * interface["shape"][0]).from_address(interface["data"][0])
        memory.owner = owner
        _track(self.shared, memory)
        return self._adopt(memory, index)

    def current_stream(self, index):
        return self.streams[index]

    def new_stream(self, index):
        self.streams.append(Stream(index))
        return self.streams[-1]

    def empty(self, shape, strides, dtype, stream):
        memory = _memory(shape, dtype)
        return self._adopt(memory, stream.index).view(dtype).as_strided(shape, strides)

    def empty_cache(self):
        os.environ.pop("FAKE_CUDA_CACHED", None)

    def empty_pinned(self, shape, strides, dtype):
        if "cudaHostAlloc" in os.environ.get("FAKE_CUDA_REFUSE", ""):
            raise RuntimeError("CUDA error: operation not supported")
        _track(self.pinned, memory := _memory(shape, dtype))
        return torch.frombuffer(memory, dtype=torch.uint8).view(dtype).as_strided(shape, strides)

    def is_pinned(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        return address in self.pinned or bool(self.driver.fake_is_pinned(ctypes.c_void_p(address)))

    def queue_copy(self, target, source, streams):
        pair = target, source
        if self.index_of(target) is None:
            assert target.stride() == source.stride(), "values were reordered before they arrived"
        streams[0].queue.append(lambda: target.copy_(source))
        if streams[0].index != streams[-1].index:
            addresses = {tensor.untyped_storage().data_ptr() for tensor in pair}
            assert not addresses & self.shared, "a GPU touched a block that it has no access to"
            streams[-1].queue.append(streams[0].run)
        if any(self.index_of(tensor) is None and not self.is_pinned(tensor) for tensor in pair):
            streams[0].run()

    def finish_all(self, index):
        for stream in self.streams:
            if stream.index == index:
                stream.run()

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


def _memory(shape, dtype):
    return (ctypes.c_uint8 * max(16, torch.Size(shape).numel() * dtype.itemsize))()


def _track(addresses, memory):
    addresses.add(ctypes.addressof(memory))
    weakref.finalize(memory, addresses.discard, ctypes.addressof(memory))


def install(library, visible=("gpu-a", "gpu-b")):
    """Give this process simulated GPUs, for good. Call it in a child."""
    simulated = Runtime(visible)
    simulated.driver = ctypes.CDLL(library)
    for name in vars(Runtime):
        if hasattr(runtime, name) and not name.startswith("_"):
            setattr(runtime, name, getattr(simulated, name))
    return simulated
