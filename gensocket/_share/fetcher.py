"""A DataLoader's fetcher that takes from other runs what it would have read itself.

A stored result stands in for a read only if the dataset has the same fingerprint, the parts are the
same, and each generator that the read drew from is in the same state. Taking it moves those
generators on, and adds to the dataset what the read added, as to a cache. A read that moves an
iterator, or changes the dataset in another way, is *owed*: it is made up for before the next one.
"""

import contextlib
import functools
import hashlib
import io
import pickle
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate, get_worker_info

from gensocket._memory.recycle import keep_freed_batches
from gensocket._share import draws
from gensocket._share.entries import Entry
from gensocket._share.exchange import Exchange, Offer
from gensocket._share.fingerprint import Fingerprint
from gensocket._share.packing import collate_lazily
from gensocket._share.readers import Part, Reader, SeededReader
from gensocket._share.seats import store_at

_CHECK_EVERY = 40
_JUDGED_AFTER, _QUICK, _MOST_OVERHEAD, _DEEP_LOOKS = 6, 0.001, 0.25, 0.02
_STRIKES, _APART = 3, 20.0
_PEEKS = {"initial_seed", "get_rng_state", "getstate", "get_state", "fork_rng"}
"""Code that names one of these may depend on a generator without moving it."""


class _Alone(Exception):
    """Why the rest of the pass is loaded alone."""


@dataclass
class Terms:
    """What a run tells its workers."""

    path: str
    seat: int
    since: int
    rank: tuple[int, int]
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
    is_lazy = bool(terms.ahead) and options[0] and options[1] is default_collate
    return _Fetcher(terms, exchange, dataset, new_reader, is_iterable, is_lazy)


class _Fetcher:
    def __init__(
        self,
        terms: Terms,
        exchange: Exchange,
        dataset: Any,
        new_reader: Callable[[], Reader],
        is_iterable: bool,
        is_lazy: bool,
    ) -> None:
        self._terms, self._exchange, self._dataset = terms, exchange, dataset
        self._is_iterable, self._is_lazy = is_iterable, is_lazy
        self._shares = True
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._trust: Counter[int] = Counter()
        """By seat: how many of its results to take before the next is checked."""
        self._strikes: Counter[int] = Counter()
        self._owed: list[tuple[list[Part], draws.States]] = []
        self._look: Fingerprint | None = None
        self._then: Fingerprint | None = None
        """The look under which reads are owed, if the script may have changed the dataset since."""
        self._state = self._past = b""
        """The digests of the dataset once nothing is owed, and of what its iterator has seen."""
        self._left: draws.States = {}
        self._size = 0
        with self._or_alone():
            if is_iterable:
                self._past = self._examine(deep=True).digest
        before = self._states() if is_iterable and self._shares else {}
        self._reader = new_reader()
        if before:
            self._note_draws(before, self._states())

    def fetch(self, request: Any) -> Any:
        parts = self._reader.parts(request)
        results: list[Any] = []
        self._counts["batch"] = max(self._counts["batch"], sum(part.samples for part in parts))
        locks: list[io.FileIO] = []
        self._terms.held.append(locks)
        try:
            while rest := parts[len(results) :]:
                results += self._next(rest)
            collate = collate_lazily if self._is_lazy and locks else self._reader.collate_fn
            return self._reader.collate(request, results, collate)
        finally:
            while len(self._terms.held) > self._terms.ahead:
                for lock in self._terms.held.popleft():
                    lock.close()

    def _next(self, parts: list[Part]) -> list[Any]:
        """The results of the first of `parts`, and of as many more as come the same way."""
        has_partner, check, offers = False, None, []
        with self._or_alone():
            has_partner = self._shares and self._exchange.meet(parts[0].name)
            if self._shares and (has_partner or self._owed):
                self._refresh()
            if self._shares:
                self._judge()
            if has_partner or self._owed:
                offers = self._offers(parts[0])
                trusted = [offer for offer in offers if self._is_trusted(offer.seat)]
                for offer in trusted:
                    if (results := self._take(offer, parts)) is not None:
                        return results
                check = next((offer for offer in offers if offer not in trusted), None)
        if self._owed:
            self._make_up()
        if self._shares and has_partner:
            return self._read_for_others(parts, offers, check)
        if not self._shares:
            self._exchange.count(sum(part.samples for part in parts))
            return self._reader.read(parts)
        self._exchange.passed([part.name for part in parts])
        before = self._states() if self._is_iterable else {}
        results = self._read(parts)
        if before:
            self._note_draws(before, self._states())
        return results

    def _read(self, parts: list[Part]) -> list[Any]:
        began, samples = time.monotonic(), sum(part.samples for part in parts)
        self._exchange.count(samples)
        try:
            results = self._reader.read(parts)
        except BaseException:
            self._shares &= not self._is_iterable  # Its iterator is no longer where others' are.
            raise
        self._seconds["read"] += time.monotonic() - began
        self._counts.update(read=1, samples=samples)
        return results

    def _read_for_others(
        self, parts: list[Part], seen: list[Offer], check: Offer | None
    ) -> list[Any]:
        """Read up to the next part that is on offer. Store it, or compare it with `check`."""
        exchange = self._exchange
        if check is None:
            offered = (n for n, part in enumerate(parts) if n and exchange.offers(part.name))
            parts = parts[: next(offered, len(parts))]
        names, claim = [part.name for part in parts], None
        with self._or_alone(), exchange.turn(names[0]):
            if not set(exchange.offers(names[0])) <= set(seen):
                return []
            claim = None if check else exchange.claim(names, self._size)
            exchange.passed(names, claim[0] if claim else None)
        if not (claim or check):
            reason = "the runs are too far apart: start them closer, or pass late_join=True"
            exchange.explain(reason, unless_known=True)
        data, state, before, then = self._data(), self._state, self._states(), self._look
        with contextlib.ExitStack() as unless_stored:
            if claim:
                unless_stored.enter_context(claim[1])
            results, after = self._read(parts), self._states()
            drawn = self._note_draws(before, after)
            with self._or_alone():
                if not (claim or check):
                    return results
                look = self._examine(deep=self._counts["stored"] == 0)
                self._counts["stored"] += 1
                if look.words & _PEEKS and not self._terms.is_seeded:
                    drawn = after
                changes = look.digest != state
                keys, needs = (
                    [part.key for part in parts],
                    {place: before[place] for place in drawn},
                )
                added = then.changes() if changes and then and then.digest == state else None
                entry = Entry(data, keys, needs, drawn, look.digest if changes else None, added)
                # A change that another process made may have come before the read, or after it.
                is_sound = len(self._states()) == len(after) and not (changes and look.is_volatile)
                if check and is_sound:
                    self._compare(check, entry, parts, results, before)
                elif claim and is_sound and (size := entry.write(exchange, *claim, results)):
                    self._size = size
                    unless_stored.pop_all()
                    self._terms.held[-1].append(claim[1])
                    if self._is_lazy and entry.is_plain and any(entry.extents):
                        return entry.load(self._terms.path, claim[0], range(len(parts)), True)
        return results

    def _take(self, offer: Offer, parts: list[Part]) -> list[Any] | None:
        before = self._states()
        if not (found := self._open(offer, parts, self._data(), before)):
            return None
        entry, places = found
        results = entry.load(self._terms.path, offer, places, self._is_lazy and entry.is_plain)
        is_behind = entry.becomes and not self._follow(entry)
        if is_behind and self._terms.is_lasting:
            raise _Alone("reading changes the dataset: give it workers that are not persistent")
        parts = parts[: len(results)]
        self._exchange.passed([part.name for part in parts])
        self._exchange.count(samples := sum(part.samples for part in parts), offer.seat)
        self._trust[offer.seat] -= 1
        if self._is_iterable or is_behind or self._owed:
            self._owed.append((parts, draws.changed(self._left if self._owed else {}, before)))
            self._seconds["credit"] += self._cost(samples) / 4
        self._state, self._left = entry.becomes or self._state, before | entry.leaves
        draws.put(self._generators(), entry.leaves)
        self._note_draws(before, self._left)
        return results

    def _follow(self, entry: Entry) -> bool:
        """Change the dataset as the entry's read did. If it does not come out the same, undo it."""
        look = self._look
        if self._is_iterable or self._owed or not (look and entry.changes):
            return False
        with contextlib.ExitStack() as unless_same:
            unless_same.callback(look.undo)
            look.apply(entry.changes)
            if self._examine(deep=False).digest == entry.becomes:
                unless_same.pop_all()
                return True
        self._look = look
        return False

    def _open(
        self, offer: Offer, parts: list[Part], data: bytes, states: draws.States
    ) -> tuple[Entry, range] | None:
        """The offered entry and the places of the first parts in it, if it is this run's own."""
        cost = self._cost(self._counts["batch"])
        if not (lock := self._exchange.open(offer, 0.05 + 3 * cost)):
            return None
        self._terms.held[-1].append(lock)
        entry = Entry.read(self._exchange.store, offer.slot)
        places = entry.places([part.key for part in parts])
        self._exchange.settle(offer, len(places))
        if entry.data != data:
            reason = "other data: the datasets differ in their contents, code or settings"
        elif draws.changed(states, entry.needs):
            reason = "other random numbers: pass seed=0 to both"
        else:
            self._strikes[offer.seat] = 0
            return (entry, places) if places else None
        self._strikes[offer.seat] += 1
        if self._strikes[offer.seat] >= _STRIKES:
            self._exchange.part_from(offer.seat, reason, _APART)
        return None

    def _compare(
        self, offer: Offer, ours: Entry, parts: list[Part], results: list[Any], before: draws.States
    ) -> None:
        """What no fingerprint shows, such as a file's contents, shows in the samples."""
        if found := self._open(offer, parts, ours.data, before):
            entry, places = found
            is_whole = len(places) == len(parts)
            if entry.holds(self._exchange.store, offer.slot, places, results) and (
                not is_whole or (entry.leaves, entry.becomes) == (ours.leaves, ours.becomes)
            ):
                self._trust[offer.seat] = _CHECK_EVERY
            else:
                reason = "the same read gave other samples: seed all that it draws from"
                self._exchange.part_from(offer.seat, reason)

    def _offers(self, part: Part) -> list[Offer]:
        """Making up for owed reads costs more than a short wait for a partner to come."""
        began, exchange = time.monotonic(), self._exchange
        patience = min(0.5, 0.1 + self._seconds["credit"]) if self._owed else 0
        while not (offers := exchange.offers(part.name)) and exchange.awaited(part.name):
            if time.monotonic() - began >= patience:
                break
            time.sleep(0.002)
        self._seconds["credit"] -= time.monotonic() - began
        return offers

    def _is_trusted(self, seat: int) -> bool:
        return self._trust[seat] > 0 or (seat in self._trust and bool(self._owed))

    def _refresh(self) -> None:
        """With no workers, the script may have changed the dataset since the last fetch."""
        state, self._then = self._state, self._look if self._owed else None
        look = self._examine(deep=get_worker_info() is None)
        if self._then and self._then.digest != look.digest:
            raise _Alone("the script changes the dataset during a pass")
        self._state, self._then = state if self._owed else look.digest, None

    def _make_up(self) -> None:
        """Do the owed reads, with the generators and the dataset as they were then."""
        owed, self._owed, self._seconds["credit"] = self._owed, [], 0
        self._look = self._then or self._look
        generators = self._generators()
        with (
            self._then.rewound() if self._then else contextlib.nullcontext(),
            draws.restored(generators),
        ):
            for parts, states in owed:
                if self._terms.done and self._terms.done.is_set():
                    raise StopIteration  # The loop was left, and this was only a prefetch.
                draws.put(generators, states)
                self._reader.read(parts)

    def _examine(self, *, deep: bool) -> Fingerprint:
        """Bulk is digested again if `deep`, and otherwise as often as costs little."""
        began, seconds = time.thread_time(), self._seconds
        is_extra = deep or not self._look or seconds["deep"] < _DEEP_LOOKS * seconds["read"]
        limit = max(1.0, 0.1 * self._cost(self._terms.samples))
        try:
            look = Fingerprint(self._dataset, limit, self._look, is_extra)
        except TimeoutError:
            raise _Alone("the dataset holds too much to compare: keep its data in files") from None
        if look.unseen:
            fix = "leave it out in __getstate__ if no sample depends on it"
            raise _Alone(f"the dataset holds a {look.unseen[0]}, which cannot be compared: {fix}")
        kind = "deep" if is_extra and (get_worker_info() or not self._look) else "look"
        seconds[kind] += time.thread_time() - began
        self._counts[kind] += 1
        self._look, self._state = look, look.digest
        return look

    def _judge(self) -> None:
        seconds, counts = self._seconds, self._counts
        read = self._cost(counts["batch"])
        if counts["read"] >= _JUDGED_AFTER and read < _QUICK:
            raise _Alone("reading a batch is quicker than sharing it")
        if (
            counts["look"] >= _JUDGED_AFTER
            and seconds["look"] / counts["look"] > read * _MOST_OVERHEAD
        ):
            raise _Alone("comparing the dataset for each batch takes too long: give it workers")

    def _cost(self, samples: int) -> float:
        return samples * self._seconds["read"] / (self._counts["samples"] or 1)

    def _data(self) -> bytes:
        """All but the generators that a result depends on."""
        words, worker = self._look.words if self._look else set(), get_worker_info()
        own = None
        if worker and "get_worker_info" in words:
            own = worker.id, worker.num_workers, worker.seed if "seed" in words else None
        return self._state + self._past + repr((self._terms.rank, own)).encode()

    def _generators(self) -> list[Any]:
        held = self._look.generators.values() if self._look else draws.GLOBAL
        return [*held, *draws.on_gpus()]

    def _states(self) -> draws.States:
        return draws.states(self._generators())

    def _note_draws(self, before: draws.States, after: draws.States) -> draws.States:
        """An iterator may keep anything that it drew, so its past is part of what it gives."""
        if (drawn := draws.changed(before, after)) and self._is_iterable:
            seen = pickle.dumps([(place, before.get(place)) for place in drawn])
            self._past = hashlib.sha256(self._past + seen).digest()
        return drawn

    @contextlib.contextmanager
    def _or_alone(self) -> Iterator[None]:
        """No fault in sharing reaches the script."""
        try:
            yield
        except Exception as error:
            self._shares = False
            reason = str(error) if isinstance(error, _Alone) else f"it cannot be shared: {error!r}"
            self._exchange.withdraw(reason)
