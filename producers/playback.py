"""Serving a recording."""

import functools
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gensocket.kit import Samples, Splitter, UsageError, checks, copy_batch, derive_seed
from gensocket.producer import Producer
from gensocket.producers._recording.codec import column_lists
from gensocket.producers._recording.reader import Reader

__all__ = ["Playback"]

logger = logging.getLogger(__name__)

_MAPPED_BATCHES = 8192


class Playback(Producer):
    """The batches that `Record` wrote, bit for bit; or its samples, with `shuffle` or `batch_size`.

    It is indexed unless that would change the batches. Where their shapes differ, samples stay in
    their recorded batches, and `shuffle` reorders those.
    """

    def __init__(
        self, *, path: str | os.PathLike[str], batch_size: int | None = None, shuffle: bool = False
    ) -> None:
        self._folder = Path(checks.location("path", path))
        self.batch_size = 0 if batch_size is None else checks.whole("batch_size", batch_size)
        self.shuffle = checks.flag("shuffle", shuffle)
        self._reader: Any = None
        self._samples: Any = None
        self._indexed = True

    def setup(self, device: torch.device, seed: int) -> None:
        self._reader = reader = Reader(self._folder)
        self._seed = seed
        self._samples = functools.lru_cache(_MAPPED_BATCHES)(self._split)
        self._starts = np.cumsum([0, *reader.counts])
        self.size, recorded = int(self._starts[-1]), max(reader.counts)
        self._lists: dict[Any, bool] = {}
        if "rows_are_samples" not in reader.manifest:  # An older recording may not mark its lists.
            self._lists = column_lists(reader.batch(0), reader.counts[0])
        elif not reader.manifest["rows_are_samples"]:
            self.rows_are_samples = reader.joinable = False
        try:
            reader.joinable = reader.joinable and self._samples(0).count == reader.counts[0]
        except UsageError:
            reader.joinable = False
        if not reader.joinable and self.batch_size not in (0, recorded):
            raise UsageError(
                f"The batches at {str(self._folder)!r} differ in shape or fields, or cannot be "
                "cut, so they can only be served as recorded. Leave batch_size null."
            )
        regular = all(count == recorded for count in reader.counts[:-1])
        self._indexed = reader.joinable and (regular or self.shuffle or self.batch_size > 0)
        self.batch_size = self.batch_size or recorded
        if not reader.manifest["complete"]:
            logger.warning("This recording was stopped early. It has %d samples.", self._starts[-1])

    @property
    def indexed(self) -> bool:
        return self._indexed

    def __len__(self) -> int:
        """Batches in an epoch, once set up. `size` does not tell, if they are uneven."""
        even = -(-(self.size or 0) // (self.batch_size or 1))
        return even if self._indexed else len(self._reader.counts)

    def __bool__(self) -> bool:
        return True

    def make(self, indices: list[int], epoch: int) -> Any:
        numbers = self._starts.searchsorted(indices, side="right") - 1
        rows = indices - self._starts[numbers]
        # Neighbours in one recorded batch are read as one slice.
        breaks = np.flatnonzero((np.diff(numbers) != 0) | (np.diff(rows) != 1)) + 1
        edges = [0, *breaks.tolist(), len(indices)]
        parts = [
            self._samples(int(numbers[a])).take(slice(int(rows[a]), int(rows[a]) + b - a))
            for a, b in itertools.pairwise(edges)
        ]
        # A copy, so that a stage that changes a batch in place does not change the next epoch.
        return copy_batch((parts[0] if len(parts) == 1 else Samples.join(parts)).batch())

    def _split(self, number: int) -> Samples:
        batch, count = self._reader.batch(number), self._reader.counts[number]
        return Splitter().split(batch, count, lists=self._lists)

    def batches(self, epoch: int) -> Iterator[Any]:
        numbers = np.arange(len(self._reader.counts))
        if self.shuffle:
            np.random.default_rng(derive_seed(self._seed, "playback", epoch)).shuffle(numbers)
        for number in numbers.tolist():
            is_split = self._reader.joinable
            yield copy_batch(
                self._split(number).batch() if is_split else self._reader.batch(number)
            )

    def info(self) -> dict[str, Any]:
        if self._reader is None:
            return {}
        manifest = self._reader.manifest
        about = {key: manifest.get(key) for key in ("version", "complete", "seed", "config")}
        return {**manifest["info"], "recording": {**about, "samples": int(self._starts[-1])}}

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._samples = None
