"""The pool as a trainer sees it: each block is mapped once, when it is first needed."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from gensocket._base.forks import close_in_children
from gensocket._batch.kinds import kind_of, restore
from gensocket._batch.layout import unpack
from gensocket._batch.tree import CONTAINERS, children, rebuild, rebuild_unmarked
from gensocket._client.selection import select
from gensocket._memory import runtime
from gensocket._memory.block import Block, Region, Transport
from gensocket._memory.copy import Copier
from gensocket._memory.cuda import CudaIpc, CudaUnavailable, streams_in_use
from gensocket._memory.pinning import pin
from gensocket._memory.shm import SharedMemory
from gensocket._wire.connection import Connection
from gensocket._wire.protocol import Record

log = logging.getLogger("gensocket")
_HOST = SharedMemory()

Target = int | Literal["as made"] | None
"""Where batches go: a GPU's index, wherever they were made, or the host."""


@dataclass(slots=True)
class _Slot:
    blocks: dict[int, tuple[int, Block]]
    """By the server's block: the id of what was mapped for it, and that mapping."""
    regions: tuple[Region, ...]
    """Unless some belong on a GPU, which takes work for each batch."""
    host: memoryview
    skeleton: bytes = b""
    views: Any = None


class Slots:
    _connection: Connection

    def __init__(self, target: Target, fields: tuple[str, ...] | None) -> None:
        self.copier = Copier(side_streams=True)
        self._fields = fields
        self._target = target
        self._slots: dict[int | None, _Slot] = {}
        self._importers: dict[str, Transport | None] = {}
        self._uploads: list[tuple[Block, int]] = []
        """Host blocks of the current batch whose tensors belong on a GPU that we can use."""
        self._gpus: set[int] = set()
        close_in_children(self)

    def use(self, connection: Connection) -> None:
        """Read this server's pool from now on."""
        self._connection = connection
        self._slots.clear()

    def views(self, record: Record) -> Any:
        """The batch, as views of its slot. They are kept for next time, so change nothing."""
        slot = self._slots.get(record.slot)
        self._uploads.clear()
        if slot is None or slot.regions != record.regions:
            slot = self._mapped(record, slot.blocks if slot else {})
        skeleton = slot.host[slice(*record.skeleton)].tobytes()
        if skeleton != slot.skeleton:
            slot.views = unpack(skeleton, [block.data for _, block in slot.blocks.values()])
            if self._fields is not None and record.count:
                slot.views = select(slot.views, self._fields, self._connection.name)
            slot.skeleton = skeleton
        return slot.views

    def home(self, tensor: torch.Tensor) -> int | None:
        """The GPU on which the trainer gets this view's data, if any."""
        if self._target != "as made":
            return self._target
        for block, gpu in self._uploads:
            if block.data.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
                return gpu
        return runtime.index_of(tensor)

    def own(self, views: Any, *, marks: bool = False) -> Any:
        """A private copy of some views, which is complete once `copier.wait` has returned.

        With `marks`, a `PerSample` stays one.
        """
        return _converted(self._own, views, rebuild if marks else rebuild_unmarked)

    def borrow(self, views: Any) -> Any:
        """`views` themselves, but for tensors that have to move to another device."""
        return _converted(self._borrow, views, rebuild_unmarked)

    def settle(self) -> None:
        """Wait until no queued kernel can read a borrowed batch."""
        while self._gpus:
            runtime.finish_all(self._gpus.pop())

    def close(self) -> None:
        self._slots.clear()
        self._uploads.clear()
        self.copier.recycler.clear()

    def _own(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.copier.clone(leaf, self.home(leaf))
        if isinstance(leaf, np.ndarray):
            return self.copier.clone_array(leaf)
        return leaf.copy() if isinstance(leaf, bytearray) else leaf

    def _borrow(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf.view()
        if not isinstance(leaf, torch.Tensor) or self.home(leaf) != runtime.index_of(leaf):
            return self._own(leaf)
        if (gpu := runtime.index_of(leaf)) is not None:
            self._gpus.add(gpu)
            streams_in_use.add(runtime.current_stream(gpu))
        return leaf.detach()

    def _mapped(self, record: Record, known: dict[int, tuple[int, Block]]) -> _Slot:
        blocks = {region.block: self._map(region, known) for region in record.regions}
        if blocks != known:
            host = blocks[record.regions[0].block][1].data.numpy().data
            regions = record.regions if len(blocks) == 1 else ()
            self._slots[record.slot] = _Slot(blocks, regions, host)
        return self._slots[record.slot]

    def _map(self, region: Region, known: dict[int, tuple[int, Block]]) -> tuple[int, Block]:
        mapped = known.get(region.block)
        if region.gpu is None:
            return mapped or self._attach(_HOST, region, None)
        if region.on_gpu and (importer := self._importer(region.gpu)) is not None:
            try:
                return mapped or self._attach(importer, region, None)
            except CudaUnavailable as error:
                self._fall_back(region.gpu, error)
        if region.on_gpu:  # The server brings its host copy up to date when asked for it.
            mapped = self._attach(_HOST, region, mapped, host_copy=True)
        mapped = mapped or self._attach(_HOST, region, None)
        if self._target == "as made" and region.gpu in runtime.uuids():
            gpu = runtime.uuids().index(region.gpu)
            pin(mapped[1], gpu)
            self._uploads.append((mapped[1], gpu))
        return mapped

    def _attach(
        self,
        transport: Transport,
        region: Region,
        mapped: tuple[int, Block] | None,
        host_copy: bool = False,
    ) -> tuple[int, Block]:
        handover, fd = self._connection.fetch(region.block, host_copy)
        try:
            if mapped is not None and mapped[0] == handover.block:
                return mapped
            block = transport.attach(fd, handover.size)
            if transport is _HOST and isinstance(self._target, int):
                pin(block, self._target)
            return handover.block, block
        finally:
            os.close(fd)

    def _importer(self, gpu: str) -> Transport | None:
        if gpu not in self._importers:
            self._importers[gpu] = None
            # A trainer that asked for the CPU must not be given a CUDA context.
            if self._target is not None:
                try:
                    if gpu not in runtime.uuids():
                        raise CudaUnavailable("it is not visible to this process")
                    self._importers[gpu] = CudaIpc(runtime.uuids().index(gpu))
                except CudaUnavailable as error:
                    self._fall_back(gpu, error)
        return self._importers[gpu]

    def _fall_back(self, gpu: str, error: CudaUnavailable) -> None:
        self._importers[gpu] = None
        log.warning(
            "Stream %r is on a GPU that cannot be mapped here (%s), so this reads a host copy.",
            self._connection.name,
            error,
        )


def _converted(convert: Callable[[Any], Any], node: Any, build: Callable[..., Any]) -> Any:
    """`node` with its types, though `convert` is given and returns plain tensors."""
    if (kind := type(node)) is torch.Tensor:  # The usual ones first, for speed.
        return convert(node)
    if kind is dict:
        return {key: _converted(convert, item, build) for key, item in node.items()}
    if kind is tuple or kind is list:
        return kind([_converted(convert, item, build) for item in node])
    if isinstance(node, PackedSequence):  # Torch wants `batch_sizes` on the CPU.
        data, *order = (convert(part) for part in (node.data, *node[2:]))
        return PackedSequence._make([data, node.batch_sizes.clone(), *order])
    if isinstance(node, CONTAINERS):
        return build(node, [_converted(convert, item, build) for _, item in children(node)])
    if isinstance(node, torch.Tensor):
        return restore(kind_of(node), convert(node.as_subclass(torch.Tensor)))
    return convert(node)
