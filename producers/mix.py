"""Several producers in one stream, in a set ratio."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from gensocket import kit
from gensocket.kit import Samples, UsageError, checks
from gensocket.producer import Producer
from gensocket.producers._stages.common import like, with_field
from gensocket.producers._stages.mix_reader import Feed, Part
from gensocket.producers._stages.ratio import Plan, Ratio
from gensocket.producers._tensors import upload

__all__ = ["Mix"]

logger = logging.getLogger(__name__)
_SAME_SHAPE = "Give the sources the same resolution, length, pixels and dtype."
_SAME_FIELDS = "Make that field alike in both, or remove it, with the map stage."


class Mix(kit.Composable):
    """An endless stream that draws on each source in proportion to its weight (1 if not given).

    Each source runs through its own epochs, with a seed of its own. Batches keep the fields that
    all sources have, and gain `source`, a position in `info()["sources"]`. A mix of indexed
    sources is indexed.
    """

    endless = True

    def __init__(
        self,
        *,
        sources: Mapping[str, Any],
        weights: Mapping[str, float] | None = None,
        batch_size: int = 64,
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
        self._warnings: list[str] = []

    def wrapped(self) -> Iterable[Producer]:
        return self._used.values()

    def setup(self, device: torch.device, seed: int) -> None:
        self._seed = seed
        for name, source in self._used.items():
            own_seed = kit.derive_seed(seed, "mix", name)
            source.setup(device, own_seed)
            self._feeds[name] = Feed(name, source, own_seed)
        examples = {name: feed.example() for name, feed in self._feeds.items()}
        self._warnings = []
        _check_alike(examples)
        self._fields = _shared_fields(
            {name: one.batch() for name, one in examples.items()}, self._warn
        )
        on_device = any(
            isinstance(column, torch.Tensor) and not column.is_cpu
            for example in examples.values()
            for column in example.columns.values()
        )
        self._device = device if on_device else torch.device("cpu")
        self._join(list(examples.items()))
        infos = {name: source.info() for name, source in self._used.items()}
        self._classes = _shared_classes(
            infos, labelled="label" in (self._fields or ()), warn=self._warn
        )

    def _warn(self, text: str) -> None:
        logger.warning(text)
        self._warnings.append(text)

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
        samples = self._reordered(joined, order)
        batch = samples.batch()
        batch = (batch, source) if () in samples.columns else with_field(batch, "source", source)
        splitter = kit.Splitter()
        splitter.lists = {"batch": False}
        return splitter.marked(batch, samples.count)

    def _reordered(self, samples: Samples, order: list[int]) -> Samples:
        """Like `take`, whose list of rows would be uploaded for each tensor, with a wait."""
        rows = upload(order, self._device, torch.int64)
        columns = samples.columns
        tensors = {key: one[rows] for key, one in columns.items() if isinstance(one, torch.Tensor)}
        others = {key: one for key, one in columns.items() if key not in tensors}
        taken = dataclasses.replace(samples, columns=others).take(order)
        return dataclasses.replace(taken, columns=taken.columns | tensors)

    def _join(self, parts: list[tuple[str, Samples]]) -> Samples:
        ready: list[Samples] = []
        for name, samples in parts:
            batch = samples.batch()
            if self._fields is not None:
                batch = like(batch, {key: batch[key] for key in self._fields})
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
        info: dict[str, Any] = {"sources": list(self.sources), "source_info": infos}
        if self._classes:
            info["classes"] = self._classes
        if any(one.get("pixels") == "uint8" for one in infos.values()):
            info["pixels"] = "uint8"
        theirs = [text for one in infos.values() for text in one.get("warnings", ())]
        if warnings := theirs + self._warnings:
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


def _shared_fields(examples: dict[str, Any], warn: Callable[[str], None]) -> list[Any] | None:
    """The keys that all sources have, or `None` unless all their batches are dicts."""
    if not all(isinstance(batch, Mapping) for batch in examples.values()):
        return None
    keys = {name: list(batch) for name, batch in examples.items()}
    shared = [key for key in next(iter(keys.values())) if all(key in k for k in keys.values())]
    if not set(shared) - {"index"} and any(set(own) - {"index"} for own in keys.values()):
        raise UsageError(f"Cannot mix sources that have no data field in common: {keys}.")
    for name, own in keys.items():
        if dropped := [key for key in own if key not in shared]:
            warn(f"The mix leaves out {dropped} of {name!r}: not every source has it.")
    return shared


def _shared_classes(
    infos: dict[str, dict[str, Any]], labelled: bool, warn: Callable[[str], None]
) -> list[str]:
    """The names that are right for every source's labels, if there are any."""
    named = {name: list(info["classes"]) for name, info in infos.items() if info.get("classes")}
    for (one, ours), (other, theirs) in itertools.combinations(named.items(), 2):
        for label, (our_name, their_name) in enumerate(zip(ours, theirs, strict=False)):
            if our_name != their_name and (our_name in theirs or their_name in ours):
                raise UsageError(
                    f"Label {label} is {our_name!r} in {one!r} but {their_name!r} in {other!r}. "
                    "List the classes in the same order in both."
                )
    longest = max(named.values(), key=len, default=[])
    differ = any(names != longest[: len(names)] for names in named.values())
    if differ or (labelled and named and len(named) < len(infos)):
        warn(
            f"The sources {list(infos)} do not name the same classes, so the mix names none. "
            "Labels stay as they are, and info['source_info'] has each source's names."
        )
        return []
    return longest
