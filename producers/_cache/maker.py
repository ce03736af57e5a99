"""Having a source make samples, and finding which row is which."""

from collections.abc import Sequence
from typing import Any

import torch

from gensocket.kit import Samples, UsageError, chain, check_sendable, opened, splitter_for
from gensocket.producer import Producer
from gensocket.producers._cache.key import FOLDERS, GENERATORS, built_in, line_of
from gensocket.producers._cache.rows import Form, form_of
from gensocket.producers._cache.store import Store

Rows = dict[int, bytes | None]
"""By index, a sample's bytes, or `None` if the source skipped it."""


class Maker:
    """Turns the source's batches into rows, and rows into batches."""

    def __init__(self, source: Producer, store: Store, device: torch.device) -> None:
        self.source, self.store, self.device = source, store, device
        self._form: Any = None
        self._empty: Any = None
        """A batch of the source's, for as long as no sample has shown the fields."""

    def rows(self, batch: Any, indices: list[int], epoch: int = 0) -> Rows:
        """The samples of `batch`, which the source made for `indices`."""
        if (samples := self._split(batch, len(indices))).count == 0:
            self._empty = batch
            return dict.fromkeys(indices)
        if not self._form:
            self.store.set_note("form", own := form_of(samples), replace=False)
            self._form = self._stored_form() or Form(own, self.device)
        data = self._form.cut(samples)
        # Another source's `index` field need not be the index that it was asked for.
        is_ours = built_in(line_of(self.source)[-1]) in GENERATORS | FOLDERS
        if (len(data) == len(indices) or is_ours) and (places := samples.places(indices)):
            found = zip((indices[place] for place in places), data, strict=True)
            return dict.fromkeys(indices) | dict(found)
        rows = self.made(indices, 1, epoch)
        if sum(one is not None for one in rows.values()) != len(data):
            raise UsageError(
                f"The source gave {len(data)} rows for {len(indices)} samples, but not when asked "
                "for each alone. A cache needs one row per sample: pack or filter batches in a "
                "stage around it."
            )
        return rows

    def made(self, indices: list[int], step: int, epoch: int) -> Rows:
        """The samples as the source makes them now, `step` at a time. They are not stored."""
        rows: Rows = {}
        requests = [indices[at : at + step] for at in range(0, len(indices), step)]
        with opened(self.source.make_many(iter(requests), epoch), self.source) as batches:
            for request, batch in zip(requests, batches, strict=True):
                rows |= self.rows(batch, request, epoch)
        return rows

    def keep(self, rows: Rows) -> Rows:
        """Store the samples, and return them, or those that someone else stored first."""
        # A file that could not be read may be read the next time.
        skips = self._form and not any(built_in(part) in FOLDERS for part in chain(self.source))
        kept = {index: one for index, one in rows.items() if skips or one is not None}
        return rows if not kept or self.store.add(kept) else rows | self.store.samples(list(rows))

    def batch(self, rows: Sequence[bytes]) -> Any:
        return self._form.join(rows).batch() if self._stored_form() else self._empty

    def _split(self, batch: Any, count: int) -> Samples:
        check_sendable(batch)
        lists = self._stored_form() and self._form.lists
        try:
            samples = splitter_for(self.source).split(batch, count, lists=lists)
            if samples.count > count:
                raise UsageError(f"they have {samples.count} rows for {count} samples")
        except UsageError as why:
            raise UsageError(
                f"A cache keeps each sample apart, but cannot cut the source's batches: {why}. "
                "Give every field one row per sample, in a gensocket.PerSample list if their "
                "shapes differ. To keep whole batches, use producer=record, then playback."
            ) from None
        return samples

    def _stored_form(self) -> Any:
        self._form = self._form or self.store.note("form", lambda data: Form(data, self.device))
        return self._form
