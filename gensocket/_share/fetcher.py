"""A DataLoader's fetcher that takes from other runs what it would have read itself.

A stored result stands in for a read only if the dataset has the same fingerprint, the parts are the
same, and so is each file that the read opened and each generator that it drew from. Taking it moves
those generators on, and adds to the dataset what the read added, as to a cache.
"""

import contextlib
import functools
import io
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import get_worker_info

from gensocket._memory.recycle import keep_freed_batches
from gensocket._share import opened
from gensocket._share.entries import Entry
from gensocket._share.exchange import Exchange, Offer
from gensocket._share.inputs import Alone, Inputs
from gensocket._share.packing import collate_lazily
from gensocket._share.readers import Part, Reader, SeededReader
from gensocket._share.seats import OTHER_NUMBERS, store_at
from gensocket._source import draws

_CHECK_EVERY = 40
_JUDGED_AFTER, _QUICK, _MOST_OVERHEAD = 6, 0.001, 0.25
_STRIKES, _APART = 3, 20.0
_PEEKS = {"initial_seed", "get_rng_state", "getstate", "get_state", "fork_rng"}
"""Code that names one of these may depend on a generator without moving it."""


@dataclass
class Terms:
    """What a run tells its workers."""

    path: str
    seat: int
    since: int
    is_seeded: bool
    is_lasting: bool
    """Whether the dataset object that is read outlives the pass."""
    ahead: int
    """Batches that a worker may have sent unread, or 0 if it must send them whole."""
    samples: int
    """Roughly how many a worker reads in a pass."""
    done: Any = None
    """In a worker: the event by which torch tells it to end."""
    held: deque[list[io.FileIO]] = field(default_factory=deque)
    """The locks on the slots of those batches. They outlive a persistent worker's fetcher."""


def new_fetcher(terms: Terms, is_iterable: bool, dataset: Any, *options: Any) -> Any:
    """`options` are those of torch's fetchers."""
    if get_worker_info():
        keep_freed_batches()
    kind = SeededReader if terms.is_seeded else Reader
    new_reader = functools.partial(kind, is_iterable, dataset, *options)
    try:
        exchange = Exchange(store_at(terms.path), terms.seat, terms.since)
    except OSError:
        return new_reader()
    return _Fetcher(terms, exchange, Inputs(dataset, is_iterable, terms.is_lasting), new_reader)


class _Fetcher:
    def __init__(
        self, terms: Terms, exchange: Exchange, inputs: Inputs, new_reader: Callable[[], Reader]
    ) -> None:
        self._terms, self._exchange, self._inputs = terms, exchange, inputs
        self._shares = True
        self._trust: Counter[int] = Counter()
        """By seat: how many of its results to take before the next is checked."""
        self._strikes: Counter[int] = Counter()
        self._seconds = self._waited = 0.0
        self._samples = self._batch = self._size = 0
        with self._or_alone():
            if inputs.is_iterable:
                inputs.examine(self._limit)
        with inputs.reading():
            self._reader = new_reader()
        self._is_lazy = bool(terms.ahead) and self._reader.collates_by_default

    @property
    def _cost(self) -> float:
        """The seconds that this worker takes to read a batch."""
        return self._batch * self._seconds / (self._samples or 1)

    @property
    def _limit(self) -> float:
        """The seconds that a look may take: a tenth of reading a pass."""
        return max(1.0, 0.1 * self._cost * self._terms.samples / (self._batch or 1))

    def fetch(self, request: Any) -> Any:
        parts = self._reader.parts(request)
        results: list[Any] = []
        self._batch = max(self._batch, _count(parts))
        self._terms.held.append([])
        try:
            while rest := parts[len(results) :]:
                results += self._next(rest)
            is_lazy = self._is_lazy and self._terms.held[-1]
            return self._reader.collate(request, results, collate_lazily if is_lazy else None)
        finally:
            while len(self._terms.held) > self._terms.ahead:
                for lock in self._terms.held.popleft():
                    lock.close()

    def _next(self, parts: list[Part]) -> list[Any]:
        """The results of the first of `parts`, and of as many more as come the same way."""
        exchange, claim, check = self._exchange, None, None
        with self._or_alone():
            if self._is_worth_it() and (exchange.meet(parts[0].name) or self._inputs.owed):
                self._inputs.examine(self._limit)
                for offer in (offers := self._offers(parts[0])):
                    if not self._is_trusted(offer.seat):
                        check = offer
                    elif (results := self._take(offer, parts)) is not None:
                        return results
                if check is None:  # Read up to the next part that is on offer.
                    offered = (n for n, one in enumerate(parts) if n and exchange.offers(one.name))
                    parts = parts[: next(offered, len(parts))]
                with exchange.turn(parts[0].name):
                    if not set(exchange.offers(parts[0].name)) <= set(offers):
                        return []
                    claim = None if check else exchange.claim(_names(parts), self._size)
                    exchange.passed(_names(parts), claim[0] if claim else None)
            elif self._shares:
                exchange.passed(_names(parts))
        with contextlib.ExitStack() as unless_stored:
            if claim:
                unless_stored.enter_context(claim[1])
            self._make_up()
            if not (claim or check):
                return self._read(parts)
            results, entry = self._read_entry(parts)
            with self._or_alone():
                if entry and check:
                    self._compare(check, entry, results)
                elif entry and claim and (size := entry.write(exchange, *claim, results)):
                    self._size = size
                    self._terms.held[-1].append(claim[1])
                    unless_stored.pop_all()
                    if self._is_lazy and entry.is_plain and any(entry.extents):
                        return entry.load(self._terms.path, claim[0], range(len(parts)), True)
        return results

    def _read(self, parts: list[Part], files: opened.Files | None = None) -> list[Any]:
        self._exchange.count(_count(parts))
        if not self._shares:
            return self._reader.read(parts)
        began, self._shares = time.monotonic(), False  # If it fails, it may have done anything.
        with self._inputs.reading(files):
            results = self._reader.read(parts)
        self._seconds += time.monotonic() - began
        self._samples, self._shares = self._samples + _count(parts), True
        return results

    def _read_entry(self, parts: list[Part]) -> tuple[list[Any], Entry | None]:
        """The results, and what they followed from and left behind, if another can repeat that."""
        inputs = self._inputs
        key, then, before = inputs.key(), inputs.look, inputs.states()
        files: opened.Files = {}
        results, after = self._read(parts, files), inputs.states()
        with self._or_alone():
            look = inputs.examine(self._limit)
            peeks = look.words & _PEEKS and not self._terms.is_seeded
            leaves = after if peeks else draws.changed(before, after)
            needs = {place: before[place] for place in leaves}
            entry = Entry(key, [part.key for part in parts], needs, leaves, files)
            if look.digest == then.digest:
                return results, entry
            # A change that another process made may have come before the read, or after it.
            if not (inputs.is_iterable or look.volatile) and len(inputs.states()) == len(after):
                entry.changes = then.changes(), look.digest
                return results, entry
            self._exchange.explain("reading changes the dataset in a way that cannot be passed on")
        return results, None

    def _take(self, offer: Offer, parts: list[Part]) -> list[Any] | None:
        inputs, before = self._inputs, self._inputs.states()
        if not (found := self._open(offer, inputs.key(), [part.key for part in parts], before)):
            return None
        entry, places = found
        results = entry.load(self._terms.path, offer, places, self._is_lazy and entry.is_plain)
        if entry.changes:
            inputs.change(*entry.changes, self._limit)
        inputs.skip(parts := parts[: len(results)], before, entry)
        self._exchange.passed(_names(parts))
        self._exchange.count(_count(parts), offer.seat)
        self._trust[offer.seat] -= 1
        return results

    def _open(
        self, offer: Offer, key: bytes, parts: list[bytes], states: draws.States
    ) -> tuple[Entry, range] | None:
        """The offered entry and the places of the first parts in it, if it is this run's own."""
        if not (lock := self._exchange.open(offer, 0.05 + 3 * self._cost)):
            return None
        self._terms.held[-1].append(lock)
        entry = Entry.read(self._exchange.store, offer.slot)
        self._exchange.settle(offer, len(places := entry.places(parts)))
        if entry.key != key:
            reason = "other data: the datasets differ in their contents, code or settings"
        elif draws.changed(states, entry.needs):
            reason = OTHER_NUMBERS
        elif any(opened.stamp(path) != then for path, then in entry.files.items()):
            self._exchange.explain("the files change between the runs' reads")
            return None
        else:
            self._strikes[offer.seat] = 0
            return (entry, places) if places else None
        self._exchange.explain(reason)
        self._strikes[offer.seat] += 1
        if self._strikes[offer.seat] >= _STRIKES:
            self._exchange.part_from(offer.seat, reason, _APART)
        return None

    def _compare(self, offer: Offer, ours: Entry, results: list[Any]) -> None:
        """What no fingerprint shows, such as a file's contents, shows in the samples."""
        before = self._inputs.states() | ours.needs
        if found := self._open(offer, ours.key, ours.parts, before):
            entry, places = found
            is_alike = len(places) < len(results) or entry.leaves == ours.leaves
            if is_alike and entry.holds(self._exchange.store, offer.slot, places, results):
                self._trust[offer.seat] = _CHECK_EVERY
            else:
                reason = "the same read gave other samples: seed all that it draws from"
                self._exchange.part_from(offer.seat, reason)

    def _is_trusted(self, seat: int) -> bool:
        """A later check would mean making up for all that is owed."""
        return self._trust[seat] > 0 or (seat in self._trust and bool(self._inputs.owed))

    def _offers(self, part: Part) -> list[Offer]:
        """Rather than make up for owed reads, wait up to a quarter as long for a partner."""
        began, exchange, owed = time.monotonic(), self._exchange, len(self._inputs.owed)
        patience = min(0.5, 0.1 + owed * self._cost / 4 - self._waited) if owed else 0
        while not (offers := exchange.offers(part.name)) and exchange.awaited(part.name):
            if time.monotonic() - began >= patience:
                break
            time.sleep(0.002)
        self._waited = self._waited + time.monotonic() - began if owed else 0
        return offers

    def _make_up(self) -> None:
        for parts in self._inputs.making_up() if self._inputs.owed else ():
            if self._terms.done and self._terms.done.is_set():
                raise StopIteration  # The loop was left, and this was only a prefetch.
            self._reader.read(parts)

    def _is_worth_it(self) -> bool:
        looks = self._inputs.overheads
        if self._shares and self._samples >= _JUDGED_AFTER * self._batch and self._cost < _QUICK:
            raise Alone("reading a batch is quicker than sharing it")
        if len(looks) >= _JUDGED_AFTER:
            overhead, looks[:] = statistics.median(looks), []
            if overhead > self._cost * _MOST_OVERHEAD:
                raise Alone("comparing the dataset for each batch takes too long: give it workers")
        return self._shares

    @contextlib.contextmanager
    def _or_alone(self) -> Iterator[None]:
        """No fault in sharing reaches the script."""
        try:
            yield
        except Exception as error:
            self._shares = False
            reason = str(error) if isinstance(error, Alone) else f"it cannot be shared: {error!r}"
            self._exchange.withdraw(reason)


def _count(parts: list[Part]) -> int:
    return sum(part.samples for part in parts)


def _names(parts: list[Part]) -> list[int]:
    return [part.name for part in parts]
