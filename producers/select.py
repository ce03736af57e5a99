"""Serving only the samples that are worth keeping."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import torch

from gensocket import kit
from gensocket.kit import Samples, UsageError, checks
from gensocket.producer import Producer
from gensocket.producers._learner import learner_of
from gensocket.producers._stages.buffer import Buffer
from gensocket.producers._stages.common import epoch_samples, is_endless
from gensocket.producers._stages.scores import learner_score, scored, with_scores

__all__ = ["Select"]

Arrivals = Iterator[tuple[Samples, np.ndarray]]
"""The source's batches, each with its scores."""

_LEAST_RANKED = 64
# Where samples pass at a steady rate, one gap in e^50 is this many times the mean.
_RARE_GAP = 50


class Select(Producer):
    """Serves the share `keep` of the samples with the highest `score`, or those over `threshold`.

    They keep their order, and gain the field `key`. Only an epoch's last batch can be short. It is
    sequential, because a batch depends on what was dropped before it.
    With a `learner`, one version of its weights scores all of a batch, and nothing beyond it.
    `conf/producer/select.yaml` describes the arguments.
    """

    def __init__(
        self,
        *,
        source: Any,
        score: str | Callable[..., Any] | None = None,
        model: str | os.PathLike[str] | Callable[..., Any] | None = None,
        field: str | int = "image",
        labels: str = "by_name",
        keep: float | None = None,
        threshold: float | None = None,
        capacity: int | None = None,
        patience: int = 1000,
        key: str = "score",
        batch_size: int | None = None,
        learner: Any = None,
        max_staleness: int | None = None,
    ) -> None:
        if (keep is None) == (threshold is None):
            raise UsageError("Set either keep, a share such as 0.25, or threshold, a score.")
        self.learner = learner_of(learner, max_staleness)
        if self.learner is None:
            score = "confidence" if score is None else score
            self.source: Producer = scored(source, score, model, field, labels, key)
        elif (model, capacity) != (None, None):
            raise UsageError("A learner scores one batch at a time. Leave model and capacity null.")
        else:
            if score is not None and not callable(score):
                checks.one_of("With a learner, score", score, "loss", "entropy")
            self.source = kit.as_producer(source, "source")
            self._score = partial(learner_score, score or "entropy", field)
        self._keep = Fraction(0)
        if keep is not None:
            self._keep = Fraction(str(checks.number("keep", keep, above=0, most=1)))
        self._threshold = None if threshold is None else checks.number("threshold", threshold)
        self._capacity = None if capacity is None else checks.whole("capacity", capacity)
        self._patience, self._key = checks.whole("patience", patience), key
        self.batch_size = 0 if batch_size is None else checks.whole("batch_size", batch_size)
        self._judged = self._kept = 0

    def setup(self, device: torch.device, seed: int) -> None:
        self._seed, self._device = seed, device
        if self.learner:
            self.learner.setup(device)
        self.source.setup(device, seed)
        self.batch_size = self.batch_size or self.source.batch_size
        self.endless = is_endless(self.source)
        self.size = math.ceil(self._keep * (kit.epoch_size(self.source) or 0)) or None
        enough = math.ceil(self.batch_size / self._keep) if self._keep else 0
        self._ranked = self._capacity or max(enough, _LEAST_RANKED)

    def batches(self, epoch: int) -> Iterator[Any]:
        buffer, ready = Buffer(self._ranked + self.batch_size, "Select"), list[int]()
        choose = self._best if self._keep else self._over_threshold

        def room(seen: int) -> int:
            """How many more samples may be judged before the next batch can be full."""
            return self._group_end(seen) - seen if self._keep else self.batch_size - len(ready)

        with kit.opened(self._arrivals(epoch, room)) as arrivals:
            self._follow()
            for judged, kept in choose(arrivals, buffer):
                self._judged, self._kept = self._judged + judged, self._kept + len(kept)
                ready += kept
                while len(ready) >= self.batch_size:
                    rows, ready = ready[: self.batch_size], ready[self.batch_size :]
                    yield buffer.take(rows).batch()
                    buffer.remove(rows)
                    self._follow()
        if ready:
            yield buffer.take(ready).batch()

    def info(self) -> dict[str, Any]:
        return {**self.source.info(), "share_kept": self._kept / (self._judged or 1)}

    def close(self) -> None:
        self.source.close()

    def _follow(self) -> None:
        if self.learner:
            self.learner.latest()

    def _group_end(self, judged: int) -> int:
        """Where the group that is ranked next ends. With a learner, it fills exactly one batch."""
        if self.learner is None:
            return judged + self._ranked
        group = self.batch_size / self._keep
        return math.floor(math.ceil((judged + 1) / group) * group)

    def _arrivals(self, epoch: int, room: Callable[[int], int]) -> Arrivals:
        seen = empty = 0
        with kit.opened(epoch_samples(self.source, self._seed, epoch)) as batches:
            for rest in batches:
                empty, end = 0 if rest.count else empty + 1, seen + rest.count
                if empty >= self._patience:
                    raise UsageError(f"The source skipped every sample of {empty:,} batches.")
                while seen < end:
                    samples = rest
                    if self.learner:  # The rest waits unscored, for newer weights.
                        samples = self._by_learner(rest.take(slice(room(seen))), self.learner)
                        rest = rest.take(slice(samples.count, None))
                    batch = samples.batch()
                    column = batch[-1 if isinstance(batch, list | tuple) else self._key]
                    scores = column.numpy(force=True)
                    if np.isnan(scores).any():
                        raise UsageError(
                            f"Sample {seen + np.isnan(scores).argmax()} of epoch {epoch} has a "
                            "score of NaN. Give a sample that should not be kept the score -inf."
                        )
                    seen += samples.count
                    yield samples, scores

    def _by_learner(self, samples: Samples, learner: kit.Learner) -> Samples:
        score = partial(self._score, learner.module, self._device)
        batch = with_scores(learner.stamp(samples.batch()), score, self._key, samples.count)
        return kit.splitter_for(self.source).split(batch, samples.count)

    def _best(self, arrivals: Arrivals, buffer: Buffer) -> Iterator[tuple[int, list[int]]]:
        """For each group that is ranked: its size, and the buffer's rows to serve."""
        judged = 0
        for first in arrivals:
            rows, scores = list[int](), list[float]()
            for samples, more in itertools.chain([first], arrivals):
                rows += buffer.add(samples)
                scores += more.tolist()
                if judged + len(rows) >= self._group_end(judged):
                    break
            count = math.ceil(self._keep * (judged + len(rows))) - math.ceil(self._keep * judged)
            judged += len(rows)
            order = np.argsort(np.negative(scores), kind="stable")  # Of equals, the earlier wins.
            held = np.array(rows)
            buffer.remove(held[order[count:]].tolist())
            yield len(rows), held[np.sort(order[:count])].tolist()

    def _over_threshold(
        self, arrivals: Arrivals, buffer: Buffer
    ) -> Iterator[tuple[int, list[int]]]:
        judged = kept = gap = 0
        best = -math.inf
        for samples, scores in arrivals:
            places = np.flatnonzero(scores > self._threshold)
            judged, kept = judged + samples.count, kept + len(places)
            if len(places):
                gap, best = 0, -math.inf
            else:
                gap, best = gap + samples.count, max(best, scores.max())
            if gap >= max(self._patience, kept and _RARE_GAP * (judged - gap) / kept):
                break
            yield samples.count, list(buffer.add(samples, places))
        else:
            if kept or not judged:
                return
        raise UsageError(
            f"Select kept none of {gap:,} samples in a row: their best score is {best:.4g}, and "
            f"threshold is {self._threshold}. Lower it, or set keep in its place. If good samples "
            "are that rare, raise patience."
        )
