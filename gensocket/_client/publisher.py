"""Sending a trainer's weights to the producer.

The trainer writes them to a slot of its own, and only then tells the server, which maps it. The
slot's first byte stays set until the server has no more use for it.
"""

import contextlib
import secrets
import time
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import GensocketError, UsageError
from gensocket._batch.layout import Packing
from gensocket._client.weight_names import for_learner
from gensocket._memory import runtime
from gensocket._memory.copy import overwrite
from gensocket._memory.pool import Pool, Stored
from gensocket._source.learner import LearnerSpec
from gensocket._wire import protocol
from gensocket._wire.connection import Connection

_MAX_UNHEARD = 2
"""Replaced versions that the server may still hold before `publish` waits for it."""
_NAP = 0.001


class Publisher:
    def __init__(self) -> None:
        self.id = 1 + secrets.randbelow(2**31 - 1)
        self.version = 0
        self.staleness = 0
        """Of the last batch that was made with its weights, when the trainer got it."""
        self.dropped = 0
        """Samples that were too stale, and could not be made again."""
        self._connection: Connection | None = None
        self._pool = Pool(0, None, keep_devices=True)
        self._slots: dict[int, tuple[Stored, dict[str, torch.Tensor]]] = {}
        """What each holds, and views of its tensors."""
        self._newest: dict[str, int] = {}
        """The slot with each tensor's latest value."""

    def publish(self, model: Any, connection: Connection, learner: LearnerSpec | None) -> int:
        if learner is None:
            raise UsageError(
                f"The producer of stream {connection.name!r} takes no weights. Start it with "
                "learner=, or follow=true for chat and language_model."
            )
        tensors = for_learner(model, learner)
        self.catch_up(connection, learner)
        self._send(tensors, self.version + 1, connection, learner)
        return self.version

    def catch_up(self, connection: Connection, learner: LearnerSpec | None) -> None:
        """Give a new server all that the last one had. That one may still write to its slots."""
        if connection is self._connection or learner is None:
            return
        tensors = {name: self._slots[slot][1][name] for name, slot in self._newest.items()}
        self._connection, self._pool = connection, Pool(0, None, keep_devices=True)
        self._slots, self._newest = {}, {}
        if tensors:
            self._send(for_learner(tensors, learner), self.version, connection, learner)

    def is_stale(self, versions: dict[int, int], bound: int | None) -> bool:
        """Whether a batch with these oldest `versions`, by publisher, is not for this trainer."""
        oldest = versions.get(0, versions.get(self.id))
        if oldest is None:
            return False
        if bound is not None and self.version - oldest > bound:
            return True
        self.staleness = self.version - oldest
        return False

    def close(self) -> None:
        self._pool.close()
        self._slots.clear()

    def _send(
        self,
        tensors: dict[str, torch.Tensor],
        version: int,
        connection: Connection,
        learner: LearnerSpec,
    ) -> None:
        slot = self._free_slot(connection)
        stored = self._write(slot, tensors, learner.gpu)
        sizes = [block.size for block in stored.blocks]
        place = slot, stored.regions, sizes, stored.skeleton
        fds = [block.fd for block in stored.blocks if block.fd is not None]
        self.version = version
        self._newest |= dict.fromkeys(tensors, slot)
        stored.blocks[0].data[0] = 1
        connection.tell(protocol.Publish(self.id, version, self.staleness, *place), fds)

    def _write(self, slot: int, tensors: dict[str, torch.Tensor], uuid: str | None) -> Stored:
        """Tensors that are on the GPU `uuid` stay there, and others go by the host."""
        stored, views = self._slots.get(slot, (None, {}))
        if (
            stored is not None
            and list(views) == list(tensors)
            and overwrite(views.values(), tensors.values())
        ):
            return stored

        def home(tensor: torch.Tensor) -> int | None:
            gpu = runtime.index_of(tensor)
            return gpu if gpu is not None and runtime.uuids()[gpu] == uuid else None

        stored = self._pool.write(slot, Packing((np.zeros(1, np.uint8), tensors), home), 0)
        self._slots[slot] = stored, stored.views()[1]
        return stored

    def _free_slot(self, connection: Connection) -> int:
        replaced = self._slots.keys() - self._newest.values()
        while True:
            for slot in replaced:
                if connection.ending or not self._slots[slot][0].blocks[0].data[0]:
                    return slot
            if len(replaced) < _MAX_UNHEARD:
                return len(self._slots)
            time.sleep(_NAP)
            with contextlib.suppress(GensocketError):  # The next batch will raise it.
                connection.check()
