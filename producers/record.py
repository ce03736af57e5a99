"""Writing a stream to disk as it is served."""

import logging
import math
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from gensocket import kit
from gensocket.kit import Stage, UsageError, checks, opened
from gensocket.producers._recording.writer import Writer, is_own
from gensocket.producers._stages.common import is_endless, probing

__all__ = ["Record"]

logger = logging.getLogger(__name__)

_BLOCK = 1024


class Record(Stage):
    """Passes the source's batches on unchanged, and writes each sample once, as first made.

    Later epochs and restarts add no duplicates. Recording ends with the source's last sample, at
    `max_samples`, or on `close`; the stream itself goes on. `Playback` serves the result.
    """

    not_replicable = (
        "A recorder cannot be split over replicas, which would all write to one folder."
    )

    def __init__(
        self,
        *,
        source: Any,
        path: str | os.PathLike[str],
        max_samples: int | None = None,
        shard_mb: float = 128,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(source, batch_size)
        if shard_mb != math.inf:
            checks.number("shard_mb", shard_mb, above=0)
        self._folder, self._shard_bytes = Path(checks.location("path", path)), shard_mb * 2**20
        self._limit = None if max_samples is None else checks.whole("max_samples", max_samples)
        self._config: dict[str, Any] | None = None
        self._writer: Writer | None = None
        self._id = secrets.token_hex(8)
        """A restarted replica is a copy of this object, and knows its recording by this."""

    def set_config(self, config: dict[str, Any] | None) -> None:
        self._config = config

    def setup(self, device: torch.device, seed: int) -> None:
        is_own(self._folder, self._id)  # It refuses before the source spends minutes on its setup.
        super().setup(device, seed)
        self._splitter = kit.splitter_for(self.source)
        self._seen = _Seen()
        self._epoch_samples = kit.epoch_size(self.source)  # Below `size` with drop_last.
        self._epoch: int | None = None
        self._batches = 0
        info = self.source.info()
        about = {"seed": seed, "revision": info.get("revision"), "info": info, "recorder": self._id}
        about["rows_are_samples"] = self.rows_are_samples and self._splitter.rows_are_samples
        self._writer = Writer(self._folder, {**about, "config": self._config}, self._shard_bytes)
        while self._writer.earlier:
            self._seen.update(self._writer.earlier.pop().tolist())
        if self._writer.is_complete or self._writer.samples >= (self._limit or math.inf):
            self._finish(complete=True)

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        ours, theirs = kit.tee(requests)
        with opened(self.source.make_many(theirs, epoch), self.source) as batches:
            for batch, indices in zip(batches, ours, strict=False):
                if self._writer is not None and not probing.get():
                    self._keep_new(batch, indices)
                yield batch

    def _keep_new(self, batch: Any, indices: list[int]) -> None:
        new = [index not in self._seen for index in indices]
        if all(new):
            self._add(batch, len(indices), indices)
        elif any(new):  # An epoch was left early, and the next one mixes old samples with new.
            try:
                samples = self._splitter.split(batch, len(indices))
            except UsageError:
                return  # They stay unseen, so the recording does not call itself complete.
            if (places := samples.places(indices)) is None:
                return
            rows = [row for row, place in enumerate(places) if new[place]]
            self._add(samples.take(rows).batch(), len(rows), indices)
        self._seen.update(indices)
        if self._epoch_samples is not None and self._seen.count >= self._epoch_samples:
            self._finish(complete=True)

    def batches(self, epoch: int) -> Iterator[Any]:
        if self._epoch is None:
            self._epoch = epoch
        elif epoch != self._epoch:
            # Samples of a sequential source cannot be told apart, and this order may differ.
            self._finish(complete=False)
        with opened(self.source.batches(epoch), self.source) as batches:
            for position, batch in enumerate(batches):
                if self._writer is not None and position == self._batches:
                    self._batches += 1
                    self._add(batch, kit.stated_batch_size(self.source))
                yield batch
        self._finish(complete=True)

    def _add(self, batch: Any, hint: int | None, indices: Sequence[int] = ()) -> None:
        assert self._writer is not None
        count, uncuttable = self._splitter.examine(batch, hint, at_most=self.indexed)
        room = (self._limit or math.inf) - self._writer.samples
        if count > room and not uncuttable:
            count, batch = int(room), self._splitter.split(batch, count).take(slice(room)).batch()
        if count:
            self._writer.add(batch, count, indices, cuttable=not uncuttable)
        if count >= room:
            self._finish(complete=True)

    def _finish(self, complete: bool) -> None:
        writer, self._writer = self._writer, None
        if writer is None or writer.broken:
            return
        writer.finish(complete, self.source.info())
        if complete or is_endless(self):
            logger.info("Recorded %d samples to %s", writer.samples, self._folder)
        else:
            text = "Recorded only %d samples to %s: the epoch was not read to its end."
            logger.warning(text, writer.samples, self._folder)

    def close(self) -> None:
        try:
            self._finish(complete=self._writer is not None and self._writer.samples == self.size)
        finally:
            self._id = secrets.token_hex(8)  # Served again, it is another run.
            super().close()


class _Seen:
    """A set of indices, at about a bit each."""

    def __init__(self) -> None:
        self.count = 0
        self._blocks: dict[int, int] = {}

    def __contains__(self, index: int) -> bool:
        return bool(self._blocks.get(index // _BLOCK, 0) >> index % _BLOCK & 1)

    def update(self, indices: list[int]) -> None:
        for index in indices:
            if index not in self:
                block = index // _BLOCK
                self._blocks[block] = self._blocks.get(block, 0) | 1 << index % _BLOCK
                self.count += 1
