"""Several producers in one stream, in a set ratio."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gensocket import kit
from gensocket.kit import Samples, UsageError, checks
from gensocket.producer import Producer
from gensocket.producers._stages.common import like, with_field
from gensocket.producers._stages.labels import Labels
from gensocket.producers._stages.mix_reader import Feed, Part
from gensocket.producers._stages.ratio import Plan, Ratio
from gensocket.producers._tensors import upload

__all__ = ["Mix"]

_SAME_SHAPE = "Give the sources the same resolution, length, pixels and dtype."
_SAME_FIELDS = "Make that field alike in both, or remove it, with the map stage."


class Mix(Producer):
    """An endless stream that draws on each source in proportion to its weight (1 if not given).

    Each source runs through its own epochs, with a seed of its own. Batches lose the fields in
    `drop`, and gain `source`, a position in `info()["sources"]`. Where sources name different
    classes, or only some do, `labels` is "by_name" or "as_is". A mix of indexed sources is indexed.
    """

    endless = True

    def __init__(
        self,
        *,
        sources: Mapping[str, Any],
        weights: Mapping[str, float] | None = None,
        batch_size: int = 64,
        drop: Sequence[str] = (),
        labels: str | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise UsageError("sources must map names to producers, such as {'real': Mine()}.")
        self.sources = {name: kit.as_producer(p, f"sources.{name}") for name, p in sources.items()}
        self.batch_size = checks.whole("batch_size", batch_size)
        if not isinstance(weights, Mapping | None):
            raise UsageError(f"weights must map the names {list(sources)} to numbers.")
        if unknown := [name for name in weights or {} if name not in sources]:
            raise UsageError(f"weights names {unknown}, but the sources are {list(sources)}.")
        self._ratio = Ratio({name: (weights or {}).get(name, 1) for name in sources})
        self._used = {name: p for name, p in self.sources.items() if self._ratio.shares[name]}
        self._feeds: dict[str, Feed] = {}
        self._drop = checks.names("drop", drop, least=0)
        self._labels = Labels(labels)

    def wrapped(self) -> Iterable[Producer]:
        return self._used.values()

    def setup(self, device: torch.device, seed: int) -> None:
        self._seed = seed
        for name, source in self._used.items():
            own_seed = kit.derive_seed(seed, "mix", name)
            source.setup(device, own_seed)
            self._feeds[name] = Feed(name, source, own_seed)
        examples = {name: feed.example() for name, feed in self._feeds.items()}
        infos = {name: source.info() for name, source in self._used.items()}
        _check_alike(examples)
        batches = {name: one.batch() for name, one in examples.items()}
        self._filled = ["index", *(["publisher", "version"] if kit.learners(self) else [])]
        self._fields = _fields(batches, infos, self._drop, self._filled)
        self._shared = _shared_info(infos)
        if "label" not in self._drop:
            self._labels.settle(infos, examples)
        on_device = any(
            isinstance(column, torch.Tensor) and not column.is_cpu
            for example in examples.values()
            for column in example.columns.values()
        )
        self._device = device if on_device else torch.device("cpu")
        self._join(list(examples.items()))

    @property
    def indexed(self) -> bool:
        return all(source.indexed for source in self._used.values())

    def batches(self, epoch: int) -> Iterator[Any]:
        return self.make_many(kit.epoch_requests(self, self._seed, epoch), epoch)

    def make_many(self, requests: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        located = (self._ratio.locate(indices, self._seed) for indices in requests)
        plans, *copies = kit.tee(located, len(self._feeds) + 1)
        with contextlib.ExitStack() as stack:
            readers = {
                name: stack.enter_context(kit.opened(feed.read(_numbers(copy, name))))
                for (name, feed), copy in zip(self._feeds.items(), copies, strict=True)
            }
            for plan in plans:
                yield self._batch(plan, {name: next(reader) for name, reader in readers.items()})

    def _batch(self, plan: Plan, answers: dict[str, list[Part]]) -> Any:
        parts, rows, sources = [], [], []
        for number, name in enumerate(self.sources):
            for places, samples in answers.get(name, ()):
                parts.append((name, samples))
                rows += [plan[name].rows[place] for place in places]
                sources += [number] * len(places)
        order = np.argsort(rows).tolist()
        joined = self._join([part for part in parts if part[1].count] or parts[:1])
        source = upload([sources[row] for row in order], self._device, torch.int64)
        samples = joined.take(order)
        batch = samples.batch()
        return (batch, source) if () in samples.columns else with_field(batch, "source", source)

    def _join(self, parts: list[tuple[str, Samples]]) -> Samples:
        ready: list[Samples] = []
        for name, samples in parts:
            batch = self._labels.renumbered(name, samples).batch()
            if self._fields is not None:
                own = {**dict.fromkeys(self._filled, torch.full((samples.count,), -1)), **batch}
                batch = like(batch, {key: own[key] for key in self._fields})
            ready.append(kit.Splitter().split(kit.map_leaves(self._move, batch), samples.count))
            try:
                ready[0].check_joins(ready[-1])
            except kit.Unjoinable as error:
                raise UsageError(
                    f"Cannot mix {parts[0][0]!r} with {name!r}: {error}. "
                    + (_SAME_SHAPE if "samples of shape" in str(error) else _SAME_FIELDS)
                ) from None
        return Samples.join(ready)

    def _move(self, value: Any) -> Any:
        return upload(value, self._device) if isinstance(value, torch.Tensor) else value

    def info(self) -> dict[str, Any]:
        infos = {name: source.info() for name, source in self._used.items()}
        info = {"sources": list(self.sources), "source_info": infos, **self._shared}
        if self._labels.classes:
            info["classes"] = self._labels.classes
        if any(one.get("pixels") == "uint8" for one in infos.values()):
            info["pixels"] = "uint8"
        if warnings := [text for one in infos.values() for text in one.get("warnings", ())]:
            info["warnings"] = warnings
        if any("skipped" in one for one in infos.values()):
            info["skipped"] = sum(one.get("skipped", 0) for one in infos.values())
        return info

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for source in self._used.values():
                stack.callback(source.close)
            for feed in self._feeds.values():
                stack.callback(feed.close)


def _numbers(plans: Iterator[Plan], name: str) -> Iterator[list[int]]:
    return (plan[name].numbers for plan in plans)


def _check_alike(examples: dict[str, Samples]) -> None:
    """Refuse batches that are built differently, before their fields are compared."""

    def form(samples: Samples) -> str:
        batch = samples.batch()
        if () in samples.columns:
            return "lists of samples" if isinstance(batch, list | tuple) else "single tensors"
        return "dicts" if isinstance(batch, Mapping) else f"tuples of {len(batch)} fields"

    forms = {name: form(samples) for name, samples in examples.items()}
    for (one, ours), (other, theirs) in itertools.pairwise(forms.items()):
        if ours != theirs:
            raise UsageError(
                f"Cannot mix {one!r}, whose batches are {ours}, with {other!r}, whose batches are "
                f"{theirs}. Name a tuple's fields with the map stage, as in "
                "Map(source=..., names=['image', 'label']) or producer=map."
            )


def _fields(
    examples: dict[str, Any], infos: dict[str, Any], drop: list[Any], filled: list[str]
) -> list[Any] | None:
    """The keys of the mix's batches, or `None` if they are no dicts. Some may lack the `filled`."""
    if not all(isinstance(batch, Mapping) for batch in examples.values()):
        if drop:
            raise UsageError("drop is for dicts. Name a tuple's fields with the map stage.")
        return None
    owners: dict[Any, list[str]] = {}
    for name, batch in examples.items():
        for key in batch:
            if key not in drop and (key != "source" or "sources" not in infos[name]):
                owners.setdefault(key, []).append(name)
    if "source" in owners:
        raise UsageError(
            f"The mix adds a field 'source', and {owners['source']} have their own. Rename it with "
            "the map stage, or set drop=[source]."
        )
    if odd := {
        k: names for k, names in owners.items() if len(names) < len(infos) and k not in filled
    }:
        raise UsageError(
            f"Of the sources {list(infos)}, only some have these fields: {odd}. Add them to the "
            f"others with the map stage, or set drop=[{','.join(map(str, [*drop, *odd]))}]."
        )
    if drop and not owners.keys() - filled:
        raise UsageError(f"With drop={drop}, the sources have no data field in common.")
    return list(owners)


def _shared_info(infos: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """What the sources say their token ids or their sound mean."""
    shared = {}
    for key in ("vocabulary", "sample_rate", "tokenizer", "vocab_size"):
        stated = {name: info[key] for name, info in infos.items() if info.get(key)}
        if len(set(map(repr, stated.values()))) == 1:
            shared[key] = next(iter(stated.values()))
        elif stated and key in ("vocabulary", "sample_rate"):
            raise UsageError(
                f"Cannot mix sources that differ in {key}, {stated}: the same numbers would mean "
                "different things. Give them the same tokenizer or sample_rate."
            )
    return shared
