"""A run's seat in the store: taking it, and telling people how much it shared."""

import contextlib
import functools
import os
import sys
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from gensocket._base.checks import one_line
from gensocket._share.store import SEATS, SLOTS, Store, find, join
from gensocket._wire.address import stream_dir

OTHER_NUMBERS = "other random numbers: pass seed=0 to both"
_FAR = "the runs are too far apart: start them closer, or pass late_join=True"
_ENOUGH = 0.5
_taken: dict[tuple[int, Path, int], tuple[str, int]] = {}
_stores: dict[tuple[int, str], Store] = {}


def store_at(path: str) -> Store:
    """The store behind a run's own descriptor, in that run or in one of its workers."""
    if (key := (os.getpid(), path)) not in _stores:
        _stores[key] = Store(path)
    return _stores[key]


def take(kind: int, label: str) -> tuple[str, int]:
    """The store's path, and this process's seat for loaders of `kind`, which lasts until exit."""
    key = os.getpid(), stream_dir(), kind
    if key not in _taken:
        with contextlib.ExitStack() as held:
            store, link = join(key[1])
            held.callback(find, key[1])  # It clears up after runs that were killed.
            held.callback(link.unlink, missing_ok=True)
            seat = _sit(store, held)
            store.seats[seat] = key[0], kind, False, encoded(label, 120), b"", 0, 0, 0, 0, 0
            held.callback(_report, store, seat)
            Finalize(None, held.pop_all().close, exitpriority=0)
        _stores[key[0], store.path], _taken[key] = store, (store.path, seat)
    return _taken[key]


def encoded(text: str, size: int = 240) -> bytes:
    return one_line(text).encode(errors="backslashreplace")[:size]


def _sit(store: Store, held: contextlib.ExitStack) -> int:
    """What a run left stays there for its followers, so its seat is the last to be used again."""
    is_followed = store.follows[store.live_seats()].any(axis=0)
    for seat in sorted(range(SEATS), key=lambda seat: bool(is_followed[seat])):
        if lock := store.lock(SLOTS + seat):
            held.enter_context(lock)
            for table in (store.follows, store.follows.T, store.apart, store.apart.T, store.owed):
                table[seat] = 0
            if store.seats["pid"][seat]:
                store.trails[seat] = 0
            return seat
    raise OSError(f"{SEATS} loaders share already")


def shared_loaders() -> list[dict[str, Any]]:
    """What each shared loader of the running scripts has taken and given."""
    store = find(stream_dir())
    return list(map(functools.partial(_figures, store), store.live_seats())) if store else []


def _figures(store: Store, seat: int) -> dict[str, Any]:
    row = store.seats[seat]
    took, gave = (min(1.0, int(row[key]) / max(1, int(row["needed"]))) for key in ("took", "gave"))
    reason = row["reason"].decode(errors="ignore") or (_FAR if row["in_line"] else OTHER_NUMBERS)
    return {
        "name": row["label"].decode(errors="ignore"),
        "pid": int(row["pid"]),
        "took": took,
        "gave": gave,
        "reason": reason if row["met"] and took + gave < _ENOUGH else None,
    }


def summary(figures: dict[str, Any]) -> str:
    text = "took {took:.0%} of its samples from other runs, and gave them {gave:.0%}"
    return (text + " ({reason})" * bool(figures["reason"])).format(**figures)


def _report(store: Store, seat: int) -> None:
    if store.seats["met"][seat]:
        figures = _figures(store, seat)
        print(f"gensocket: {figures['name']} {summary(figures)}.", file=sys.stderr)
