"""The trainer's edge with Hydra: sizing a sweep, running each job, and the table at the end."""

import logging
import math
import sys
import traceback
from pathlib import Path
from typing import Any

import msgspec
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from gensocket._base.checks import printable
from gensocket._base.errors import GensocketError
from gensocket._cli import hydra_app
from gensocket._share import hydra_job
from gensocket._train import isolate, results
from gensocket._train.job import train

log = logging.getLogger(__name__)
MAX_WORKERS = 8
_RESULTS = "results.jsonl"


class Sweep(Callback):
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        hydra = config.hydra
        _results_file(hydra).parent.mkdir(parents=True, exist_ok=True)
        _results_file(hydra).write_bytes(b"")
        if not hydra.launcher._target_.endswith(".JoblibLauncher"):
            return
        jobs = hydra_job.count_jobs(config, GlobalHydra.instance().config_loader())
        if jobs is None:
            return
        # Jobs mostly wait for the same batch, so there may be more workers than cores.
        cap = MAX_WORKERS if hydra.launcher.n_jobs < 0 else hydra.launcher.n_jobs
        with read_write(hydra):
            hydra.launcher.n_jobs = workers = min(jobs, cap)
            hydra.launcher.batch_size = "1"
            # A wave starts when the one before has ended, so that its jobs start together.
            hydra.sweeper.max_batch_size = min(hydra.sweeper.max_batch_size or jobs, workers)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        path = _results_file(config.hydra)
        jobs = [msgspec.json.decode(line) for line in path.read_bytes().splitlines()]
        jobs.sort(key=lambda job: job["job"])
        print(f"\n{results.render(jobs)}\nSaved in {printable(path.parent)}", flush=True)
        if failed := sum("error" in job for job in jobs):
            sys.exit(f"error: {failed} of {len(jobs)} jobs failed.")


def run_job(config: DictConfig) -> float:
    """Train, and return the metric. A job of a sweep that fails returns NaN."""
    hydra = HydraConfig.get()
    folder = Path(hydra.runtime.output_dir)
    if hydra.mode != RunMode.MULTIRUN:
        with hydra_app.short_errors():
            return train(hydra_app.resolve(config), folder, None)["metric"]
    number = hydra.job.num
    # Hydra's own list of jobs starts again from #0 in each wave.
    log.info("#%d is %s", number, printable(" ".join(hydra.overrides.task)))

    def attempt() -> dict[str, Any]:
        try:
            return train(hydra_app.resolve(config), folder, number)
        except GensocketError as error:
            text = str(error).strip()
            gist = text.rpartition("\n")[2]  # A producer's traceback ends with its cause.
        except (Exception, SystemExit) as error:
            text = traceback.format_exc().strip()
            gist = f"{type(error).__name__}: {error}".partition("\n")[0]
        log.error("#%d failed: %s", number, printable(text))
        return {"error": gist}

    if hydra_job.launcher_pid():
        isolate.die_with_parent()
    result = isolate.isolated(attempt)
    typed = OmegaConf.to_container(hydra.overrides.task, resolve=False)
    record = {"job": number, "overrides": typed, **result}
    with _results_file(hydra).open("ab") as file:
        file.write(msgspec.json.encode(record) + b"\n")
    return result.get("metric", math.nan)


def _results_file(hydra: Any) -> Path:
    return Path(hydra.runtime.cwd, hydra.sweep.dir, _RESULTS)
