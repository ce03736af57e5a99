"""Who leaves what for whom.

Each seat leaves a *trail*: the names of the parts that it has fetched, and how often. A run that
meets its next part in another's trail *follows* that run, and the two are *partners*. Only partners
store samples, each for those that have yet to pass there. A name is a hint and no more: the
fetcher decides whether a stored part is the one that it needs.
"""

import contextlib
import io
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gensocket._memory.shm import available_bytes
from gensocket._share import seats
from gensocket._share.store import SEATS, SLOT_BYTES, SLOTS, TRAIL, Store

_PART_OF_MEMORY = 0.25
_FOR_BACKLOGS, _NEAR = 0.75, 16
"""Past this part of the bound, only a seat that is owed fewer slots than this gets more."""
_STRAYS = 16
"""Fetches outside a trail after which a run no longer follows it."""
_SKIPPED_NS, _OLD_NS = 30 * 10**9, 600 * 10**9
"""A seat is not owed what is this much older than the last that it took, or this old."""
_TIDY_EVERY = 1.0


class Offer(NamedTuple):
    seat: int
    slot: int
    made: int


class Exchange:
    """One worker's dealings with the other seats. It takes nothing that was made before `since`."""

    def __init__(self, store: Store, seat: int, since: int) -> None:
        self.store, self._seat, self._since = store, seat, since
        self._row = store.seats[seat]
        self._live: list[int] = []
        self._others: list[int] = []
        self._tidy_at, self._bound = 0.0, 0

    def meet(self, name: int) -> bool:
        """Look around before fetching the part `name`. Returns whether there is a partner."""
        store, now = self.store, time.monotonic()
        if now > self._tidy_at and store.slots["room"].any():
            self._tidy()
        alike = ((store.seats["kind"] == self._row["kind"]).nonzero()[0]).tolist()
        if len(alike) == 1:
            return False
        self._live, follows = store.live_seats(), store.follows[self._seat]
        others = [s for s in alike if s != self._seat and (s in self._live or follows[s])]
        self._others = [seat for seat in others if store.apart[self._seat, seat] < now]
        for seat in others:
            store.seats["met"][[seat, self._seat]] = True
            is_led = seat in self._others and self._is_ahead(seat, name)
            if is_led or follows[seat]:
                store.seats["in_line"][[seat, self._seat]] = is_led
            follows[seat] = _STRAYS if is_led else max(0, follows[seat] - 1)
        return any(self._are_partners(self._seat, seat) for seat in self._others)

    def offers(self, name: int) -> list[Offer]:
        """The slots in which others have put `name`, or are about to."""
        found = []
        for seat in self._others:
            step, _, slot, made = self.store.trails[seat, name % TRAIL].item()
            is_there = step == name and self._since < made == self.store.slots["made"][slot]
            if is_there and self._is_ahead(seat, name):
                found.append(Offer(seat, slot, made))
        return found

    def awaited(self, name: int) -> list[int]:
        """The running partners that have yet to come to `name`."""
        partners = (
            s for s in self._others if s in self._live and self._are_partners(self._seat, s)
        )
        return [seat for seat in partners if not self._is_ahead(seat, name)]

    def passed(self, names: Sequence[int], claim: Offer | None = None) -> None:
        trail, (_, slot, made) = self.store.trails[self._seat], claim or (0, 0, 0)
        for name in names:
            trail[name % TRAIL] = name, self._visits(self._seat, name) + 1, slot, made

    def turn(self, name: int) -> contextlib.AbstractContextManager[object]:
        """Keeps two runs that come to `name` together from both claiming it."""
        for _ in range(20):  # Its holder may be stopped.
            if lock := self.store.lock(SLOTS + SEATS + name % 2**32):
                return lock
            time.sleep(0.001)
        return contextlib.nullcontext()

    def claim(self, names: Sequence[int], size: int) -> tuple[Offer, io.FileIO] | None:
        """A locked slot for about `size` bytes, if someone will want them and there is room."""
        if not (takers := self.awaited(names[0])):
            return None
        if time.monotonic() > self._tidy_at:
            self._tidy()
        store, owed = self.store, self._owed()
        is_owed, room = owed.any(axis=0), store.slots["room"]
        if room[is_owed].sum() > self._bound * _FOR_BACKLOGS or is_owed.mean() > _FOR_BACKLOGS:
            takers = [seat for seat in takers if owed[self._live.index(seat)].sum() < _NEAR]
        for slots in (~is_owed & (room > 0), room == 0) if takers else ():
            for slot in map(int, slots.nonzero()[0]):
                if not self._fits(slot, size) or not (lock := store.lock(slot)):
                    continue
                if store.slots["made"][slot] > self._looked:  # Another worker was quicker.
                    lock.close()
                    continue
                offer = Offer(self._seat, slot, time.monotonic_ns())
                store.slots[slot] = offer.made, max(room[slot], 1), 0, self._seat, os.getpid()
                store.owed[[*self._live], slot] = [len(names) * (s in takers) for s in self._live]
                return offer, lock
        return None

    def reserve(self, slot: int, size: int) -> bool:
        if fits := self._fits(slot, size):
            self.store.slots["room"][slot] = max(size, self.store.slots["room"][slot])
        return fits

    def open(self, offer: Offer, patience: float) -> io.FileIO | None:
        """Hold a slot once it is written. Its writer has `patience` seconds from its claim."""
        row = self.store.slots[offer.slot]
        while not (lock := self.store.lock(offer.slot, shared=True)):
            if time.monotonic() > offer.made / 1e9 + patience or _is_stopped(row["pid"]):
                return None
            time.sleep(0.002)
        if row["made"] == offer.made and row["header"].all():
            return lock
        lock.close()
        return None

    def settle(self, offer: Offer, parts: int) -> None:
        """This run no longer needs so many of the slot's parts."""
        self.store.owed[self._seat, offer.slot] -= parts
        self.store.follows[self._seat, offer.seat] = _STRAYS
        self._row["reached"] = offer.made

    def count(self, samples: int, giver: int | None = None) -> None:
        self._row["needed"] += samples
        if giver is not None:
            self._row["took"] += samples
            self.store.seats["gave"][giver] += samples

    def explain(self, reason: str) -> None:
        """Say why little is shared, for this seat and for the others of its kind."""
        reasons = self.store.seats["reason"]
        for seat in (self._seat, *self._others):
            if not reasons[seat] or seat == self._seat:
                reasons[seat] = seats.encoded(reason)

    def part_from(self, seat: int, reason: str, seconds: float = math.inf) -> None:
        pair = [self._seat, seat]
        self.store.apart[pair, pair[::-1]] = time.monotonic() + seconds
        self.store.follows[pair, pair[::-1]] = 0
        self.store.seats["reason"][pair] = seats.encoded(reason)
        self._others = [other for other in self._others if other != seat]

    def withdraw(self, reason: str) -> None:
        """Load alone, so that nothing more is kept for this seat."""
        self.explain(reason)
        self.store.follows[self._seat] = self.store.follows[:, self._seat] = 0

    def _visits(self, seat: int, name: int) -> int:
        step, visits, _, _ = self.store.trails[seat, name % TRAIL].item()
        return visits if step == name else 0

    def _is_ahead(self, seat: int, name: int) -> bool:
        return self._visits(seat, name) > self._visits(self._seat, name)

    def _are_partners(self, one: int, other: int) -> bool:
        follows = self.store.follows
        return bool(follows[one, other] or (follows[other, one] and other in self._live))

    def _owed(self) -> np.ndarray:
        """For each live seat, the slots that it may yet take."""
        store, live = self.store, self._live
        self._looked = time.monotonic_ns()
        made, writers = store.slots["made"], store.slots["seat"]
        partners = store.follows[live] > 0
        partners[:, live] |= partners[:, live].T
        oldest = np.maximum(store.seats["reached"][live] - _SKIPPED_NS, self._looked - _OLD_NS)
        return (store.owed[live] > 0) & partners[:, writers] & (made > oldest.clip(0)[:, None])

    def _fits(self, slot: int, size: int) -> bool:
        room = self.store.slots["room"]
        return size <= room[slot] or size <= min(SLOT_BYTES, self._bound - room.sum() + room[slot])

    def _tidy(self) -> None:
        """Give back the memory of slots that have been free for a while, and renew the bound."""
        self._tidy_at, slots = time.monotonic() + _TIDY_EVERY, self.store.slots
        self._live = self.store.live_seats()
        is_free = ~self._owed().any(axis=0) & (slots["room"] > 0)
        before = self._looked - 3 * _TIDY_EVERY * 1e9
        for slot in map(int, (is_free & (slots["made"] < before)).nonzero()[0][-_NEAR:]):
            if lock := self.store.lock(slot):
                with lock:
                    if slots["made"][slot] < before:
                        self.store.release(slot)
        self._bound = int(_PART_OF_MEMORY * (available_bytes() + slots["room"].sum()))


def _is_stopped(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t")
    except OSError:
        return False
