"""The config of a job's held-out data, from that of the data it trains on."""

import itertools
from collections.abc import Iterator
from typing import Any

from hydra.utils import get_object

from gensocket._train import overlap
from gensocket._train.settings import Config
from gensocket.kit import Stage

_FAIR = {"shuffle": True, "drop_last": False}
"""Only the first batches are scored, and in a set's own order they may be of one class."""
_UNSTEERED = {"learner": None, "max_staleness": None, "hardness": None, "follow": False}
_EXAMPLES = {"split": "val", "prompt_file": "val.txt", "path": "val.txt", "root": "data/val"}


class NoHeldOut(Exception):
    """Says why a job has no held-out data."""


def held_out_config(
    producer: Any, changes: Config, on_outputs: bool, validation: Config | None = None
) -> Config:
    """`validation`, or else `producer`, with `changes` and with none of `producer`'s samples."""
    if not (validation or isinstance(producer, dict)):
        raise NoHeldOut("the stream was not started from a config. Add producer@validation=...")
    base, keeps = (validation, None) if validation else (producer, on_outputs)
    config = plain(base, changes, keeps, test=not validation)
    ours = _sources(config, "validation" if validation else "+held_out")
    for (key, source), (_, trained) in itertools.product(ours, _sources(producer)):
        if shared := overlap.shared(source, trained):
            name = next((name for name in _EXAMPLES if name in source), "root")
            raise NoHeldOut(
                f"the job trains on {shared}. Name other data: {key}.{name}={_EXAMPLES[name]}"
            )
    return config


def unsplit(producer: Any, changes: Config, on_outputs: bool) -> Config | None:
    """The training data as held-out data is served, if a user's code may ignore its `split`."""
    sources = [one for _, one in _sources(producer) if "split" in one]
    if all(overlap.is_ours(one) and "dataset" not in one for one in sources):
        return None
    return plain(
        producer, {k: v for k, v in changes.items() if overlap.NEUTRAL.search(k)}, on_outputs
    )


def plain(producer: Config, changes: Config, on_outputs: bool | None, test: bool = False) -> Config:
    """With `changes` to its sources, which are neither augmented nor steered.

    Of its stages, it keeps those that make what the model reads: with `on_outputs` any `encode`,
    and with `None` all. With `test`, a source that `changes` leaves in place gets that split.
    """
    target = producer.get("_target_", "")
    if isinstance(producer.get("source"), dict):
        source = plain(producer["source"], changes, on_outputs, test)
        if target.endswith(".shuffle.Shuffle") and producer.get("flatten"):
            # Order does not matter here, so no rows are made only to fill the buffer.
            least = {"capacity": producer["batch_size"]} if producer.get("batch_size") else {}
            return {**producer, "source": source, **least}
        is_read = target.endswith(".Encode") and (on_outputs or producer.get("output") == "latent")
        is_kept = on_outputs is None or is_read or _transforms(target)
        return {**producer, "source": source} if is_kept else source
    if isinstance(sources := producer.get("sources"), dict):
        own = changes.get("sources", {})
        found = {k: plain(one, own.get(k, {}), on_outputs, test) for k, one in sources.items()}
        return _merged(producer, changes) | {"sources": own | found}
    augments = "augment" in producer or (overlap.is_ours(producer) and target.endswith("Folder"))
    fair: Config = {"augment": False} if augments else {}
    if overlap.is_ours(producer):
        usual = _FAIR | _UNSTEERED | ({"shuffle": None} if "dataset" in producer else {})
        if changes.keys() & overlap.PROMPTS:  # One way to give prompts replaces the other.
            usual |= dict.fromkeys(overlap.PROMPTS)
        fair |= {key: value for key, value in usual.items() if key in producer}
    config = _merged(producer | fair, changes)
    needs_split = test and "split" in config and "split" not in changes
    if needs_split and overlap.shared(config, producer, by_place=True):
        config["split"] = "test"
    return config


def parts(config: Any, key: str = "") -> Iterator[tuple[str, Config]]:
    """A producer and all that it wraps and uses, each with the key that changes it."""
    if isinstance(config, dict):
        yield key, config
        yield from parts(config.get("source"), key if key.startswith("+") else f"{key}.source")
        sources = config["sources"] if isinstance(config.get("sources"), dict) else {}
        for name, source in sources.items():
            if (config.get("weights") or {}).get(name, 1):
                yield from parts(source, f"{key}.sources.{name}")


def _sources(config: Any, key: str = "") -> list[tuple[str, Config]]:
    return [(key, part) for key, part in parts(config, key) if len(list(parts(part))) == 1]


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
