"""Whether making a sample draws random numbers, however seldom they change it."""

import contextlib
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from gensocket.kit import OwnGenerators, Stage, Workers, describe
from gensocket.producer import Producer
from gensocket.producers._cache.key import built_in, line_of

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def draws(source: Producer, indices: list[int]) -> bool:
    """Built-in models are not asked, since some draw numbers that they never use."""
    line = line_of(source)
    own = [one for one in line if built_in(one) in (None, "Map") and not hasattr(one, "given")]
    if own and _advances(lambda: list(source.make_many(iter([indices]), 0)), own):
        return True
    if any(isinstance(one, Stage) and one.has_drawn for one in own):
        return True
    if line[-1] in own or built_in(line[-1]) not in (None, "DatasetProducer"):
        return False
    # In a fork, as a dataset's workers are: it may seed a generator, or keep a file open.
    with contextlib.closing(Workers(partial(_dataset_draws, line[-1], indices), 1)) as fork:
        return next(fork.map("__call__", [()]))


def _dataset_draws(source: Any, indices: list[int]) -> bool:
    with contextlib.suppress(Exception):  # It may work only in a DataLoader's worker, or on a GPU.
        parts = (
            (source._loading._dataset, source._loading.transform, source.collate_fn)
            if built_in(source)
            else (source.given.dataset, None, source.given.collate_fn)
        )
        dataset, transform, collate = parts[0], parts[1] or (lambda sample: sample), parts[2]
        return _advances(lambda: collate([transform(dataset[at]) for at in indices]), parts)
    return False


def _advances(fetch: Callable[[], Any], owner: Any) -> bool:
    """Whether each call moves a generator on. Code that seeds one ends in the same state."""
    held = list(describe(owner, "", by_type=_GENERATORS).by_type.values())
    states, torchs = set(), set()
    for _ in range(3):
        fetch()
        states.add(describe([random.getstate(), np.random.get_state(), held], "").digest)
        gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ()
        torchs.add(describe([torch.get_rng_state(), gpus], "").digest)
    watch = _Watch(0)
    if len(torchs) == 3:  # It may be a trainer on another thread that drew.
        with watch:
            fetch()
    return len(states) == 3 or watch.has_drawn


class _Watch(OwnGenerators):
    has_drawn = False

    def _draw(self, *args: Any, **options: Any) -> Any:
        self.has_drawn = True
        return super()._draw(*args, **options)
