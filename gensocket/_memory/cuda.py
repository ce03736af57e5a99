"""CUDA IPC through the driver's virtual memory API.

Only in this API is an importer's mapping promised to outlive the exporter's, and unlike torch's
own sharing it depends on neither torch's version nor its allocator's settings.
"""

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from gensocket._memory import runtime
from gensocket._memory.block import Block


class CudaUnavailable(RuntimeError):
    """The driver cannot share this memory. A host copy still works."""


class _GpuFull(CudaUnavailable):
    """There is no room for a block, or for this process's context."""


streams_in_use: set[Any] = set()
"""Those on which this process has copied a block or borrowed a batch. Torch has only a few."""


def finish_with_blocks() -> None:
    """Wait before unmapping one. Waiting for the whole GPU would break any graph's capture."""
    for stream in list(streams_in_use):
        # After a fault every call fails, and that must neither hide the fault nor stop the closing.
        with contextlib.suppress(RuntimeError):
            stream.synchronize()


class _Mapping:
    """Owns a mapped range for as long as torch holds a view of it."""

    def __init__(self, pointer: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (pointer, False),
            "version": 3,
        }


class Driver:
    """Checked calls to the driver, in torch's context on the GPU that it calls `index`."""

    def __init__(self, index: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise CudaUnavailable(f"{error}; pip install cuda-bindings") from error
        self.cu = driver
        self._index = index
        self.call("cuInit", 0)
        # Torch and the driver number the visible GPUs alike.
        self._device = self.call("cuDeviceGet", index)
        self._context = self.call("cuDevicePrimaryCtxRetain", self._device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Contexts are per thread, and a finalizer may run on any."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    def call(self, name: str, *arguments: Any) -> Any:
        try:
            status, *values = getattr(self.cu, name)(*arguments)
        except RuntimeError as error:  # The bindings found no driver library.
            raise CudaUnavailable(str(error)) from error
        if status == self.cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise _GpuFull(f"GPU {self._index} is out of memory")
        if status != self.cu.CUresult.CUDA_SUCCESS:
            raise CudaUnavailable(f"{name} gave {status.name}")
        return values[0] if values else None


class CudaIpc(Driver):
    """Blocks on one GPU. No other GPU may touch them: `Copier` goes by torch's own memory."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        cu = self.cu
        self._descriptor = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        for feature in ("VIRTUAL_MEMORY_MANAGEMENT", "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR"):
            name = f"CU_DEVICE_ATTRIBUTE_{feature}_SUPPORTED"
            attribute = getattr(cu.CUdevice_attribute, name)
            if not self.call("cuDeviceGetAttribute", attribute, self._device):
                raise CudaUnavailable(f"the driver reports no {name}")

    def allocate(self, size: int) -> Block:
        with contextlib.suppress(_GpuFull):
            return self._allocate(size)
        runtime.empty_cache()  # Torch keeps what it has freed, such as a batch's peak, to itself.
        try:
            return self._allocate(size)
        except _GpuFull:
            raise MemoryError(
                f"GPU {self._index} has no memory left for the stream's pool. "
                "Use fewer slots, a smaller batch size, or device=cpu."
            ) from None

    def _allocate(self, size: int) -> Block:
        cu = self.cu
        wanted = cu.CUmemAllocationProp()
        wanted.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.requestedHandleTypes = self._descriptor
        self._locate(wanted)
        with self.current():
            least = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            unit = self.call("cuMemGetAllocationGranularity", wanted, least)
            size = max(1, -(-size // unit)) * unit
            handle = self.call("cuMemCreate", size, wanted, 0)
            try:
                data = self._map(handle, size)
                fd = int(self.call("cuMemExportToShareableHandle", handle, self._descriptor, 0))
            finally:
                self.call("cuMemRelease", handle)
        os.set_inheritable(fd, False)
        return Block(data, fd)

    def attach(self, fd: int, size: int) -> Block:
        with self.current():
            handle = self.call("cuMemImportFromShareableHandle", fd, self._descriptor)
            try:
                return Block(self._map(handle, size))
            finally:
                self.call("cuMemRelease", handle)

    @torch.inference_mode(False)  # It outlives whatever mode the caller is in.
    def _map(self, handle: Any, size: int) -> torch.Tensor:
        access = self.cu.CUmemAccessDesc()
        access.flags = self.cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._locate(access)
        pointer = int(self.call("cuMemAddressReserve", size, 0, 0, 0))
        try:
            self.call("cuMemMap", pointer, size, 0, handle, 0)
        except CudaUnavailable:
            self.call("cuMemAddressFree", pointer, size)
            raise
        owner = _Mapping(pointer, size)
        weakref.finalize(owner, self._unmap, pointer, size, os.getpid()).atexit = False
        self.call("cuMemSetAccess", pointer, size, [access], 1)
        data = runtime.wrap(owner, self._index)
        if data.data_ptr() != pointer:
            raise CudaUnavailable("torch copied the shared memory instead of viewing it")
        return data

    def _unmap(self, pointer: int, size: int, pid: int) -> None:
        if pid != os.getpid():  # A forked child has no driver to call.
            return
        finish_with_blocks()
        with self.current():
            self.call("cuMemUnmap", pointer, size)
            self.call("cuMemAddressFree", pointer, size)

    def _locate(self, description: Any) -> None:
        description.location.type = self.cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        description.location.id = self._index
