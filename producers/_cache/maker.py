"""Having a source make samples, finding which row is which, and trying whether they stay put."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gensocket.kit import Samples, UsageError, check_sendable, leaves, opened, splitter_for
from gensocket.producer import Producer
from gensocket.producers._cache.key import GENERATORS, built_in, line_of, parts_of
from gensocket.producers._cache.rows import Form, form_of
from gensocket.producers._cache.store import Store

_TRIED = 16
_FREEZE = "set freeze=true to serve each sample as it was first made in every epoch."
_FOLDERS = {"ImageFolder", "AudioFolder", "VideoFolder"}
_STEADY = GENERATORS | _FOLDERS | {"Text", "Playback"}

Rows = dict[int, bytes | None]
"""By index, a sample's bytes, or `None` if the source skipped it."""


def refuse_augmenting(source: Producer, told_epoch: str | None) -> None:
    """Raise if the source is known to differ by epoch, without setting it up."""
    inner = line_of(source)[-1]
    if any(built_in(part) == "Cache" for part in line_of(source)) or built_in(inner) == "Mix":
        return
    if built_in(inner) in _FOLDERS and vars(inner)["_augment"]:
        raise UsageError(
            f"{built_in(inner)} augments afresh in each epoch, which a cache would undo. Set its "
            f"augment=false and augment in a stage around the cache, or {_FREEZE}"
        )
    if told_epoch:
        raise UsageError(
            f"The source may differ by epoch, since it has {told_epoch}. Move what differs to a "
            f"stage around the cache, or {_FREEZE}"
        )


class Maker:
    """Turns the source's batches into rows, and rows into batches."""

    def __init__(self, source: Producer, store: Store, device: torch.device) -> None:
        self._source, self._store, self._device = source, store, device
        self._splitter = splitter_for(source)
        self._form: Form | None = None
        self._inner = built_in(line_of(source)[-1])
        # A file that could not be read may be read the next time.
        self._keeps_skips = not any(built_in(part) in _FOLDERS for part in parts_of(source))

    def rows(self, batch: Any, indices: list[int], epoch: int = 0) -> Rows:
        """The samples of `batch`, which the source made for `indices`."""
        samples = self._split(batch, len(indices))
        data = self._form_for(samples).cut(samples) if samples.count else []
        rows: Rows = dict.fromkeys(indices)
        # Another source's `index` field need not be the index that it was asked for.
        is_told = samples.count in (0, len(indices)) or self._inner in GENERATORS | _FOLDERS
        if is_told and (places := samples.places(indices)) is not None:
            return rows | {indices[place]: one for place, one in zip(places, data, strict=True)}
        rows = self._made([[index] for index in indices], epoch)
        if sum(one is not None for one in rows.values()) != len(data):
            raise UsageError(
                f"The source gave {len(data)} rows for {len(indices)} samples, but not when asked "
                "for each alone. A cache needs one row per sample: pack or filter batches in a "
                "stage around it."
            )
        return rows

    def keep(self, rows: Rows) -> Rows:
        """Store the samples, and return them, or those that someone else stored first."""
        skips = self._keeps_skips and self._form is not None
        kept = {index: one for index, one in rows.items() if skips or one is not None}
        if not kept or self._store.add(kept):
            return rows
        return rows | self._store.samples(list(rows))

    def join(self, rows: Sequence[bytes]) -> Samples | None:
        """`None` if there are no rows, and no sample has ever shown the fields."""
        if self._form is None and (data := self._store.note("form")):
            self._form = Form(data, self._device)
        return self._form.join(rows) if self._form else None

    def check_steady(self, size: int) -> None:
        """Raise if the first samples differ in the next epoch, or in other batches."""
        step = self._source.batch_size
        if built_in(self._source) in _STEADY:
            return
        indices = list(range(min(size, _TRIED)))
        requests = [indices[at : at + step] for at in range(0, len(indices), step)]
        first = self._made(requests, 0)
        rounding = 1e-5 if self._device.type == "cpu" else 1e-2
        if where := self._difference(first, self._made(requests, 1), rounding):
            raise UsageError(
                f"The source differs by epoch, which a cache would undo: {where} is not the same "
                f"in epochs 0 and 1. Move what is random to a stage around the cache, or {_FREEZE}"
            )
        # In half precision a generator's samples drift with the batch size, and are as good.
        if len(requests[0]) >= 4 and self._inner not in GENERATORS:
            halves = self._made([requests[0][::2], requests[0][1::2]], 0)
            if where := self._difference(first, halves, 0.05):
                raise UsageError(
                    f"The source's samples depend on their batch: {where} is not the same in a "
                    f"smaller one. Move what mixes rows to a stage around the cache, or {_FREEZE}"
                )

    def _made(self, requests: list[list[int]], epoch: int) -> Rows:
        rows: Rows = {}
        with opened(self._source.make_many(iter(requests), epoch)) as batches:
            for indices, batch in zip(requests, batches, strict=True):
                rows |= self.rows(batch, indices, epoch)
        return rows

    def _split(self, batch: Any, count: int) -> Samples:
        check_sendable(batch)
        if why := self._splitter.examine(batch, count, at_most=True)[2]:
            raise UsageError(
                f"A cache keeps each sample apart, but cannot cut the source's batches: {why}. "
                "Give every field one row per sample, in a gensocket.PerSample list if their "
                "shapes differ. To keep whole batches, use producer=record, then playback."
            )
        return self._splitter.split(batch, count)

    def _form_for(self, samples: Samples) -> Form:
        if self._form is None:
            self._store.set_note("form", own := form_of(samples), replace=False)
            self._form = Form(self._store.note("form") or own, self._device)
        return self._form

    def _difference(self, ours: Rows, theirs: Rows, rounding: float) -> str | None:
        for index, other in theirs.items():
            if (own := ours[index]) == other:
                continue
            if own is None or other is None or self._form is None:
                return f"whether sample {index} is skipped"
            old, new = (dict(leaves(self._form.join([one]).batch())) for one in (own, other))
            for path in old | new:
                if not _is_close(old.get(path), new.get(path), rounding):
                    return f"batch{''.join(f'[{key!r}]' for key in path)} of sample {index}"
        return None


def _is_close(ours: Any, theirs: Any, rounding: float) -> bool:
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        ours, theirs = (
            (one.double() if one.is_floating_point() else one).numpy(force=True)
            for one in (ours, theirs)
        )
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return False
    if ours.dtype.kind not in "fc" and ours.dtype != np.uint8:
        return np.array_equal(ours, theirs)
    ours, theirs = (np.nan_to_num(one + 0.0, posinf=0, neginf=0) for one in (ours, theirs))
    return bool(np.linalg.norm(ours - theirs) <= rounding * np.linalg.norm(ours))
