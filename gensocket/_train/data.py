"""A job's two streams: the one that it trains on, and the held-out one."""

import dataclasses
import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch
from hydra.utils import get_object

from gensocket._base.errors import ProducerError, UsageError
from gensocket._share import hydra_job
from gensocket._share.api import attach
from gensocket._share.launch import Recipe
from gensocket._train.distill import Distill
from gensocket._train.sae import Autoencode
from gensocket._train.settings import Settings
from gensocket._train.task import Task
from gensocket._wire.address import is_live
from gensocket.consumer import Consumer
from gensocket.kit import Stage

log = logging.getLogger(__name__)
_ON_OUTPUTS = ("distill", "sae")
"""The tasks that learn from a frozen model's outputs."""
_Task = Task | Distill | Autoencode


class NoHeldOut(Exception):
    """Says why a job has no held-out data."""


def training_stream(settings: Settings, device: torch.device) -> Consumer:
    stream: Recipe | str = settings.name
    if settings.producer is not None:
        seed, late_join = settings.data_seed or 0, settings.late_join
        stream = Recipe(settings.producer, seed, settings.data_device, late_join=late_join)
    elif not is_live(settings.name):
        log.warning(
            "Waiting for a stream named %r. Start it with `python -m gensocket name=%s`, or give "
            "this command a producer of its own, such as producer=dataset.",
            settings.name,
            settings.name,
        )
    options = {"batch_size": settings.batch_size, "device": device}
    if settings.task not in _ON_OUTPUTS:
        return _attach(stream, settings, **options)
    # One model may feed many kinds of job, so look first, and copy only this one's fields.
    if (job := hydra_job.current()) and job.roll_call and settings.min_consumers != 1:
        job.roll_call.wait_for_earlier()
    with _attach(stream, dataclasses.replace(settings, min_consumers=1), device="cpu") as look:
        return _attach(
            stream, settings, fields=_fields(choose_task(settings, look.info)), **options
        )


def choose_task(settings: Settings, info: dict[str, Any]) -> _Task:
    if settings.task == "distill":
        return Distill.choose(info, settings.model.get("vocab_size"))
    if settings.task == "sae":
        return Autoencode.choose(info, settings.layer)
    return Task.choose(settings.task, info, settings.model.get("num_classes"))


def _fields(task: _Task) -> tuple[str, ...] | None:
    return None if isinstance(task, Task) else task.fields or None


def check_stream(settings: Settings, info: dict[str, Any]) -> None:
    if settings.data_seed not in (None, info["seed"]):
        raise UsageError(
            f"Stream {info['name']!r} is running with seed {info['seed']}, which data_seed cannot "
            "change. Leave data_seed out, or add producer=... to start a stream for each seed."
        )
    if info["endless"] and settings.max_steps is None:
        raise UsageError(f"Stream {info['name']!r} is endless and has no epochs. Set max_steps.")


def held_out(
    settings: Settings, info: dict[str, Any], task: _Task, say: Callable[[str], None]
) -> list[Any]:
    """Batches that the training stream never gives.

    They are read before training, while a sweep's jobs are together, so they are made once.
    """
    try:
        config = _held_out_config(settings, (info["config"] or {}).get("producer"))
    except NoHeldOut:
        if (job := hydra_job.current()) and job.roll_call:
            job.roll_call.answer()
        raise
    recipe = Recipe(
        config, info["seed"], settings.data_device, slots=2, late_join=settings.late_join
    )
    say(f"Reading up to {settings.eval_steps} held-out batches (eval_steps).")
    try:
        with _attach(recipe, settings, device="cpu", fields=_fields(task)) as loader:
            if loader.info["classes"] != info["classes"]:
                raise UsageError(
                    "The held-out data has other classes than the training data, so its labels "
                    "mean something else. Give both the same classes, or set eval_steps=0."
                )
            return list(itertools.islice(loader, settings.eval_steps))
    except ProducerError as error:
        if settings.held_out:
            raise
        raise NoHeldOut(f"split=test failed: {str(error).splitlines()[-1]}") from None


def _held_out_config(settings: Settings, producer: Any) -> dict[str, Any]:
    if not settings.eval_steps:
        raise NoHeldOut("eval_steps is 0")
    if not isinstance(producer, dict):
        raise NoHeldOut("the stream was not started from a config")
    if isinstance(producer.get("source"), dict):
        source = _held_out_config(settings, producer["source"])
        target, on_outputs = producer["_target_"], settings.task in _ON_OUTPUTS
        if target.endswith(".shuffle.Shuffle") and producer.get("flatten"):
            # Order does not matter here, so no rows are made only to fill the buffer.
            least = {"capacity": producer["batch_size"]} if producer.get("batch_size") else {}
            return {**producer, "source": source, **least}
        if target.endswith(".encode.Encode") and (on_outputs or producer.get("output") == "latent"):
            return {**producer, "source": source}
        return {**producer, "source": source} if _transforms(target) else source
    if not settings.held_out:
        if "split" not in producer:
            example = "path=val.txt" if "path" in producer else "root=data/val"
            raise NoHeldOut(f"the producer has no split. Say what differs: +held_out.{example}")
        if producer["split"] == "test":
            raise NoHeldOut("it trains on split=test. Choose another: +held_out.split=val")
    plain = {"augment": False} if "augment" in producer else {}
    return _merged(producer | plain, settings.held_out or {"split": "test"})


def _transforms(target: str) -> bool:
    """Whether a stage makes what the model reads. Evaluation neither replays nor records."""
    if target.startswith("gensocket.producers."):
        return target.endswith(".Map")
    stage = get_object(target)
    return isinstance(stage, type) and issubclass(stage, Stage)


def _merged(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(config)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(config.get(key), dict)
        merged[key] = _merged(config[key], value) if nested else value
    return merged


def _attach(stream: Recipe | str, settings: Settings, **options: Any) -> Consumer:
    return attach(
        stream,
        min_consumers=settings.min_consumers,
        start_timeout=settings.start_timeout,
        connect_timeout=settings.connect_timeout,
        **options,
    )
