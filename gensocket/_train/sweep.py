"""The trainer's edge with Hydra: sizing a sweep, running each job, and the table at the end."""

import contextlib
import ctypes
import json
import logging
import math
import os
import shlex
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from gensocket._base.checks import printable
from gensocket._base.errors import GensocketError, UsageError
from gensocket._cli import hydra_app
from gensocket._share import hydra_job
from gensocket._train import checkpoint, report, stopping
from gensocket._train.job import train

log = logging.getLogger(__name__)
_PR_SET_PDEATHSIG = 1
_until_exit = contextlib.ExitStack()


class Sweep(Callback):
    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        _choose_folder(config, "run")

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        hydra = config.hydra
        _choose_folder(config, "sweep")
        _results_file(hydra).parent.mkdir(parents=True, exist_ok=True)
        _results_file(hydra).write_bytes(b"")
        _until_exit.enter_context(stopping.put_off(_results_file(hydra).with_name(stopping.FILE)))
        if not hydra.launcher._target_.endswith(".JoblibLauncher"):
            return
        jobs = hydra_job.count_jobs(config, GlobalHydra.instance().config_loader())
        if jobs is None:
            return
        # Jobs mostly wait for the same batch, so there may be more workers than cores.
        cap = report.MAX_WORKERS if hydra.launcher.n_jobs < 0 else hydra.launcher.n_jobs
        with read_write(hydra):
            hydra.launcher.n_jobs = workers = min(jobs, cap)
            hydra.launcher.batch_size = "1"
            # A wave starts when the one before has ended, so that its jobs start together.
            hydra.sweeper.max_batch_size = min(hydra.sweeper.max_batch_size or jobs, workers)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        path = _results_file(config.hydra)
        jobs = [msgspec.json.decode(line) for line in path.read_bytes().splitlines()]
        jobs.sort(key=lambda job: job["job"])
        print(f"\n{report.results(jobs)}\nSaved in {printable(path.parent)}", flush=True)
        if path.with_name(stopping.FILE).exists():
            print(f"Go on with: {_command(config.hydra.overrides, path.parent)}", flush=True)
            raise KeyboardInterrupt
        if failed := sum("error" in job for job in jobs):
            sys.exit(f"error: {failed} of {len(jobs)} jobs failed.")


def _choose_folder(config: DictConfig, mode: str) -> None:
    """Before Hydra writes to it. A resumed run gets its own folder and working directory again."""
    hydra, own = config.hydra, Path(config.hydra[mode].dir)
    with hydra_app.short_errors():
        if not config.get("resume"):
            if checkpoint.is_in(own):
                aside = printable(checkpoint.set_aside(own))
                print(f"The earlier run is now in {aside}, which resume= takes.", flush=True)
            return (own / stopping.FILE).unlink(missing_ok=True)
        folder = checkpoint.find(config.resume, own).resolve()
        is_sweep = checkpoint.is_sweep(folder)
        record = folder / ("multirun.yaml" if is_sweep else ".hydra/hydra.yaml")
        old = OmegaConf.load(record).hydra if record.exists() else hydra
        typed, then = (checkpoint.settled(_typed(one.overrides)) for one in (hydra, old))
        if is_sweep and (mode == "run" or typed != then):
            raise UsageError(
                f"{folder} is a sweep's. Resume one job from its own folder, or all with: "
                + _command(old.overrides, folder)
            )
    (folder / stopping.FILE).unlink(missing_ok=True)
    quoted = json.dumps(str(folder), ensure_ascii=False)
    with read_write(config), read_write(hydra):
        config.resume = str(folder)
        hydra.overrides.task = [*_typed(hydra.overrides), f"resume={quoted}"]
        if is_sweep or mode == "run":
            hydra[mode].dir = str(folder)
            hydra.overrides.hydra.append(f"hydra.{mode}.dir={quoted}")
        if mode == "run" and record.exists():
            hydra.output_subdir = None  # It has the settings with which the run began.
        if os.path.isdir(cwd := old.runtime.cwd):
            hydra.runtime.cwd = cwd
            os.chdir(cwd)
            sys.path.append(cwd)


def _typed(overrides: Any) -> list[str]:
    words: Any = OmegaConf.to_container(overrides.task, resolve=False)
    return [word for word in words if not word.startswith("resume=")]


def _command(overrides: Any, folder: Path) -> str:
    return "python -m gensocket.train -m " + shlex.join([*_typed(overrides), f"resume={folder}"])


def run_job(config: DictConfig) -> float:
    """Train, and return the metric. A job of a sweep that fails returns NaN."""
    hydra = HydraConfig.get()
    typed: Any = OmegaConf.to_container(hydra.overrides.task, resolve=False)
    number = hydra.job.num if hydra.mode == RunMode.MULTIRUN else None
    folder = Path(hydra.runtime.output_dir)
    stop = (folder if number is None else _results_file(hydra).parent) / stopping.FILE

    def run() -> dict[str, Any]:
        return train(hydra_app.resolve(config), folder, number, checkpoint.keys_of(typed), stop)

    if number is None:
        with hydra_app.short_errors():
            return run()["metric"]
    # Hydra's own list of jobs starts again from #0 in each wave.
    log.info("#%d is %s", number, printable(" ".join(hydra.overrides.task)))
    with stopping.put_off(stop):
        result: Any = {"error": "Interrupted."} if stop.exists() else _isolated(run, number)
    with _results_file(hydra).open("ab") as file:
        file.write(msgspec.json.encode({"job": number, "overrides": typed, **result}) + b"\n")
    return math.nan if result.get("metric") is None else result["metric"]


def _isolated(job: Callable[[], dict[str, Any]], number: int) -> dict[str, Any]:
    """What `job` returns in a forked child, or `{"error": ...}` if that child fails or dies.

    When a worker dies, joblib kills the others. A job that is forked from its worker can run out of
    memory or crash in native code at no cost to them, and it frees its GPU as it ends.
    """
    if hydra_job.launcher_pid():
        _die_with_parent()
    sys.stdout.flush()
    with tempfile.TemporaryFile(buffering=0) as answer:
        if (pid := os.fork()) == 0:
            try:
                _die_with_parent()
                answer.write(msgspec.json.encode(_attempt(job, number)))
                sys.stdout.flush()
            finally:
                os._exit(1)  # The status counts only where there is no answer.
        try:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        answer.seek(0)
        if text := answer.read():
            return msgspec.json.decode(text)
    how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"
    return {"error": f"Its process {how}."}


def _attempt(job: Callable[[], dict[str, Any]], number: int) -> dict[str, Any]:
    try:
        return job()
    except KeyboardInterrupt:
        return {"error": "Interrupted."}
    except GensocketError as error:
        text = str(error).strip()
        gist = text.rpartition("\n")[2]  # A producer's traceback ends with its cause.
    except (Exception, SystemExit) as error:
        text = traceback.format_exc().strip()
        gist = f"{type(error).__name__}: {error}".partition("\n")[0]
    log.error("#%d failed: %s", number, printable(text))
    return {"error": gist}


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _results_file(hydra: Any) -> Path:
    return Path(hydra.runtime.cwd, hydra.sweep.dir, "results.jsonl")
