"""Forking workers from a process in which another thread, a trainer's, uses its generators.

A fork copies each lock as it is, so a child could never seed a generator that was in use.
"""

import multiprocessing.context
import os
import threading
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import GensocketError

_ATTEMPTS = 12
_forking = threading.local()


class CarefulProcess(multiprocessing.context.ForkProcess):
    """NumPy's lock is held across the fork. Torch's cannot be, so a child that hangs is redone."""

    _lock: Any
    _ready: Connection

    @staticmethod
    def _Popen(process: Any) -> Any:
        for attempt in range(_ATTEMPTS):
            ready, process._ready = multiprocessing.Pipe(duplex=False)
            process._lock = np.random.get_bit_generator().lock  # type: ignore[attr-defined]
            with ready:
                with process._ready, process._lock:
                    _forking.now = True
                    try:
                        child = multiprocessing.context.ForkProcess._Popen(process)
                    finally:
                        _forking.now = False
                if ready.poll(1 + attempt // 2):
                    return child
            child.kill()
            child.wait()
        raise GensocketError(
            "Workers hang as they start, on a lock that another thread of this process holds. "
            "Serve the data from a process of its own."
        )

    def run(self) -> None:
        self._lock.release()
        # Hang now, if at all. Seeding takes the lock of the generator, and of each kind of device.
        torch.manual_seed(torch.initial_seed())
        with self._ready:
            self._ready.send_bytes(b"")
        super().run()


class CarefulContext(multiprocessing.context.ForkContext):
    Process = CarefulProcess  # type: ignore[assignment]


def _wait_out_a_draw() -> None:
    # As the last thing before the fork, this leaves the other thread no turn at the GIL to start
    # its next draw, which makes a second attempt rare.
    if getattr(_forking, "now", False):
        torch.get_rng_state()


os.register_at_fork(before=_wait_out_a_draw)
