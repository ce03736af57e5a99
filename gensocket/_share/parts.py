"""Which samples a rank reads, for the samplers that visit each sample once.

A shuffled rank keeps one part of the dataset for good, the same in every job, and shuffles within
it. So ranks need not agree on an epoch, and each can share with the same rank of any other job.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from gensocket._base.seeds import derive_seed


@dataclass(frozen=True)
class Part:
    total: int
    """The samples of all ranks."""
    shuffle: bool
    rank: int = 0
    world_size: int = 1
    stride: int = 1
    """Ranks take this many samples in turn."""
    count: int = 0
    """The samples that this rank is given in an epoch, padding included."""
    by_batch: bool = False
    """As Accelerate does, it drops and pads at the end of a pass."""

    def indices(self) -> np.ndarray:
        """Its samples. Shuffled, they are without padding, and with what it may drop."""
        places = np.arange(self.count + self.stride)
        if self.world_size == 1:  # The rest takes 0.1 s for a million samples.
            return places[: self.total] if self.shuffle else places[: self.count] % self.total
        turn, offset = np.divmod(places, self.stride)
        places = (turn * self.world_size + self.rank) * self.stride + offset
        if not self.shuffle:
            return places[: self.count] % self.total
        order = np.arange(self.total)
        np.random.RandomState(np.random.MT19937(derive_seed("parts"))).shuffle(order)
        return order[places[places < self.total]]


def is_accelerates(thing: Any, name: str) -> bool:
    return (type(thing).__module__, type(thing).__name__) == ("accelerate.data_loader", name)


def without_skips(batches: Any) -> tuple[Any, int]:
    """The batch sampler under `skip_first_batches`, and how many that skips."""
    skip = 0
    while is_accelerates(batches, "SkipBatchSampler"):
        batches, skip = batches.batch_sampler, skip + batches.skip_batches
    return batches, skip


def unsharded(batches: Any) -> Any:
    return batches.batch_sampler if is_accelerates(batches, "BatchSamplerShard") else batches


def seat_of(batches: Any) -> tuple[int, int] | None:
    """The rank and world size that a batch sampler was told, if any."""
    if is_accelerates(batches, "BatchSamplerShard"):
        return batches.process_index, batches.num_processes
    for sampler in (batches, getattr(batches, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            return sampler.rank, sampler.num_replicas
    return None


def part_of(batches: Any) -> Part | None:
    """`None` for a sampler that has to be asked."""
    inner = unsharded(batches)
    if type(inner) is not BatchSampler:
        return None
    sampler: Any = inner.sampler
    kind = type(sampler)
    if kind is DistributedSampler and inner is batches:
        total, seat = len(sampler.dataset), (sampler.rank, sampler.num_replicas)
        part = Part(total, sampler.shuffle, *seat, count=len(sampler))
        return part if total >= part.world_size else None
    is_random = kind is RandomSampler or is_accelerates(sampler, "SeedableRandomSampler")
    if not (is_random or kind is SequentialSampler):
        return None
    total = len(sampler.data_source)
    if is_random and (sampler.replacement or len(sampler) != total):
        return None
    if inner is batches:
        return Part(total, is_random, count=total)
    rank, world_size = batches.process_index, batches.num_processes
    stride = inner.batch_size // (world_size if batches.split_batches else 1)
    steps, rest = divmod(total, stride * world_size)
    last = min(stride, max(0, rest - rank * stride))
    if rest and (inner.drop_last or batches.even_batches):
        last = 0 if inner.drop_last else stride
    part = Part(total, is_random, rank, world_size, stride, steps * stride + last, by_batch=True)
    return part if steps else None
