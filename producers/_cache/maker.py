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
        self._source, self._store, self._device = source, store, device
        self._form: Form | None = None
        self._inner = built_in(line_of(source)[-1])
        # A file that could not be read may be read the next time.
        self._keeps_skips = not any(built_in(part) in FOLDERS for part in chain(source))

    def rows(self, batch: Any, indices: list[int], epoch: int = 0) -> Rows:
        """The samples of `batch`, which the source made for `indices`."""
        samples = self._split(batch, len(indices))
        data = self._form_for(samples).cut(samples) if samples.count else []
        rows: Rows = dict.fromkeys(indices)
        # Another source's `index` field need not be the index that it was asked for.
        is_told = samples.count in (0, len(indices)) or self._inner in GENERATORS | FOLDERS
        if is_told and (places := samples.places(indices)) is not None:
            return rows | {indices[place]: one for place, one in zip(places, data, strict=True)}
        rows = self.made([[index] for index in indices], epoch)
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
        self._form = self._form or self._stored_form()
        return self._form.join(rows) if self._form else None

    def batch(self, row: bytes) -> Any:
        return (samples := self.join([row])) and samples.batch()

    def made(self, requests: list[list[int]], epoch: int) -> Rows:
        """The samples as the source makes them now. They are not stored."""
        rows: Rows = {}
        with opened(self._source.make_many(iter(requests), epoch), self._source) as batches:
            for indices, batch in zip(requests, batches, strict=True):
                rows |= self.rows(batch, indices, epoch)
        return rows

    def _split(self, batch: Any, count: int) -> Samples:
        check_sendable(batch)
        self._form = self._form or self._stored_form()
        try:
            lists = self._form.lists if self._form else None
            samples = splitter_for(self._source).split(batch, count, lists=lists)
            if samples.count > count:
                raise UsageError(f"they have {samples.count} rows for {count} samples")
        except UsageError as why:
            raise UsageError(
                f"A cache keeps each sample apart, but cannot cut the source's batches: {why}. "
                "Give every field one row per sample, in a gensocket.PerSample list if their "
                "shapes differ. To keep whole batches, use producer=record, then playback."
            ) from None
        return samples

    def _form_for(self, samples: Samples) -> Form:
        if self._form is None:
            self._store.set_note("form", own := form_of(samples), replace=False)
            self._form = self._stored_form() or Form(own, self._device)
        return self._form

    def _stored_form(self) -> Form | None:
        return self._store.note("form", lambda data: Form(data, self._device))
