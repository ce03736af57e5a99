"""Keeping forked children, such as DataLoader workers, from holding on to a stream.

A child that kept the lock, a socket or a slot would keep the name taken, hide its parent's
death, and pin memory.
"""

import os
import weakref
from typing import Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> None: ...


_T = TypeVar("_T", bound=_Closable)
_held: "weakref.WeakSet[_Closable]" = weakref.WeakSet()


def close_in_children(thing: _T) -> _T:
    """Call `thing.close()` at the start of every forked child."""
    _held.add(thing)
    return thing


def _close_all() -> None:
    for thing in list(_held):
        thing.close()
    _held.clear()


os.register_at_fork(after_in_child=_close_all)
