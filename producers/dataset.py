"""Any torch dataset as a producer."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import default_collate

from gensocket import PerSample
from gensocket.kit import UsageError, Workers, checks
from gensocket.producer import Producer
from gensocket.producers._dataset.loading import Description, Loading, with_pixels, with_split
from gensocket.producers._pixel_option import check_pixels, pixels_info

__all__ = ["DatasetProducer"]


class DatasetProducer(Producer):
    """Serves a map-style dataset (indexed) or an iterable one (sequential).

    `dataset` is a dataset, or a class or function that `setup` calls to build one, passing
    `split` and `pixels` on. The global Python, NumPy and torch generators are seeded for each
    sample from the seed, the epoch and the sample's index, so `num_workers` never changes a batch.
    A pass over an iterable dataset is read by one process, and the workers share its `transform`
    and `collate_fn`.
    """

    def __init__(
        self,
        *,
        dataset: Any,
        split: str = "train",
        batch_size: int = 64,
        shuffle: bool | None = None,
        drop_last: bool = False,
        endless: bool = False,
        num_workers: int = 0,
        transform: Callable[[Any], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pixels: str = "float32",
    ) -> None:
        checks.function("transform", transform)
        checks.function("collate_fn", collate_fn)
        self.batch_size = checks.whole("batch_size", batch_size)
        self.drop_last = checks.flag("drop_last", drop_last)
        self.endless = checks.flag("endless", endless)
        self._wants_shuffle = None if shuffle is None else checks.flag("shuffle", shuffle)
        self._num_workers = checks.whole("num_workers", num_workers, least=0)
        self._pixels = check_pixels(pixels)
        self._parts = with_pixels(with_split(dataset, split), pixels), transform, collate_fn
        self.collate_fn = collate_fn or default_collate
        """As on a DataLoader."""
        self.rows_are_samples = collate_fn in (None, default_collate, PerSample)
        self._description: Description | None = None
        self._started: list[Workers] = []

    @property
    def indexed(self) -> bool:
        """Whether the dataset is map-style. Known after `setup`."""
        return self._description is None or self._description.indexed

    def setup(self, device: torch.device, seed: int) -> None:
        self.close()
        self._loading = loading = Loading(*self._parts, seed, self._pixels)
        self._makers = self._start(loading, 0)
        self._readers = [self._makers]
        """Of an iterable dataset, and idle. Each pass needs a dataset to itself."""
        self._description = found = self._makers.call("describe")
        loading.features = found.features
        if self._wants_shuffle and not found.indexed:
            raise UsageError(
                "An iterable dataset keeps its own order. Set shuffle=null, and shuffle inside "
                "the dataset."
            )
        self.shuffle = found.indexed and self._wants_shuffle is not False
        if self.endless and found.indexed:
            raise UsageError("endless is for iterable datasets, and this one is map-style.")
        self.size = None if self.endless else found.size
        if self.size is not None and self.drop_last:
            if self.size < self.batch_size:
                raise UsageError(
                    f"drop_last leaves no batch of {self.batch_size} in {self.size} samples. "
                    "Lower batch_size."
                )
            if not found.indexed:
                self.size -= self.size % self.batch_size
        # Off the main thread, one worker has been started already.
        if self._num_workers > (threading.current_thread() is not threading.main_thread()):
            if found.indexed:
                self._makers.close()
            self._makers = self._start(loading, self._num_workers)

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        yield from self._makers.map("make", ((indices, epoch) for indices in requests))

    def batches(self, epoch: int) -> Iterator[Any]:
        idle = self._readers
        reader = idle.pop() if idle else self._start(self._loading.for_another_pass(), 1)
        try:
            yield from self._makers.map("finish", self._read(reader, epoch))
        finally:
            idle.append(reader)

    def info(self) -> dict[str, Any]:
        classes = self._description and self._description.classes
        return ({"classes": classes} if classes else {}) | pixels_info(self._pixels)

    def close(self) -> None:
        while self._started:
            self._started.pop().close()

    def _start(self, loading: Loading, count: int) -> Workers:
        self._started.append(Workers(loading, count))
        return self._started[-1]

    def _read(self, reader: Workers, epoch: int) -> Iterator[tuple[list[Any], int, int]]:
        step = self.batch_size
        for first in itertools.count(0, step):
            samples = reader.call("read", epoch, first, step)
            is_full = len(samples) == step
            if is_full or (samples and not self.drop_last):
                yield samples, epoch, first
            elif first == 0:
                raise UsageError(
                    f"The dataset gave {len(samples)} samples in epoch {epoch}, which makes no "
                    "batch. Check its path, drop_last, and that each iter() starts it afresh."
                )
            if not is_full:
                return
