"""A job's two streams: the one that it trains on, and the held-out one."""

import dataclasses
import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch

from gensocket._base.errors import ProducerError, UsageError
from gensocket._share.api import attach
from gensocket._share.launch import StreamConfig
from gensocket._train.distill import Distill
from gensocket._train.held_out import NoHeldOut, held_out_config
from gensocket._train.sae import Autoencode
from gensocket._train.settings import Settings
from gensocket._train.task import Task
from gensocket._wire.address import is_live
from gensocket.consumer import Consumer

log = logging.getLogger(__name__)
_ON_OUTPUTS = ("distill", "sae")
"""The tasks that learn from a frozen model's outputs."""
_Task = Task | Distill | Autoencode


def training_stream(settings: Settings, device: torch.device) -> Consumer:
    stream: StreamConfig | str = settings.name
    if settings.producer is not None:
        seed, late_join = settings.data_seed or 0, settings.late_join
        stream = StreamConfig(settings.producer, seed, settings.data_device, late_join=late_join)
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
    uncounted = dataclasses.replace(settings, min_consumers=settings.min_consumers and 1)
    with _attach(stream, uncounted, device="cpu") as look:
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
        if not settings.eval_steps:
            raise NoHeldOut("eval_steps is 0")
        producer = (info["config"] or {}).get("producer")
        config = held_out_config(producer, settings.held_out, settings.task in _ON_OUTPUTS)
    except NoHeldOut as reason:
        if settings.held_out and settings.eval_steps:
            raise UsageError(f"held_out gives no data that is held out: {reason}") from None
        raise
    recipe = StreamConfig(
        config, info["seed"], settings.data_device, slots=2, late_join=settings.late_join
    )
    say(f"Reading up to {settings.eval_steps} held-out batches (eval_steps).")
    try:
        with _attach(recipe, settings, device="cpu", fields=_fields(task)) as loader:
            ours, theirs = loader.info["classes"], info["classes"]
            if ours != (theirs[: len(ours)] if ours and theirs else theirs):
                raise UsageError(
                    "The held-out data has other classes than the training data, so its labels "
                    "mean something else. Give both the same classes, or set eval_steps=0."
                )
            return list(itertools.islice(loader, settings.eval_steps))
    except ProducerError as error:
        if settings.held_out:
            raise
        raise NoHeldOut(f"split=test failed: {str(error).splitlines()[-1]}") from None


def _attach(stream: StreamConfig | str, settings: Settings, **options: Any) -> Consumer:
    return attach(
        stream,
        min_consumers=settings.min_consumers,
        start_timeout=settings.start_timeout,
        connect_timeout=settings.connect_timeout,
        **options,
    )
