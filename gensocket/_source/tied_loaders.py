"""How a DataLoader inside a source starts its workers, so that none outlives the server."""

import functools
import multiprocessing
import os
import signal
import sys
import traceback
from multiprocessing import context
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gensocket._base.careful_fork import CarefulProcess
from gensocket._base.lifeline import TiedProcess

PATIENCE = 5.0
"""Seconds that a DataLoader gives a worker to stop."""
_RUN_SOURCES = ("gensocket._server.", "gensocket._source.", "gensocket.producers.")


class _Worker(TiedProcess):
    def run(self) -> None:
        # Until torch sets a handler that does the same. It takes any other end for a crash.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        super().run()

    def terminate(self) -> None:
        """A dataset may catch SIGTERM."""
        super().terminate()
        self.join(PATIENCE)
        self.kill()


class _Forked(_Worker, CarefulProcess): ...


class _Spawned(_Worker, context.SpawnProcess): ...


class _ForkServed(_Worker, context.ForkServerProcess): ...


PROCESSES = {"fork": _Forked, "spawn": _Spawned, "forkserver": _ForkServed}


class _Context(context.BaseContext):
    def __init__(self, method: str) -> None:
        self._name, self.Process = method, PROCESSES[method]


def start_method(loader: DataLoader) -> str:
    """Workers fork unless the user chose another method.

    Python 3.14's default would run the script again in each. Libraries such as tqdm make the
    default look chosen, so it counts only as the loader's own `multiprocessing_context`.
    """
    method = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    is_default = method in (None, multiprocessing.get_all_start_methods()[0])
    return "fork" if is_default and loader.multiprocessing_context is None else str(method)


@functools.cache
def tie_inner_loaders() -> None:
    """From now on, tie each DataLoader that a source iterates, in whichever thread.

    One inside a generator or a producer's method shows itself only then, hence the patch.
    """
    begin = _BaseDataLoaderIter.__init__

    def tie_and_begin(iterator: Any, loader: DataLoader) -> None:
        callers = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe(1)))
        is_served = any(str(names.get("__name__")).startswith(_RUN_SOURCES) for names in callers)
        if is_served and loader.num_workers and (method := start_method(loader)) in PROCESSES:
            loader.multiprocessing_context = _Context(method)
        begin(iterator, loader)

    _BaseDataLoaderIter.__init__ = tie_and_begin  # type: ignore[method-assign, assignment]
