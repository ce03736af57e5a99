"""Every line that only a real GPU can run. Tests without one replace these functions."""

import functools
from typing import Any

import torch

from gensocket._memory.probe import usable_gpus


@functools.cache
def uuids() -> tuple[str, ...]:
    """The GPUs that this process can use, by torch's index. Indices differ between processes."""
    return tuple(str(torch.cuda.get_device_properties(i).uuid) for i in range(usable_gpus()))


def name(index: int) -> str:
    return torch.cuda.get_device_name(index)


def is_exclusive(index: int) -> bool:
    """Whether only one process at a time may use this GPU."""
    from cuda.bindings import driver

    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
    _, mode = driver.cuDeviceGetAttribute(attribute, index)
    return mode == driver.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS


def current_index() -> int:
    return torch.cuda.current_device()


def chosen_index() -> int:
    """This thread's GPU, without starting CUDA to ask. Choosing one starts it."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def select(index: int) -> torch.device:
    """Make a GPU this thread's default."""
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def index_of(tensor: torch.Tensor) -> int | None:
    return tensor.device.index if tensor.is_cuda else None


def wrap(owner: Any, index: int) -> torch.Tensor:
    """A tensor over `owner.__cuda_array_interface__` that keeps `owner` alive."""
    return torch.as_tensor(owner, device=torch.device("cuda", index))


def current_stream(index: int) -> Any:
    return torch.cuda.current_stream(index)


def new_stream(index: int) -> Any:
    """Its copies go ahead of training kernels. Torch's usual streams may be capturing a graph."""
    return torch.cuda.Stream(index, priority=-1)


def empty_cache() -> None:
    torch.cuda.empty_cache()


def empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, stream: Any
) -> torch.Tensor:
    """A tensor that `stream` may fill at once, and the current stream may use afterwards."""
    # Memory freed on the current stream may still be read by its queued kernels.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=stream.device)
    tensor.record_stream(torch.cuda.current_stream(stream.device))
    return tensor


def empty_pinned(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu", pin_memory=True)


def is_pinned(tensor: torch.Tensor) -> bool:
    return tensor.is_pinned()


def queue_copy(target: torch.Tensor, source: torch.Tensor, streams: list[Any]) -> None:
    """Queue a copy, given a stream for each GPU that takes part."""
    first, last = streams[0], streams[-1]
    # Leaving a stream selects the GPU from before, which makes a context there. `device` does not.
    with torch.cuda.device(first.device), torch.cuda.stream(first), torch.cuda.stream(last):
        # Torch would apply these bits to a host target before the values have arrived.
        target.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)


def finish_all(index: int) -> None:
    """Wait for all the work that this process has queued on a GPU."""
    torch.cuda.synchronize(index)


def any_gpu() -> bool:
    """Whether CUDA can start, found out in a way that leaves forked workers able to use it."""
    return usable_gpus() > 0
