"""What the image, audio and video folders share: threads that decode straight into the batch."""

import math
import os
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from gensocket.kit import Recycler, checks, derive_seed, opened, read_ahead, wait
from gensocket.producer import Producer
from gensocket.producers._files import labels as layout
from gensocket.producers._files.files import BrokenFiles, Warnings, list_files

_MOST_THREADS = 16  # By default. Beyond that they mostly wait for the GIL.
_ROWS_PER_TASK = 16


class _Batch(NamedTuple):
    indices: list[int]
    columns: dict[str, np.ndarray]
    errors: dict[int, Exception]
    """By row."""


class Folder(Producer):
    """A file per sample. A subclass says which files, which columns, and how to fill a row."""

    _extensions: ClassVar[frozenset[str]]
    _unread: ClassVar[Collection[str]] = ()
    """Suffixes of samples that cannot be decoded, and so must not be passed over."""
    _columns: dict[str, tuple[tuple[int, ...], type]]
    """The shape and dtype of one sample's fields."""

    def __init__(
        self,
        *,
        root: str | os.PathLike[str],
        augment: bool = True,
        labels: bool = True,
        classes: Sequence[str | int] | None = None,
        batch_size: int = 64,
        shuffle: bool = True,
        drop_last: bool = False,
        num_workers: int | None = None,
        on_error: str = "raise",
    ) -> None:
        self.batch_size = checks.whole("batch_size", batch_size)
        self.shuffle = checks.flag("shuffle", shuffle)
        self.drop_last = checks.flag("drop_last", drop_last)
        self._root = checks.location("root", root)
        self._wants_labels = checks.flag("labels", labels)
        self._augment = checks.flag("augment", augment)
        self._num_workers = (
            None if num_workers is None else checks.whole("num_workers", num_workers, 0)
        )
        self._broken = BrokenFiles(on_error)
        self._classes = layout.check_classes(classes)
        self._warnings = Warnings()
        self._numbers: dict[str | None, int] = {}
        self._pool: ThreadPoolExecutor | None = None

    def _load(self, path: str, rng: random.Random | None, row: dict[str, np.ndarray]) -> None:
        """Fill `row` from a file, in any thread. `rng` is `None` unless augmenting."""
        raise NotImplementedError

    def _is_sample(self, path: str) -> bool:
        return os.path.splitext(path)[1].lower() in self._extensions

    def _read_others(self, samples: list[str], others: list[str]) -> Collection[str]:
        """Read what the folder's other files say of its samples, and return those files."""
        return ()

    def _extras(self, indices: list[int], epoch: int) -> dict[str, Any]:
        """Fields of these samples that are not decoded from their files."""
        return {}

    def setup(self, device: torch.device, seed: int) -> None:
        self._warnings = Warnings()
        root, classes, warn = self._root, self._classes, self._warnings.add
        found, others = list_files(root, self._is_sample, self._extensions)
        self._broken.report_unread(root, found, others, self._unread)
        self._paths = layout.keep_classes(root, found, classes, warn) if classes else found
        layout.check_layout(root, self._paths, chosen=bool(classes))
        if self._wants_labels:
            classes = classes or layout.find_classes(root, found, warn)
            self._numbers = {name: number for number, name in enumerate(classes)}
        read = self._read_others(found, others)
        self._warnings.add_unread(root, [path for path in others if path not in read])
        self.size = len(self._paths)
        self._seed = seed
        self._buffers = Recycler(keep=4)
        cores = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        self._threads = cores if self._num_workers is None else self._num_workers
        if self._threads:
            self._pool = ThreadPoolExecutor(self._threads, "gensocket-decode")

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[dict[str, Any]]:
        # Enough to keep every thread busy while the caller handles a batch.
        depth = 1 + math.ceil(self._threads / self.batch_size)
        begin = partial(self._begin, epoch=epoch)
        with opened(read_ahead(begin, requests, depth, _cancel)) as begun:
            yield from (self._finish(*one, epoch) for one in begun)

    def info(self) -> dict[str, Any]:
        classes = {"classes": list(self._numbers)} if self._numbers else {}
        return {"skipped": len(self._broken), **classes, **self._warnings.info()}

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def _begin(self, indices: list[int], epoch: int) -> tuple[_Batch, list[Future[None]]]:
        batch, count = _Batch(indices, {}, {}), len(indices)
        for name, (shape, dtype) in self._columns.items():
            memory = self._buffers.take_array(count * math.prod(shape) * np.dtype(dtype).itemsize)
            batch.columns[name] = memory.view(dtype).reshape(count, *shape)
        if self._pool is None:
            self._fill(batch, epoch, range(count))
            return batch, []
        step = max(1, min(_ROWS_PER_TASK, count // self._threads))
        parts = (range(count)[at : at + step] for at in range(0, count, step))
        return batch, [self._pool.submit(self._fill, batch, epoch, rows) for rows in parts]

    def _fill(self, batch: _Batch, epoch: int, rows: range) -> None:
        for row in rows:
            index = batch.indices[row]
            seed = derive_seed(self._seed, "sample", epoch, index)
            views = {name: column[row, ...] for name, column in batch.columns.items()}
            try:
                self._load(self._path(index), random.Random(seed) if self._augment else None, views)
            except MemoryError:
                raise
            except Exception as error:  # Decoders raise all kinds on a damaged file.
                batch.errors[row] = error.with_traceback(None)

    def _finish(self, batch: _Batch, tasks: list[Future[None]], epoch: int) -> dict[str, Any]:
        for task in tasks:
            wait(task)
        for row in sorted(batch.errors):
            self._broken.report(self._path(batch.indices[row]), batch.errors[row])
        indices = [index for row, index in enumerate(batch.indices) if row not in batch.errors]
        made = {
            name: torch.from_numpy(np.delete(rows, list(batch.errors), 0) if batch.errors else rows)
            for name, rows in batch.columns.items()
        }
        if self._numbers:
            labels = [self._numbers[layout.class_of(self._paths[index])] for index in indices]
            made["label"] = torch.tensor(labels, dtype=torch.int64)
        extras = self._extras(indices, epoch)
        return made | extras | {"index": torch.tensor(indices, dtype=torch.int64)}

    def _path(self, index: int) -> str:
        return os.path.join(self._root, self._paths[index])


def _cancel(begun: tuple[_Batch, list[Future[None]]]) -> None:
    for task in begun[1]:
        task.cancel()
