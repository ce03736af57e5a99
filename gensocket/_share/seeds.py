"""A stream's seeds. Two loaders draw alike only where they would have when not shared."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from gensocket._base.seeds import derive_seed
from gensocket._share import parts


class Seeds(NamedTuple):
    order: int
    workers: int
    others: int
    """For the global generators."""


class Seeded(NamedTuple):
    """Which draws a loader's own generator or seed decides, rather than the global generators."""

    order: bool = False
    workers: bool = False

    def seeds(self, seed: int, name: str, lane: int, orders: int, draws: int) -> Seeds:
        order = derive_seed(seed, name, lane, orders)
        other = derive_seed(order, draws)
        return Seeds(seed if self.order else order, seed if self.workers else other, other)


def seeded(source: Any) -> Seeded:
    if not isinstance(source, DataLoader):
        return Seeded()
    order, workers = generators(source)
    sampler = _sampler(source)
    has_seed = type(getattr(sampler, "seed", None)) is int
    has_seed |= parts.is_accelerates(sampler, "SeedableRandomSampler")
    # Accelerate gives a sampler that has no generator one with a random seed.
    is_prepared = parts.is_accelerates(
        parts.without_skips(source.batch_sampler)[0], "BatchSamplerShard"
    )
    return Seeded(has_seed or (workers if is_prepared else order) is not None, workers is not None)


def generators(loader: DataLoader) -> tuple[torch.Generator | None, torch.Generator | None]:
    """The sampler's and the loader's."""
    own = getattr(_sampler(loader), "generator", None)
    return own if isinstance(own, torch.Generator) else None, loader.generator


def move_on(generator: Any) -> None:
    """Give a generator new draws, which depend on its state alone."""
    if isinstance(generator, torch.Generator):
        drawn = torch.randint(2**62, (), generator=generator, device=generator.device)
        generator.manual_seed(int(drawn))
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        bits.state = type(bits)(int(generator.integers(2**62))).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(generator.randint(2**31, size=4))
    elif isinstance(generator, random.Random):
        generator.seed(generator.getrandbits(64))


def _sampler(loader: DataLoader) -> Any:
    batches = parts.unsharded(parts.without_skips(loader.batch_sampler)[0])
    return loader.sampler if batches is None else getattr(batches, "sampler", batches)
