"""How a served DataLoader starts its workers, so that none outlives the server."""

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

_PATIENCE = 5.0
_RUN_SOURCES = ("gensocket._server.", "gensocket._source.", "gensocket.producers.")


class _Worker(TiedProcess):
    started_by: context.BaseContext

    def run(self) -> None:
        # Until torch sets a handler that does the same. It takes any other end for a crash.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        super().run()

    def terminate(self) -> None:
        """A dataset may catch SIGTERM."""
        super().terminate()
        self.join(_PATIENCE)
        self.kill()


class _Forked(_Worker, CarefulProcess): ...


class _Spawned(_Worker, context.SpawnProcess): ...


class _ForkServed(_Worker, context.ForkServerProcess): ...


_KINDS = {"fork": _Forked, "spawn": _Spawned, "forkserver": _ForkServed}


class _Context(context.BaseContext):
    def __init__(self, method: str) -> None:
        self._name = method

    def Process(self, **options: Any) -> _Worker:
        worker = _KINDS[self._name](**options)
        worker.started_by = self
        return worker


def tie_workers(loader: DataLoader) -> None:
    """They fork unless the user chose another method.

    Python 3.14's default would run the script again in each. Libraries such as tqdm make the
    default look chosen, so it counts only as the loader's own `multiprocessing_context`.
    """
    method = (loader.multiprocessing_context or multiprocessing).get_start_method(allow_none=True)
    is_default = method in (None, multiprocessing.get_all_start_methods()[0])
    if is_default and loader.multiprocessing_context is None:
        method = "fork"
    if loader.num_workers and method in _KINDS:
        loader.multiprocessing_context = _Context(method)


@functools.cache
def tie_inner_loaders() -> None:
    """From now on, tie each DataLoader that a source iterates, in whichever thread.

    One inside a generator or a producer's method shows itself only then, hence the patch.
    """
    begin = _BaseDataLoaderIter.__init__

    def tie_and_begin(iterator: Any, loader: DataLoader) -> None:
        callers = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe(1)))
        is_served = any(str(names.get("__name__")).startswith(_RUN_SOURCES) for names in callers)
        if is_served and not isinstance(loader.multiprocessing_context, _Context):
            tie_workers(loader)
        begin(iterator, loader)

    _BaseDataLoaderIter.__init__ = tie_and_begin  # type: ignore[method-assign, assignment]


def end_workers(loader: DataLoader) -> None:
    """Also those of an iterator that was interrupted as it began, or that a traceback keeps."""
    loader._iterator = None
    for child in multiprocessing.active_children():
        if isinstance(child, _Worker) and child.started_by is loader.multiprocessing_context:
            child.terminate()
