"""The server's slots. Each has a host block, and a block on each GPU that its batch uses."""

import logging
import math
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import StreamEnded, UsageError
from gensocket._batch.layout import Packing, unpack
from gensocket._memory import runtime
from gensocket._memory.block import Block, Region, Transport
from gensocket._memory.copy import Copier, move_bytes
from gensocket._memory.cuda import CudaIpc, CudaUnavailable
from gensocket._memory.flat import write_packed
from gensocket._memory.pinning import pin
from gensocket._memory.shm import SharedMemory, available_bytes

log = logging.getLogger(__name__)
_HOST = SharedMemory()


@dataclass(eq=False, slots=True)
class Stored:
    """A batch in a slot. Its blocks stay allocated for as long as this is kept."""

    blocks: list[Block]
    count: int
    slot: int
    regions: tuple[Region, ...]
    skeleton: tuple[int, int]
    uncuttable: str
    offsets: list[int]
    form: Any = None
    """If the next batch of that form may simply be written over it, at those offsets."""
    keepers: float = 0
    """While there are any, the slot's next batch gets new memory."""
    is_private: bool = False
    """It was made for one trainer, and is no part of the stream."""
    copied: set[int] = field(default_factory=set)
    """The blocks whose host copy is up to date."""

    @property
    def place(self) -> tuple[Any, ...]:
        """Its part of a `Record`."""
        return self.count, self.slot, self.regions, self.skeleton, self.uncuttable

    def views(self) -> Any:
        skeleton = self.blocks[0].data[slice(*self.skeleton)].numpy().tobytes()
        return unpack(skeleton, [block.data for block in self.blocks])


class Pool:
    """The producer's thread writes. Another makes the host copies."""

    def __init__(self, slots: int, device: int | None, keep_devices: bool) -> None:
        """With `keep_devices`, a tensor stays where it was made. Else it goes to `device`."""
        self.lock = threading.Lock()
        self.intact: dict[int, Stored] = {}
        """By slot, oldest first: the batches that cannot change while `lock` is held."""
        self._home = runtime.index_of if keep_devices else lambda _: device
        self._slots: list[dict[int | None, tuple[Block, Region]]] = [{} for _ in range(slots)]
        self._transports: dict[int | None, Transport] = {None: _HOST}
        self._host_copies: weakref.WeakKeyDictionary[Block, Block] = weakref.WeakKeyDictionary()
        self._writer = Copier(side_streams=False)
        self._reader = Copier(side_streams=True)
        self._closed = False

    def pack(self, batch: Any) -> Packing:
        """Check `batch`, and plan where its parts go."""
        return Packing(batch, self._home)

    def write(self, slot: int, packing: Packing, count: int, uncuttable: str = "") -> Stored:
        """Put a batch in a slot. It is all there, on every device, when this returns."""
        while slot >= len(self._slots):  # Further groups add slots as they fill.
            self._slots.append({})
        with self.lock:
            old = self.intact.pop(slot, None)
        if old and old.keepers:
            self._slots[slot] = {}
        held = [self._fit(slot, *need) for need in zip(packing.homes, packing.sizes, strict=True)]
        blocks = [block for block, _ in held]
        memory = [block.data for block in blocks]
        if self._closed:
            raise StreamEnded("The stream was stopped.")
        for placed in packing.placed:
            block, region = held[placed.region]
            if region.on_gpu or isinstance(placed.source, np.ndarray):
                continue
            if (gpu := runtime.index_of(placed.source)) is not None:
                pin(block, gpu)
        write_packed(packing, memory, self._writer)
        regions = tuple(region for _, region in held)
        offsets = [placed.offset for placed in packing.placed]
        stored = Stored(blocks, count, slot, regions, packing.skeleton_span, uncuttable, offsets)
        with self.lock:
            self.intact[slot] = stored
        return stored

    def retire(self, slot: int) -> None:
        """Someone out of reach may read the slot at any time, so never write its memory again."""
        with self.lock:
            if slot in self.intact:
                self.intact[slot].keepers = math.inf

    def refill(self, slot: int, form: Any, tensors: list[torch.Tensor]) -> Stored | None:
        """Put new values in a slot, if its batch has the same form."""
        with self.lock:
            stored = self.intact.get(slot)
            if stored is None or stored.form != form or stored.keepers or len(stored.blocks) > 1:
                return None
            start = stored.blocks[0].data.data_ptr()
            for offset, tensor in zip(stored.offsets, tensors, strict=True):
                move_bytes(start + offset, tensor.data_ptr(), tensor.nbytes)
            self.intact[slot] = self.intact.pop(slot)
        return stored

    def host_copy(self, stored: Stored, block: Block) -> Block:
        """A GPU block's bytes on the host, copied once for all who cannot map the GPU."""
        if (copy := self._host_copies.get(block)) is None:
            copy = _HOST.allocate(block.size)
            with self.lock:
                self._host_copies[block] = copy
                stored.copied.discard(block.id)
        if block.id not in stored.copied:
            if (gpu := runtime.index_of(block.data)) is not None:
                pin(copy, gpu)
            self._reader.copy(copy.data, block.data)
            self._reader.wait()
            stored.copied.add(block.id)
        return copy

    def keep_newest(self, wanted: int) -> list[Stored]:
        """The batches with the newest `wanted` samples, newest first, each with one more keeper."""
        kept: list[Stored] = []
        with self.lock:
            for stored in reversed(self.intact.values()):
                if sum(one.count for one in kept) < wanted and not stored.is_private:
                    stored.keepers += 1
                    kept.append(stored)
        return kept

    def drop_host_copies(self) -> None:
        with self.lock:
            self._host_copies.clear()
            for stored in self.intact.values():
                stored.copied.clear()

    def usage(self) -> dict[str, int]:
        """Bytes allocated on the host and on GPUs."""
        held = [pair for slot in self._slots for pair in list(slot.values())]
        gpu = sum(block.size for block, region in held if region.on_gpu)
        host = sum(block.size for block, region in held if not region.on_gpu)
        with self.lock:
            host += sum(copy.size for copy in self._host_copies.values())
        return {"host": host, "gpu": gpu}

    def close(self) -> None:
        self._closed = True
        self.drop_host_copies()
        with self.lock:
            self.intact = {}
        for slot in self._slots:
            while slot:
                slot.popitem()[1][0].close()

    def _fit(self, slot: int, home: int | None, size: int) -> tuple[Block, Region]:
        held = self._slots[slot].get(home)
        if held is not None and held[0].size >= size:
            return held
        if held is not None:  # Batches vary, so leave room for the next larger one.
            size += size // 4
        try:
            if home not in self._transports and home is not None:
                self._transports[home] = CudaIpc(home)
            block = self._allocate(self._transports[home], home, size)
        except CudaUnavailable as error:
            log.warning("GPU %s cannot share memory (%s). Batches go by the host.", home, error)
            self._transports[home] = _HOST
            block = self._allocate(_HOST, home, size)
        gpu = None if home is None else runtime.uuids()[home]
        region = Region(block.id, gpu, self._transports[home] is not _HOST)
        self._slots[slot][home] = block, region
        return block, region

    def _allocate(self, transport: Transport, home: int | None, size: int) -> Block:
        if transport is _HOST:
            # Nothing bounds a memfd, so without this the kernel would kill some process.
            empty = max(1, sum(home not in slot for slot in self._slots))
            if size * empty > (available := available_bytes()):
                raise UsageError(
                    f"{empty} more slots of {size / 2**20:,.0f} MiB do not fit in the "
                    f"{available / 2**20:,.0f} MiB of free memory. "
                    "Use fewer slots or a smaller batch size."
                )
        return transport.allocate(size)
