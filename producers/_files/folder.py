"""What the image, audio and video folders share: threads that decode straight into the batch."""

import math
import os
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from gensocket.kit import Recycler, checks, derive_seed, opened, read_ahead, wait
from gensocket.producer import Producer
from gensocket.producers._files.files import BrokenFiles, Warnings, list_files
from gensocket.producers._files.labels import Labelled, check_classes, check_layout, label_by_folder

_MOST_THREADS = 16  # By default. Beyond that they mostly wait for the GIL.
_ROWS_PER_TASK = 16


@dataclass
class _Batch:
    indices: list[int]
    epoch: int
    columns: dict[str, np.ndarray]
    errors: dict[int, Exception] = field(default_factory=dict)
    tasks: list[Future[None]] = field(default_factory=list)

    def cancel(self) -> None:
        for task in self.tasks:
            task.cancel()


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
        self._classes = check_classes(classes)
        self._warnings = Warnings()
        self._files = Labelled([], [], [])
        self._pool: ThreadPoolExecutor | None = None

    def _load(self, path: str, rng: random.Random | None, row: dict[str, np.ndarray]) -> None:
        """Fill `row` from a file, in any thread. `rng` is `None` unless augmenting."""
        raise NotImplementedError

    def _accepts(self, path: str) -> bool:
        """Whether a file with one of the extensions is a sample."""
        return True

    def _claims(self, paths: list[str], others: list[str]) -> Collection[str]:
        """Which of the folder's other files belong to the samples."""
        self._broken.report_unread(self._root, paths, others, self._unread)
        return ()

    def _extras(self, indices: list[int], epoch: int) -> dict[str, Any]:
        """Fields of these samples that are not decoded from their files."""
        return {}

    def setup(self, device: torch.device, seed: int) -> None:
        self._warnings = Warnings()
        warn = self._warnings.add
        paths = list_files(self._root, self._extensions, warn, self._accepts, self._claims)
        if self._classes:
            files = label_by_folder(self._root, paths, self._classes, warn)
            paths = files.paths
        check_layout(self._root, paths, chosen=bool(self._classes))
        if self._wants_labels and not self._classes:
            files = label_by_folder(self._root, paths, None, warn)
        self._files = files if self._wants_labels else Labelled(paths, [], [])
        self.size = len(self._files.paths)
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
        with opened(read_ahead(begin, requests, depth, _Batch.cancel)) as begun:
            yield from map(self._finish, begun)

    def info(self) -> dict[str, Any]:
        classes = {"classes": self._files.classes} if self._files.classes else {}
        return {"skipped": len(self._broken), **classes, **self._warnings.info()}

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def _begin(self, indices: list[int], epoch: int) -> _Batch:
        count = len(indices)
        columns: dict[str, np.ndarray] = {}
        for name, (shape, dtype) in self._columns.items():
            memory = self._buffers.take_array(count * math.prod(shape) * np.dtype(dtype).itemsize)
            columns[name] = memory.view(dtype).reshape(count, *shape)
        batch = _Batch(indices, epoch, columns)
        # Tasks hold the parts and not the batch: a cycle would delay the reuse of its memory.
        fill: Callable[[range], None] = partial(self._fill, indices, epoch, columns, batch.errors)
        if self._pool is None:
            fill(range(count))
        else:
            step = max(1, min(_ROWS_PER_TASK, count // self._threads))
            for at in range(0, count, step):
                batch.tasks.append(self._pool.submit(fill, range(count)[at : at + step]))
        return batch

    def _fill(
        self,
        indices: list[int],
        epoch: int,
        columns: dict[str, np.ndarray],
        errors: dict[int, Exception],
        rows: range,
    ) -> None:
        for row in rows:
            index = indices[row]
            path = self._path(index)
            seed = derive_seed(self._seed, "sample", epoch, index)
            views = {name: column[row, ...] for name, column in columns.items()}
            try:
                self._load(path, random.Random(seed) if self._augment else None, views)
            except MemoryError:
                raise
            except Exception as error:  # Decoders raise all kinds on a damaged file.
                errors[row] = error.with_traceback(None)

    def _finish(self, batch: _Batch) -> dict[str, Any]:
        for task in batch.tasks:
            wait(task)
        indices, columns = batch.indices, batch.columns
        if batch.errors:
            for row in sorted(batch.errors):
                self._broken.report(self._path(indices[row]), batch.errors[row])
            kept = [row for row in range(len(indices)) if row not in batch.errors]
            for column in columns.values():
                for new, old in enumerate(kept):
                    column[new] = column[old]
            indices = [indices[row] for row in kept]
        made = {name: torch.from_numpy(column[: len(indices)]) for name, column in columns.items()}
        if self._files.classes:
            labels = [self._files.labels[index] for index in indices]
            made["label"] = torch.tensor(labels, dtype=torch.int64)
        extras = self._extras(indices, batch.epoch)
        return made | extras | {"index": torch.tensor(indices, dtype=torch.int64)}

    def _path(self, index: int) -> str:
        return os.path.join(self._root, self._files.paths[index])
