"""Page-locked host memory, the only kind that a GPU copies while the host goes on."""

import contextlib
import logging
import os

import torch

from gensocket._memory import runtime
from gensocket._memory.block import Block
from gensocket._memory.cuda import CudaUnavailable, Driver, finish_with_blocks

log = logging.getLogger("gensocket")
_refused: set[str] = set()
"""What the driver has refused this process, which is then not asked for again."""


def pin(block: Block, gpu: int) -> None:
    """Register a host block until it is closed or dropped. This makes a context on `gpu`."""
    if block.is_pinned or "slots" in _refused:
        return
    try:
        driver = Driver(gpu)
        with driver.current():
            every_gpu = driver.cu.CU_MEMHOSTREGISTER_PORTABLE
            driver.call("cuMemHostRegister", block.data.data_ptr(), block.size, every_gpu)
    except CudaUnavailable as error:
        _refused.add("slots")
        log.warning("Slots cannot be pinned (%s), so GPU transfers cost one more copy.", error)
        return
    block.is_pinned = True
    # This holds the data, which therefore stays mapped until the driver has let go of it.
    block.on_close(_unpin, driver, block.data, os.getpid())


def staging_for(like: torch.Tensor) -> torch.Tensor | None:
    """A pinned tensor with the layout of `like`, or `None` if the driver has none to give."""
    if "staging" in _refused:
        return None
    try:
        return runtime.empty_pinned(tuple(like.shape), like.stride(), like.dtype)
    except RuntimeError as error:
        _refused.add("staging")
        reason = str(error).partition("\n")[0]
        log.warning("There is no pinned memory (%s), so each GPU transfer blocks.", reason)
        return None


def _unpin(driver: Driver, data: torch.Tensor, pid: int) -> None:
    if pid != os.getpid():  # A forked child has no driver to call.
        return
    finish_with_blocks()  # An interrupted batch may have left a copy queued.
    # After a fault every call fails, and that must neither hide the fault nor stop the closing.
    with contextlib.suppress(CudaUnavailable), driver.current():
        driver.call("cuMemHostUnregister", data.data_ptr())
