"""All that a worker's next read depends on, apart from its indices.

That is the dataset's fingerprint and the generators' states. For an iterable it is also its past:
how it began, and what it has drawn and opened since. Taking a result does not move an iterator, so
those reads are *owed*, and are made up for before the next real one.
"""

import contextlib
import hashlib
import pickle
import time
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from gensocket._share import opened
from gensocket._share.entries import Entry
from gensocket._share.fingerprint import Fingerprint
from gensocket._share.readers import Part
from gensocket._source import draws

_CHANGED = "the script changes the dataset during a pass"
_DEEP_LOOKS = 0.02
"""The part of a worker's time that goes into digesting bulk again."""


class Alone(Exception):
    """Why the rest of the pass is loaded alone."""


class Inputs:
    def __init__(self, dataset: Any, is_iterable: bool, is_lasting: bool) -> None:
        """`is_lasting` says that this dataset object outlives the pass."""
        self._dataset, self.is_iterable, self._is_lasting = dataset, is_iterable, is_lasting
        self.look = self._owed_under = Fingerprint(None)
        self.owed: list[tuple[list[Part], draws.States]] = []
        self.overheads: list[float] = []
        """The seconds that each look took, of those that every read needs."""
        self._past = self._shared = b""
        self._looks, self._next_deep = 0, 0.0
        self._left: draws.States = {}

    @property
    def _is_sealed(self) -> bool:
        """Whether only its iterator changes it, apart from shared values, and no one sees that."""
        return bool(self._past) and not self._is_lasting

    def examine(self, seconds: float) -> Fingerprint:
        """Bulk is digested around the first read, and then as often as costs little. With no
        workers that is always, since the script may change it between two batches.
        """
        if self._is_sealed:
            if Fingerprint(self.look.volatile).digest != self._shared:
                raise Alone(_CHANGED)
            return self.look
        began, in_worker = time.thread_time(), get_worker_info() is not None
        is_extra = self._looks < 2 or (in_worker and time.monotonic() > self._next_deep)
        try:
            look = Fingerprint(self._dataset, seconds, self.look, is_extra or not in_worker)
        except TimeoutError:
            raise Alone("the dataset holds too much to compare: keep its data in files") from None
        if look.unseen:
            fix = "leave it out in __getstate__ if no sample depends on it"
            raise Alone(f"the dataset holds a {look.unseen[0]}, which cannot be compared: {fix}")
        if self.owed and look.digest != self._owed_under.digest:
            raise Alone(_CHANGED)
        if is_extra:
            self._next_deep = time.monotonic() + (time.thread_time() - began) / _DEEP_LOOKS
        else:
            self.overheads.append(time.thread_time() - began)
        self.look, self._looks = look, self._looks + 1
        if self.is_iterable and not self._past:
            self._past, self._shared = look.digest, Fingerprint(look.volatile).digest
        return look

    def key(self) -> bytes:
        """All but the generators."""
        worker, words, own = get_worker_info(), self.look.words, None
        if worker and "get_worker_info" in words:
            own = worker.id, worker.num_workers, worker.seed if "seed" in words else None
        return self.look.digest + self._past + repr(own).encode()

    def states(self) -> draws.States:
        return draws.states(self._generators())

    @contextlib.contextmanager
    def reading(self, files: opened.Files | None = None) -> Iterator[None]:
        """Around a read, whose `files` are noted. An iterator may keep all that it comes by."""
        if not self._past:
            with contextlib.nullcontext() if files is None else opened.watching(files):
                yield
            return
        before, files = self.states(), {} if files is None else files
        with opened.watching(files):
            yield
        drawn = [(place, before.get(place)) for place in draws.changed(before, self.states())]
        if drawn or files:
            seen = pickle.dumps(drawn) + ascii(files).encode()
            self._past = hashlib.sha256(self._past + seen).digest()

    def skip(self, parts: list[Part], before: draws.States, entry: Entry) -> None:
        """Leave things as a read of `parts` would have."""
        if self.is_iterable:
            self.owed.append((parts, draws.changed(self._left if self.owed else {}, before)))
            self._left, self._owed_under = before | entry.leaves, self.look
        with self.reading(entry.files):
            draws.put(self._generators(), entry.leaves)

    def change(self, changes: bytes, becomes: bytes, seconds: float) -> None:
        """Change the dataset as another's read did. If it does not come out the same, undo that."""
        with contextlib.ExitStack() as unless_same:
            unless_same.callback(self.look.undo)
            self.look.apply(changes)
            if self.examine(seconds).digest != becomes:
                raise Alone("reading changes the dataset in a way that cannot be passed on")
            unless_same.pop_all()

    def making_up(self) -> Iterator[list[Part]]:
        """The owed reads, each with the generators and the dataset as they were then."""
        owed, self.owed, generators = self.owed, [], self._generators()
        then = contextlib.nullcontext() if self._is_sealed else self._owed_under.rewound()
        with then, draws.restored(generators):
            for parts, states in owed:
                draws.put(generators, states)
                yield parts

    def _generators(self) -> list[Any]:
        return [*self.look.generators.values(), *draws.on_gpus()]
