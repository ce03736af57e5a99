"""A job's two streams: the one that it trains on, and the held-out one."""

import contextlib
import copy
import itertools
import logging
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gensocket._base.errors import ProducerError, UsageError
from gensocket._share import hydra_job
from gensocket._share.api import attach
from gensocket._share.launch import StreamConfig
from gensocket._train.distill import Distill
from gensocket._train.held_out import NoHeldOut, held_out_config, parts, plain, unsplit
from gensocket._train.images import ImageTask
from gensocket._train.models import SIZES
from gensocket._train.sae import Autoencode
from gensocket._train.settings import Config, Settings
from gensocket._train.task import Task, field_at
from gensocket._wire.address import is_live
from gensocket.consumer import Consumer

log = logging.getLogger(__name__)
_ON_OUTPUTS: dict[str, Any] = {"distill": Distill, "sae": Autoencode}
"""The tasks that learn from a frozen model's outputs."""


def choose_task(info: dict[str, Any], settings: Settings) -> Task:
    return _ON_OUTPUTS.get(settings.task, ImageTask)(info, settings)


def training_stream(settings: Settings, device: torch.device) -> Consumer:
    if settings.producer is None and not is_live(str(settings.name)):
        log.warning(
            "Waiting for a stream named %(name)r. Start it with `python -m gensocket name=%(name)s`"
            ", or give this command a producer of its own, such as producer=dataset.",
            vars(settings),
        )
    producer = settings.producer and _steered(settings)
    options: dict[str, Any] = {key: vars(settings)[key] for key in ("batch_size", "drop_last")}
    # One model may feed many kinds of job, so look first, and copy only this one's fields.
    with _attach(producer, settings, alone=True, device="cpu") as look:
        info, name = look.info, look.info["name"]
        wanted = [*choose_task(info, settings).fields, "version"]
        if settings.task in _ON_OUTPUTS:
            options["fields"] = [one for one in wanted if one and one in info["fields"]] or None
        if settings.data_seed not in (None, info["seed"]):
            raise UsageError(
                f"Stream {name!r} is running with seed {info['seed']}, which data_seed cannot "
                "change. Leave data_seed out, or add producer=... to start a stream for each seed."
            )
        if info["endless"] and settings.max_steps is None:
            raise UsageError(f"Stream {name!r} is endless and has no epochs. Set max_steps.")
        return _attach(producer, settings, device=device, **options)


def _steered(settings: Settings) -> Config:
    """The producer with the job's model as its learner, so that only jobs with that share it."""
    producer = copy.deepcopy(settings.producer)
    takers = [part for _, part in parts(producer) if _takes_weights(part)]
    if not settings.publish_every:
        if any(part.get("follow") for part in takers):
            raise UsageError("follow=true writes with published weights. Set publish_every=1.")
        return producer
    if not takers:
        raise UsageError(
            "publish_every is set, but the producer takes no learner. Use class_diffusion, select "
            "with score=loss or entropy, or chat or language_model with follow=true. A producer of "
            "your own needs `learner: null` in its config."
        )
    if not (takers := [part for part in takers if part["learner"] is None]):
        return producer
    facts = {}
    if settings.task != "distill" or not all(settings.model.get(key, 1) for key in SIZES):
        # The stream cannot start without the model, whose sizes come from a stream.
        unsteered = plain(producer, {}, settings.task in _ON_OUTPUTS)
        with _attach(unsteered, settings, alone=True, slots=1, device="cpu") as look:
            facts = choose_task(look.info, settings).facts
    wave = getattr(hydra_job.current(), "wave", None)
    run = wave.name if wave and wave.size > 1 else secrets.token_hex(8)
    for part in takers:
        part["learner"] = {"_target_": "gensocket._train.models.learner", "_recursive_": False}
        part["learner"] |= {"config": settings.model, "facts": facts, "run": run}
    return producer


def _takes_weights(part: Config) -> bool:
    score = part.get("score")
    is_scored = isinstance(score, dict) or score in (None, "loss", "entropy")
    is_asked = is_scored and not part.get("model") if "score" in part else part.get("follow", True)
    return "learner" in part and bool(part["learner"] or is_asked)


def seek(loader: Consumer, state: Config) -> None:
    """A stream that cannot repeat goes on from the same place, with other data."""
    repeats = not loader._session.describe().spec.no_fixed
    loader.load_state_dict(state if repeats else state | {"checksums": None})


def batches(loader: Consumer, settings: Settings) -> Iterator[Any]:
    """Those that are left of the job's epochs."""
    # On resuming, what a new producer has made ahead is from an untrained model: version 0.
    skips = settings.publish_every and loader.state_dict()["stream"]
    while settings.epochs is None or loader.state_dict()["passes"] < settings.epochs:
        for batch in loader:
            skips = skips and "version" in batch and max(batch["version"].tolist(), default=0) == 0
            if not skips:
                yield batch


def total_steps(loader: Consumer, settings: Settings) -> int | None:
    with contextlib.suppress(TypeError):  # With no epochs, or none of known length.
        return min(filter(None, (settings.max_steps, len(loader) * settings.epochs)))
    return settings.max_steps


def held_out(settings: Settings, info: Config, task: Task, say: Callable[[str], None]) -> list[Any]:
    """Batches that the training stream never gives.

    They are read before training, while a sweep's jobs are together, so they are made once.
    """
    keys = ("eval_every", "validation", "held_out") if settings.eval_steps else ("eval_every",)
    asked, on_outputs = [key for key in keys if vars(settings)[key]], settings.task in _ON_OUTPUTS
    try:
        if not settings.eval_steps:
            raise NoHeldOut("eval_steps is 0")
        producer = settings.producer or (info["config"] or {}).get("producer")
        config = held_out_config(producer, settings.held_out, on_outputs, settings.validation)
        say(f"Reading up to {settings.eval_steps} held-out batches (eval_steps).")
        options: Config = {"seed": info["seed"], "slots": 2, "device": "cpu"}
        fields = task.fields if on_outputs and all(task.fields) else None
        with _attach(config, settings, fields=fields, **options) as loader:
            # Its fields may have other names, as a tuple's have.
            alike = Settings({"task": task.name, "model": task.facts})
            own = task if on_outputs else choose_task(loader.info, alike)
            for what, ours in _meaning(loader.info, own).items():
                if ours != (theirs := _meaning(info, task)[what])[: len(ours) or None]:
                    raise UsageError(
                        f"The held-out data has other {what} than the training data: {ours!r:.99}, "
                        f"and not {theirs!r:.99}. Give both the same, or set eval_steps=0."
                    )
            if twin := unsplit(producer, settings.held_out, on_outputs):
                with _attach(twin, settings, alone=True, **options) as trained:
                    if (start := _start(loader))[1] is not None and start == _start(trained):
                        raise NoHeldOut("it has the training data's size and first samples")
            names = dict(zip(task.fields, own.fields, strict=True))
            read = itertools.islice(loader, settings.eval_steps)
            found = [{new: field_at(one, old) for new, old in names.items()} for one in read]
            return [one.get("", one) for one in found]
    except ProducerError as error:
        if asked:
            raise
        reason = f"split=test failed: {str(error).splitlines()[-1]}"
    except NoHeldOut as error:
        if asked:
            raise UsageError(f"{asked[0]} is set, but no data is held out: {error}") from None
        reason = str(error)
    say(f"No held-out data, so the results are training figures: {reason}")
    return []


def _meaning(info: Config, task: Task) -> Config:
    """Of a stream's labels, tokens and images. Held-out data may lack the last of the classes."""
    channels = [task.facts.get("in_channels")]
    return {key: info.get(key) or [] for key in ("classes", "vocabulary")} | {"channels": channels}


def _start(loader: Consumer) -> tuple[int | None, int | None]:
    """A stream's size and, if it is indexed, its first batch's checksum."""
    return loader.info["size"], loader._session.describe().first


def _attach(producer: Any, settings: Settings, alone: bool = False, **options: Any) -> Consumer:
    """To that config's stream, or else the running one. `alone`, it is not in `min_consumers`."""
    seed, slots = options.pop("seed", settings.data_seed or 0), options.pop("slots", 4)
    own = producer and StreamConfig(producer, seed, settings.data_device, slots, settings.late_join)
    return attach(
        own or str(settings.name),
        min_consumers=settings.min_consumers and (1 if alone else settings.min_consumers),
        start_timeout=settings.start_timeout,
        connect_timeout=settings.connect_timeout,
        **options,
    )
