"""A DataLoader's fetch as *parts*, the pieces that one run can take from another."""

import hashlib
import os
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import Subset, default_collate, get_worker_info
from torch.utils.data._utils import fetch

from gensocket._base.seeds import derive_seed
from gensocket._share.fingerprint import Fingerprint
from gensocket._share.order import Request
from gensocket._source import draws
from gensocket.producers._dataset.seeding import seed_globals


class End:
    """The result of a part that lies past the end of an iterable."""


class Part(NamedTuple):
    key: bytes
    """All that tells it from the dataset's other parts."""
    index: Any
    samples: int

    @property
    def name(self) -> int:
        return int.from_bytes(self.key[:8], "little")


def _part(about: Any, index: Any, samples: int) -> Part:
    text = repr(about).encode(errors="backslashreplace")
    return Part(hashlib.blake2b(text, digest_size=16).digest(), index, samples)


class Reader:
    """A fetch is one part, read by torch's own fetcher."""

    def __init__(
        self, is_iterable: bool, dataset: Any, is_batched: bool, collate_fn: Any, drop_last: bool
    ) -> None:
        self._dataset, self._is_iterable, self._is_batched = dataset, is_iterable, is_batched
        self._collate_fn = collate_fn
        self.collates_by_default = is_batched and collate_fn is default_collate
        self._drop_last, self._position = drop_last, 0
        worker = get_worker_info()
        self._worker = (worker.id, worker.num_workers) if worker else (0, 1)
        self._start()

    def fetch(self, request: Any) -> Any:
        return self.collate(request, self.read(self.parts(request)), None)

    def parts(self, request: Any) -> list[Part]:
        samples = len(request) if self._is_batched and hasattr(request, "__len__") else 1
        if self._is_iterable:
            self._position += 1
            about: Any = self._worker, self._position, samples, self._drop_last
        else:
            about = _exactly(request)
        return [_part((self._is_batched, about), request, samples)]

    def read(self, parts: Sequence[Part]) -> list[Any]:
        return [self._read(part.index) for part in parts]

    def collate(self, request: Any, results: list[Any], instead: Any) -> Any:
        if results[0] is End:
            raise StopIteration
        return (instead or self._collate_fn)(results[0])

    def _start(self) -> None:
        self._fetcher = self._new_fetcher(self._is_batched)

    def _new_fetcher(self, is_batched: bool) -> Any:
        kind = fetch._IterableDatasetFetcher if self._is_iterable else fetch._MapDatasetFetcher
        return kind(self._dataset, is_batched, lambda samples: samples, self._drop_last)

    def _read(self, index: Any) -> Any:
        try:
            return self._fetcher.fetch(index)
        except StopIteration:
            return End


class SeededReader(Reader):
    """A sample is a part, with random numbers of its own. The generators are left as they were."""

    def _start(self) -> None:
        inner = self._dataset
        while type(inner) is Subset:
            inner = inner.dataset
        is_joint = not self._is_iterable and getattr(inner, "__getitems__", None)
        self._is_cut = self._is_batched and not is_joint
        # An iterable's own generators may be seeded alike in all workers, to split one shuffle.
        held = {} if self._is_iterable else Fingerprint(self._dataset, seconds=0).generators
        self._own = [*held.values(), *draws.on_gpus()][len(draws.GLOBAL) if held else 0 :]
        self._fetcher, self._has_ended = None, False

    def parts(self, request: Request) -> list[Part]:
        if self._is_iterable:
            first, count = self._position, len(request.index) if self._is_cut else 1
            self._position += count
            places = range(first, self._position)
            return [_part((request.epoch, self._worker, place), None, 1) for place in places]
        if not self._is_cut:
            about = request.epoch, _exactly(request.index), request.repeats
            return [_part(about, request.index, len(request.repeats))]
        pairs = zip(request.index, request.repeats, strict=True)
        return [_part((request.epoch, _exactly(index), n), index, 1) for index, n in pairs]

    def read(self, parts: Sequence[Part]) -> list[Any]:
        with draws.restored([*draws.GLOBAL, *self._own]):
            return [End if self._has_ended else self._read_seeded(part) for part in parts]

    def collate(self, request: Request, results: list[Any], instead: Any) -> Any:
        samples = [result for result in results if result is not End]
        if not samples or (self._drop_last and len(samples) < len(results)):
            raise StopIteration
        with draws.restored(draws.GLOBAL):
            seed_globals(repr(request.epoch), repr((_exactly(request.index), request.repeats)))
            return (instead or self._collate_fn)(samples if self._is_cut else samples[0])

    def _read_seeded(self, part: Part) -> Any:
        seed_globals(key := part.key.hex())
        for place, generator in enumerate(self._own):
            draws.reseed(generator, derive_seed(key, place))
        self._fetcher = self._fetcher or self._new_fetcher(self._is_batched and not self._is_cut)
        result = self._read(part.index)
        self._has_ended = result is End and self._is_iterable
        return result


def _exactly(index: Any) -> Any:
    """A value whose `repr` leaves nothing of `index` out."""
    if type(index) in (int, str, type(None)):
        return index
    if type(index) in (list, tuple):
        return type(index)(map(_exactly, index))
    if hasattr(index, "tolist"):
        return type(index).__name__, index.tolist()
    try:
        return pickle.dumps(index, 5)
    except (pickle.PicklingError, TypeError, AttributeError):  # Then it is like no other.
        return os.urandom(16)
