"""The weights that trainers publish, as views of the trainers' own blocks."""

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gensocket._base.errors import UsageError
from gensocket._batch.layout import unpack
from gensocket._batch.tree import leaves
from gensocket._memory import runtime
from gensocket._memory.block import Block, Region
from gensocket._memory.cuda import CudaIpc
from gensocket._memory.shm import SharedMemory
from gensocket._source.learner import Weights
from gensocket._wire.protocol import Publish


@dataclass
class Publisher:
    """One trainer's entry in `newest`. Only the control thread calls it."""

    newest: dict[int, Weights]
    last: Publish | None = None
    _blocks: dict[int, tuple[tuple[Region, ...], list[Block]]] = field(default_factory=dict)
    _views: dict[int, tuple[bytes, Any]] = field(default_factory=dict)
    """By slot: what was last mapped, and the skeleton and the tensors that it held."""

    def take(self, message: Publish, fds: Sequence[int]) -> None:
        """What the message lacks stays as it was last published. The caller closes `fds`."""
        slot = message.slot
        regions, blocks = self._blocks.get(slot, ((), []))
        if regions != message.regions:
            places = zip(message.regions, fds, message.sizes, strict=True)
            blocks = [_attach(*place) for place in places]
            self._blocks[slot], self._views[slot] = (message.regions, blocks), (b"", None)
        host = blocks[0].data.numpy()
        if (skeleton := host[slice(*message.skeleton)].tobytes()) != self._views[slot][0]:
            self._views[slot] = skeleton, unpack(skeleton, [block.data for block in blocks])[1]
        before, tensors = self.newest.get(message.publisher, Weights()), self._views[slot][1]
        leases = {**before.leases, **dict.fromkeys(tensors, _Lease(host))}
        self.last, tensors = message, {**before.tensors, **tensors}
        self.newest[message.publisher] = Weights(
            message.publisher, message.version, tensors, leases
        )

    def forget(self) -> None:
        if self.last is not None:
            self.newest.pop(self.last.publisher, None)


class _Lease:
    """Once nothing keeps this, the trainer may write to the slot again."""

    def __init__(self, host: Any) -> None:
        weakref.finalize(self, _give_back, host, os.getpid()).atexit = False


def _give_back(host: Any, pid: int) -> None:
    if pid == os.getpid():
        host[0] = 0


def _attach(region: Region, fd: int, size: int) -> Block:
    transport = (
        CudaIpc(runtime.uuids().index(region.gpu or "")) if region.on_gpu else SharedMemory()
    )
    return transport.attach(fd, size)


def oldest_versions(batch: Any, is_needed: bool) -> dict[int, int]:
    """By publisher, the oldest weights that made a sample of `batch`."""
    fields = {path[-1]: leaf for path, leaf in leaves(batch) if path and torch.is_tensor(leaf)}
    if "publisher" in fields and "version" in fields:
        pairs = zip(fields["publisher"].tolist(), fields["version"].tolist(), strict=True)
        return dict(sorted(pairs, reverse=True))
    if is_needed:
        raise UsageError(
            "max_staleness needs the fields 'version' and 'publisher' in each batch. Return "
            "learner.stamp(batch) from the producer, and keep them in any stage around it."
        )
    return {}
