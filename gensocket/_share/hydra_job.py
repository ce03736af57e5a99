"""The Hydra job that this process is running, if any.

Hydra tells a job neither how many others there are nor when it ends, and `share` must work in an
app that has configured nothing for it. So both are taken from Hydra's frames on the stack.
"""

import multiprocessing
import os
import sys
import weakref
from dataclasses import dataclass
from typing import Any

from gensocket.consumer import Consumer

_RUN_JOB = ("hydra.core.utils", "run_job")
_JOBLIB_JOB = ("hydra_plugins.hydra_joblib_launcher._core", "execute_job")
_LOCAL = (".BasicLauncher", ".JoblibLauncher")


@dataclass(frozen=True)
class Wave:
    """The jobs of a sweep that run side by side."""

    name: str
    size: int
    ticket: str
    """Which of them this one is."""


class Job:
    """It is among Hydra's callbacks until the job ends."""

    def __init__(self, callbacks: list[Any], hydra: Any) -> None:
        in_sweep = "num" in hydra.job
        self.label = f"{hydra.job.name} #{hydra.job.num}" if in_sweep else None
        self.wave = _wave(hydra)
        if in_sweep and launcher_pid() is None and hydra.launcher._target_.endswith(_LOCAL):
            self.wave = Wave("alone", 1, "")
        self._consumers: weakref.WeakSet[Consumer] = weakref.WeakSet()
        self._callbacks = callbacks
        callbacks.append(self)

    def close_at_end(self, consumer: Consumer) -> None:
        """Launchers reuse a process, and a traceback keeps a failed job's consumer alive in it."""
        self._consumers.add(consumer)

    def on_job_end(self, **_: Any) -> None:
        self._callbacks.remove(self)
        for consumer in list(self._consumers):
            consumer.close()


def current() -> Job | None:
    running = _locals_of(*_RUN_JOB)
    if "callbacks" not in running:
        return None
    callbacks, hydra = running["callbacks"].callbacks, running["config"].hydra
    for callback in callbacks:
        if isinstance(callback, Job):
            return callback
    return Job(callbacks, hydra)


def original_cwd() -> str:
    hydra_config = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if hydra_config and hydra_config.initialized():
        return str(hydra_config.get().runtime.cwd)
    return os.getcwd()


def launcher_pid() -> int | None:
    """In a joblib worker: the process that launched it."""
    parent = multiprocessing.parent_process()
    is_worker = ".loky." in type(multiprocessing.current_process()).__module__
    return parent.pid if parent and is_worker else None


def count_jobs(sweep: Any, config_loader: Any) -> int | None:
    """How many jobs the config of a whole sweep makes. Only the basic sweeper's is known."""
    from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from omegaconf import OmegaConf

    sweeper = sweep.hydra.sweeper
    if not sweeper._target_.endswith(".BasicSweeper"):
        return None
    typed: Any = OmegaConf.to_container(sweep.hydra.overrides.task, resolve=False)
    arguments = [f"{key}={value}" for key, value in (sweeper.params or {}).items()] + typed
    overrides = OverridesParser.create(config_loader).parse_overrides(arguments)
    return len(BasicSweeper.split_arguments(overrides, None)[0])


def _wave(hydra: Any) -> Wave | None:
    launch, launcher = _locals_of(*_JOBLIB_JOB), launcher_pid()
    if not launch or launcher is None:
        return None
    sweep, number = launch["config"], hydra.job.num
    total = count_jobs(sweep, launch["hydra_context"].config_loader)
    if total is None:
        return None
    import joblib

    workers = sweep.hydra.launcher.n_jobs
    workers = workers if workers > 0 else max(joblib.cpu_count() + 1 + workers, 1)
    batch = sweep.hydra.sweeper.max_batch_size or total
    first = number - number % batch % workers
    end = min(first + workers, number - number % batch + batch, total)
    return Wave(f"{launcher}/{first}", end - first, str(number))


def _locals_of(module: str, function: str) -> dict[str, Any]:
    frame: Any = sys._getframe()
    while frame is not None:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == (module, function):
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}
