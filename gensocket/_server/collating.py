"""What a source's collate function and batch sampler say about the samples in its batches."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from gensocket._batch.rows import doubt_about, keeps_rows
from gensocket._batch.splitter import Splitter
from gensocket._source import collate
from gensocket._source.adapters import Adapter, _own
from gensocket.producer import Producer

log = logging.getLogger(__name__)
_TRIAL_SAMPLES = 6


def own_collate(producer: Producer) -> Callable[[Any], Any] | None:
    """The user's collate function, which may lay samples out in any way."""
    owner = producer.given if isinstance(producer, Adapter) else producer
    function = getattr(owner, "collate_fn", None)
    return None if function in (default_collate, default_convert, list, tuple) else function


def settle_rows(
    producer: Producer, splitter: Splitter, batch: Any, count: int, hint: int | None
) -> str:
    """Why batches like this first one must not be cut though their rows add up, if so.

    `splitter` then refuses them too.
    """
    if own_collate(producer) is None or count < 2:
        return ""
    doubt = doubt_about(splitter.split(batch, count), hint or count)
    loader = producer.given if isinstance(producer, Adapter) else None
    if not doubt or (isinstance(loader, DataLoader) and _passes_trial(loader, splitter.lists)):
        return ""
    return splitter.refuse(batch, doubt)


def _passes_trial(loader: DataLoader, lists: dict[str, bool]) -> bool:
    # It loads samples again, which would take them from an iterable dataset.
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return False
    try:
        trial = _own(
            loader,
            batch_sampler=[list(range(min(_TRIAL_SAMPLES, len(loader.dataset))))],  # type: ignore[arg-type]
            collate_fn=partial(keeps_rows, loader.collate_fn, lists),
            num_workers=min(1, loader.num_workers),
            persistent_workers=False,
            generator=torch.Generator(),
        )
        [verdict] = collate.batches(trial)
    except Exception:  # The user's code owes these samples no batch, and the stream is still good.
        log.debug("The collate function's trial failed.", exc_info=True)
        return False
    return bool(verdict)


def size_if_full(loader: DataLoader | None, count: int) -> int | None:
    """An epoch's samples, if a custom batch sampler's `len` counts only full batches of `count`."""
    batches: Any = loader.batch_sampler if loader is not None else None
    try:
        is_full = batches.batch_size == count and len(batches) == len(batches.sampler) // count
    except (AttributeError, TypeError):
        return None
    return len(batches) * count if is_full else None
