"""Making each sample once, and reading it from disk from then on."""

import itertools
import json
import logging
import math
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gensocket.kit import Description, Stage, UsageError, chain, checks, learners, opened, tee
from gensocket.producers._cache.key import Key, built_in, file_for
from gensocket.producers._cache.maker import Maker, Rows
from gensocket.producers._cache.store import Store, other_facts
from gensocket.producers._cache.trials import Trials, refuse_augmenting

__all__ = ["Cache"]

logger = logging.getLogger(__name__)

_LONGEST_GAP = 64


class Cache(Stage):
    """Serves an indexed source's samples from the folder `path`, and adds those that it lacks.

    A change to the source's code, arguments, files or models, or to the seed or `version`, starts
    another file there. `freeze` allows a source that differs by epoch, and keeps its epoch 0.
    Where a user's code runs, a few stored samples are made again now and then, and compared.
    """

    def __init__(
        self,
        *,
        source: Any,
        path: str | os.PathLike[str],
        max_gb: float | None = 20,
        version: str | float | None = None,
        freeze: bool = False,
        batch_size: int | None = None,
    ) -> None:
        super().__init__(source, batch_size)
        if not isinstance(version, str | int | float | None):
            raise UsageError(f"version must be a text or a number, not {version!r}.")
        if any(built_in(part) == "Record" for part in chain(self.source)):
            raise UsageError(
                "A recorder under a cache would miss the cached samples. Put it around the cache."
            )
        self._check_indexed()
        self._cache_folder = checks.location("path", path)
        self._cache_bytes = math.inf
        if max_gb not in (None, math.inf):
            self._cache_bytes = checks.number("max_gb", max_gb, above=0) * 1e9
        self._version, self._freeze = version, checks.flag("freeze", freeze)
        self._store: Any = None
        self._saved_info: dict[str, Any] | None = None
        """The source's info from an earlier run, for as long as it is not set up."""
        self._hits = self._misses = 0
        self._skipped: set[int] = set()
        self._warned = False

    def setup(self, device: torch.device, seed: int) -> None:
        self._device, self._seed = device, seed
        self._key = Key(self.source, device, seed, self._version)
        if not self._freeze:
            refuse_augmenting(self.source, self._key.told_epoch)
        wanted = vars(self).get("batch_size")
        self._open(self._key.now())
        known = self._store.note(f"source {self._key.order}") or {}
        if known and (wanted or known["batch_size"]) and self._can_wait(known):
            self.size, self.shuffle, self.drop_last, self.endless = known["outline"]
            self.batch_size, self._saved_info = wanted or known["batch_size"], known["info"]
        else:
            self._first_setup(wanted, known.get("batch_size"))
        logger.info("Caching samples in %s", self._store.file)

    def _can_wait(self, known: dict[str, Any]) -> bool:
        """Whether the source's setup can be left until a sample is missing."""
        size = known["outline"][0]
        if known["own_order"] or self._compares:
            return False
        # Loading a model switches off weight initialisation for the whole process, and on
        # another thread than the main one a trainer may be building its own meanwhile.
        is_main = threading.current_thread() is threading.main_thread()
        return is_main or (size is not None and self._store.has_all(size))

    def _first_setup(self, wanted: int | None, usual: int | None) -> None:
        self._saved_info = None
        super().setup(self._device, self._seed)
        self._check_indexed()
        if (facts := self._key.now()).digest != self._facts.digest:  # It downloaded something.
            self._open(facts)
        store = self._store
        if not store.note("facts"):
            others = other_facts(store.file).values()
            if changes := min(map(facts.differences, others), key=len, default=[]):
                logger.info("Starting a new cache file, since %s.", "; ".join(changes[:3]))
        if self.size and not (self._freeze or self._is_checked):  # An endless one has one epoch.
            self._trials.check_steady(self.size)
        if self._compares:
            self._trials.check_stored(0)
        store.set_note("facts", _json(facts.facts))
        store.set_note("frozen" if self._freeze else "steady", _json(self._key.stamp))
        known = {
            "outline": [self.size, self.shuffle, self.drop_last, self.endless],
            "batch_size": usual if wanted else self.batch_size,
            "own_order": bool(self.shuffle) and self.epoch_order(0) is not None,
            "info": self.source.info(),
        }
        store.set_note(f"source {self._key.order}", _json(known))

    def _open(self, facts: Description) -> None:
        self._close_store()
        self._facts = facts
        self._store = store = Store(file_for(facts, self._cache_folder), self._cache_bytes)
        self._is_checked = store.note("frozen" if self._freeze else "steady") == self._key.stamp
        self._compares = self._key.has_own_code or (store.note("facts") and not self._is_checked)
        self._maker = Maker(self.source, store, self._device)
        self._trials = Trials(self._maker, self._freeze)

    def _late_setup(self) -> None:
        if self._saved_info is None:
            return
        size = self.size
        super().setup(self._device, self._seed)
        changes = self._key.now().differences(self._facts.facts)
        if changes or self.size != size:
            raise UsageError(
                f"The source is no longer the one that was cached: {(changes or ['its size'])[0]}. "
                "Start the server again, with a new version= if it then says the same."
            )
        self._saved_info = None

    def _check_indexed(self) -> None:
        if learners(self.source):
            raise UsageError(
                "A cache would keep samples that old weights made, since its source has a learner. "
                "Leave one of them out, or keep what was served with producer=record."
            )
        if not self.source.indexed:
            raise UsageError(
                "A cache finds samples by their index, but this source yields batches in its own "
                "order. Cache the indexed source under it, as in Replay(source=Cache(...)). Or "
                "keep its batches with producer=record, and serve them with producer=playback."
            )

    def epoch_order(self, epoch: int) -> Any:
        return super().epoch_order(epoch) if self._saved_info is None else None

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        asked = (list(map(int, request)) for request in requests)
        for first in asked:
            if len(stored := self._store.samples(first)) == len(set(first)):
                yield self._batch(first, epoch, stored, 0)
                continue
            self._late_setup()
            ours, theirs = tee(self._plans(itertools.chain([first], asked)))
            wanted = (missing for _, missing in theirs if missing)
            with opened(self.source.make_many(wanted, 0), self.source) as batches:
                for indices, missing in ours:
                    rows = {}
                    if missing:
                        if (made := next(batches, None)) is None:
                            raise UsageError("The cache's source gave no batch for a request.")
                        rows = self._maker.keep(self._maker.rows(made, missing))
                    yield self._batch(indices, epoch, rows, len(missing))

    def _plans(self, requests: Iterator[list[int]]) -> Iterator[tuple[list[int], list[int]]]:
        """Each request with the samples that are missing, until none have been for a while.

        A source that reads ahead must not look through endless cached requests for its next.
        """
        gap = 0
        for indices in requests:
            present = self._store.present(indices)
            missing = [index for index in dict.fromkeys(indices) if index not in present]
            yield indices, missing
            if (gap := 0 if missing else gap + 1) == _LONGEST_GAP:
                return

    def _batch(self, indices: list[int], epoch: int, rows: Rows, misses: int) -> Any:
        if self._compares and misses < len(indices):
            self._trials.check_if_due(epoch)
        if unread := [index for index in indices if index not in rows]:
            rows |= self._store.samples(unread)
        if damaged := [index for index in dict.fromkeys(unread) if index not in rows]:
            self._late_setup()
            rows |= self._maker.keep(self._maker.made(damaged, len(damaged), 0))
        self._misses += misses + len(damaged)
        self._hits += len(indices) - misses - len(damaged)
        self._skipped.update(index for index, row in rows.items() if row is None)
        if self._store.stopped and not self._warned:
            self._warned = True
            logger.warning("%s", self._store.stopped)
        return self._maker.batch([row for index in indices if (row := rows[index]) is not None])

    def info(self) -> dict[str, Any]:
        info = dict(self.source.info() if self._saved_info is None else self._saved_info)
        if self._skipped:
            info["skipped"] = max(info.get("skipped", 0), len(self._skipped))
        if self._store is not None and self._store.stopped:
            info["warnings"] = [*info.get("warnings", ()), self._store.stopped]
        return info | {"cache_hits": self._hits, "cache_misses": self._misses}

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._close_store()

    def _close_store(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            store.close()


def _json(value: Any) -> bytes:
    return json.dumps(value, default=_plain).encode()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
