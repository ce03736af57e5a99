"""A job's two streams: the one that it trains on, and the held-out one."""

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
from gensocket._train.settings import Settings
from gensocket._wire.address import is_live
from gensocket.consumer import Consumer
from gensocket.kit import Stage

log = logging.getLogger(__name__)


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
    return _attach(stream, settings, batch_size=settings.batch_size, device=device)


def check_stream(settings: Settings, info: dict[str, Any]) -> None:
    if settings.data_seed not in (None, info["seed"]):
        raise UsageError(
            f"Stream {info['name']!r} is running with seed {info['seed']}, which data_seed cannot "
            "change. Leave data_seed out, or add producer=... to start a stream for each seed."
        )
    if info["endless"] and settings.max_steps is None:
        raise UsageError(f"Stream {info['name']!r} is endless and has no epochs. Set max_steps.")


def held_out(settings: Settings, info: dict[str, Any], say: Callable[[str], None]) -> list[Any]:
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
        with _attach(recipe, settings, device="cpu") as loader:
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
        return {**producer, "source": source} if _transforms(producer["_target_"]) else source
    if not settings.held_out:
        if "split" not in producer:
            raise NoHeldOut("the producer has no split. Say what differs: +held_out.root=data/val")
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
