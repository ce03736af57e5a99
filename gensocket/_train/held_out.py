"""The config of a job's held-out data, from that of the data it trains on."""

from collections.abc import Iterator
from typing import Any

from hydra.utils import get_object

from gensocket._train import overlap
from gensocket._train.overlap import Config
from gensocket.kit import Stage


class NoHeldOut(Exception):
    """Says why a job has no held-out data."""


def held_out_config(producer: Any, changes: Config, on_outputs: bool) -> Config:
    """`producer` with `changes`, and with none of its samples. `on_outputs` keeps any `encode`."""
    if not isinstance(producer, dict):
        raise NoHeldOut("the stream was not started from a config")
    config = _derived(producer, changes, on_outputs)
    for key, source in _sources(config, "+held_out"):
        for _, trained in _sources(producer, ""):
            if shared := overlap.shared(source, trained):
                example = "path=val.txt" if "path" in source else "root=data/val"
                example = "split=val" if "split" in source else example
                raise NoHeldOut(f"it trains on {shared}. Name other data: {key}.{example}")
    return config


def _derived(producer: Config, changes: Config, on_outputs: bool) -> Config:
    target = producer.get("_target_", "")
    if isinstance(producer.get("source"), dict):
        source = _derived(producer["source"], changes, on_outputs)
        if target.endswith(".shuffle.Shuffle") and producer.get("flatten"):
            # Order does not matter here, so no rows are made only to fill the buffer.
            least = {"capacity": producer["batch_size"]} if producer.get("batch_size") else {}
            return {**producer, "source": source, **least}
        if target.endswith(".encode.Encode") and (on_outputs or producer.get("output") == "latent"):
            return {**producer, "source": source}
        return {**producer, "source": source} if _transforms(target) else source
    if isinstance(sources := producer.get("sources"), dict):
        own = changes.get("sources", {})
        derived = {key: _derived(one, own.get(key, {}), on_outputs) for key, one in sources.items()}
        return _merged(producer, changes) | {"sources": own | derived}
    augments = "augment" in producer or (overlap.is_ours(producer) and target.endswith("Folder"))
    fair: Config = {"augment": False} if augments else {}
    if overlap.is_ours(producer):
        # Only the first batches are scored, and in a set's own order they may be of one class.
        order = {"shuffle": None if "dataset" in producer else True, "drop_last": False}
        fair |= {key: value for key, value in order.items() if key in producer}
    config = _merged(producer | fair, changes)
    needs_split = "split" in config and "split" not in changes
    if needs_split and overlap.shared(config, producer, by_place=True):
        config["split"] = "test"
    return config


def _sources(config: Config, key: str) -> Iterator[tuple[str, Config]]:
    """The producers that wrap no other and are in use, each with its key under `held_out`."""
    if isinstance(config.get("source"), dict):
        yield from _sources(config["source"], key)
    elif isinstance(config.get("sources"), dict):
        for name, source in config["sources"].items():
            if (config.get("weights") or {}).get(name, 1):
                yield from _sources(source, f"{key}.sources.{name}")
    else:
        yield key, config


def _transforms(target: str) -> bool:
    """Whether a stage makes what the model reads. Evaluation neither replays nor records."""
    if target.startswith("gensocket.producers."):
        return target.endswith(".Map")
    stage = get_object(target)
    return isinstance(stage, type) and issubclass(stage, Stage)


def _merged(config: Config, changes: Config) -> Config:
    merged = dict(config)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(config.get(key), dict)
        merged[key] = _merged(config[key], value) if nested else value
    return merged
