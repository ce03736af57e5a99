"""Saving a job, and finding the state and the config with which it goes on."""

import fcntl
import itertools
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import torch
from hydra.utils import to_absolute_path

from gensocket._base.errors import UsageError
from gensocket._train.settings import Config

_FILE = "checkpoint.pt"
_OURS = re.compile(
    r"checkpoint\.pt|(info|result)\.json|(metrics|results)\.jsonl|events\.out\.tfevents\..*"
    r"|\.hydra|train\.log|multirun\.yaml"
)
_MAY_CHANGE = re.compile(
    r"(resume|name|max_steps|epochs|\w*device|checkpoint_every|eval_\w+|held_out|validation|metric"
    r"|min_consumers|\w+_timeout)\b|producer\..*(workers|prefetch|cache_gb|compile)"
)
"""Keys that say how long, where and how fast a job runs, and how it is scored."""


def lock(folder: Path) -> IO[str]:
    """A file that keeps other jobs out of the folder until it is closed."""
    file = (folder / ".lock").open("w")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock's, no fork inherits it.
    except BlockingIOError:
        raise UsageError(f"Another job is running in {folder}. Let it end first.") from None
    return file


def save(folder: Path, state: dict[str, Any]) -> None:
    """However the process or the machine ends, the file is the last checkpoint or this one."""
    with (partial := folder / f"{_FILE}.partial").open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / _FILE)


def find(resume: Any, own: Path) -> Path:
    """The folder to go on in. A run's `own` may have no checkpoint yet, as when it is requeued."""
    folder = Path(to_absolute_path(os.path.expanduser(str(resume).removesuffix(_FILE)))).resolve()
    if own.resolve() == folder or (own.resolve().parent == folder and is_sweep(folder)):
        return own
    if not is_in(folder):
        raise UsageError(
            f"There is no {_FILE} in {folder}. Give resume the folder of a job or a sweep. To "
            "start a run there if it has none, also set hydra.run.dir, or hydra.sweep.dir, to it."
        )
    return folder


def is_in(folder: Path) -> bool:
    """Whether it is the folder of a job, or of a sweep, that has saved one."""
    return (folder / _FILE).exists() or (is_sweep(folder) and any(folder.glob(f"*/{_FILE}")))


def set_aside(folder: Path) -> Path:
    """Move what an earlier run or sweep wrote, so that a new one destroys none of it."""
    jobs = [path.parent for path in folder.glob(f"*/{_FILE}")] if is_sweep(folder) else []
    for job in jobs or [folder]:
        lock(job).close()
    free = (folder / "earlier" / str(number) for number in itertools.count(1))
    (aside := next(path for path in free if not path.exists())).mkdir(parents=True)
    for path in [*jobs, *(path for path in folder.iterdir() if _OURS.fullmatch(path.name))]:
        path.rename(aside / path.name)
    return aside


def is_sweep(folder: Path) -> bool:
    return (folder / "multirun.yaml").exists()


def settled(overrides: list[str]) -> list[str]:
    """Those that a resume may not change."""
    return [word for word in overrides if not _MAY_CHANGE.match(word.lstrip("+~").split("@")[-1])]


def keys_of(overrides: list[str]) -> set[str]:
    """The top-level keys that they set."""
    return {re.sub(r"^[+~]*([\w/]+@)?(\w*).*", r"\2", word, flags=re.S) for word in overrides}


def load(folder: Path, config: Config, typed: Collection[str]) -> tuple[Config, dict[str, Any]]:
    """The config to run, and the state to go on from, which is empty for a new run."""
    if not (config.get("resume") and (folder / _FILE).exists()):
        return config, {}
    try:
        state = torch.load(folder / _FILE, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file may raise anything.
        raise UsageError(f"{folder / _FILE} is damaged, or holds more than plain data.") from error
    if not isinstance(state, dict) or "loader" not in state:
        raise UsageError(f"{folder / _FILE} has no place in a stream, so its run cannot go on.")
    config = state["config"] | {key: config[key] for key in typed if key in config}
    for key, old, new in _differences(state["config"], config, ""):
        if key == "max_steps" and config.get("schedule"):
            raise UsageError(f"Cannot change max_steps: the run's schedule was made for {old}.")
        if not _MAY_CHANGE.match(key):
            raise UsageError(
                f"Cannot resume: {key} was {old!r:.200}, and is now {new!r:.200}. Give resume "
                "alone to go on with the run's own settings, or leave it out to start a new run."
            )
    return config, state


def _differences(old: Any, new: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield path, old, new
