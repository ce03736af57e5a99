"""What stream a loader needs, as it is at the start of a pass."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from gensocket._client.shard import is_distributed
from gensocket._memory import runtime
from gensocket._share import facts, parts, sources
from gensocket._share.seeds import Seeded, Seeds
from gensocket._source.describe import Description
from gensocket.producer import Producer

_MOST_BATCHES = 10**7


@dataclass(frozen=True)
class Plan:
    about: dict[str, Any]
    """Runs share a stream if they agree on these. The keys are words for a log line."""
    make: Callable[[int, Seeds], Producer]
    """From the stream's batch size and seeds."""
    forks: bool = False
    seat: tuple[int, int] = (0, 1)
    late_join: bool = True
    needs_own_seed: bool = False
    """The ranks' seeds may decide how they split the samples, so another job's will not do."""
    rows: int = 0
    steps: int | None = None
    """The batches in a pass, if they are known for certain."""
    skip: int = 0
    repeats_first: bool = False
    """The last step is all padding."""
    has_end: bool = False
    """`sources.END` ends a pass."""
    drop_last: bool = False
    """The run leaves out its short batch, since other runs may cut batches otherwise."""
    uncut: "Plan | None" = None
    """If batches may be cut to this run's size: the plan for when they turn out not to be."""
    seeded: Seeded | None = None
    """`None` for a producer, which takes the seed as it is."""
    turn: tuple[int, int, int] = (0, 0, 0)
    """The lane and round, which set apart passes of one run that must not get the same draws."""
    first_epoch: int = 0
    """Of a run that cannot seek. A stream that it starts must not begin as its last one did."""
    generators: tuple[Any, ...] = ()
    """The source's own, if iterating it alone would move them on, and a fork does not."""

    def but(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, **changes, uncut=self.uncut and self.uncut.but(**changes))


def process_seat() -> tuple[int, int]:
    """A launcher's variables tell before there is a process group."""
    if is_distributed():
        return dist.get_rank(), dist.get_world_size()
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0
    return int(rank), int(os.environ.get("WORLD_SIZE") or 1)


def rank_of(source: Any) -> int:
    rank, world_size = process_seat()
    if world_size == 1 and isinstance(source, DataLoader):
        return (parts.seat_of(parts.without_skips(source.batch_sampler)[0]) or (rank,))[0]
    return rank


def identity(source: Any) -> Description:
    """What all runs on a name must have in common, before or after a framework prepares it.

    It is skimmed, to save time. A difference that it misses still leads to another stream.
    """
    if not isinstance(source, DataLoader):
        return facts.look(source, "source", skim=True)
    batches = parts.unsharded(parts.without_skips(source.batch_sampler)[0])
    if isinstance(source.dataset, IterableDataset):
        order = Description()
    elif (part := parts.part_of(batches)) is not None:
        order = Description({"sampler": "shuffled" if part.shuffle else "in order"})
        order.facts["len(dataset)"] = str(part.total)
    else:
        sampler = source.sampler if batches is None else batches
        order = facts.look(sampler, "batch_sampler", without=source.dataset, skim=True)
    return facts.merged(order, _data(source, skim=True))


def for_iterable(source: Any, wants_gpu: bool) -> Plan:
    seat = process_seat()
    found = facts.look(source, "source", draws=seat[1] > 1)
    forks = not (wants_gpu or _uses_cuda(found))
    return Plan(
        {"data": found.digest},
        lambda rows, seeds: sources.AnyIterable(source, forks),
        forks,
        seat,
        needs_own_seed=seat[1] > 1,
        generators=tuple(found.by_type.values()) if forks else (),
    )


def for_loader(loader: DataLoader, wants_gpu: bool) -> Plan:
    is_iterable = isinstance(loader.dataset, IterableDataset)
    data = _data(loader, draws=is_iterable and process_seat()[1] > 1)
    plan = _for_data(loader, data, wants_gpu)
    moves = plan.forks and not loader.num_workers
    return plan.but(generators=tuple(data.by_type.values()) if moves else ())


def _for_data(loader: DataLoader, data: Description, wants_gpu: bool) -> Plan:
    batches, skip = parts.without_skips(loader.batch_sampler)
    process, told = process_seat(), parts.seat_of(batches)
    is_iterable = isinstance(loader.dataset, IterableDataset)
    forks = bool(loader.num_workers) or not (wants_gpu or _uses_cuda(data))
    seat = process if process[1] > 1 else told or process
    follows_epoch = bool(facts.epochs(loader.dataset) or facts.epochs(loader.collate_fn))
    about: dict[str, Any] = {"data": data.digest}

    # Ranks that are not each given a part, as under tensor parallelism, may have to stay in step.
    part = None if is_iterable or seat[1] != (told or (0, 1))[1] else parts.part_of(batches)
    if part is not None:
        common = {"forks": forks, "seat": seat, "late_join": not follows_epoch, "skip": skip}
        return _for_part(loader, part, parts.unsharded(batches), about, **common)

    seeks = forks and not is_iterable and _length(batches) <= _MOST_BATCHES
    order = batches if seeks else (loader.batch_sampler, loader.sampler)
    about["sampler"] = facts.look(order, "", draws=True, without=loader.dataset).digest
    if not seeks:
        return Plan(
            about | {"num_workers": loader.num_workers},
            lambda rows, seeds: sources.IterableLoader(loader, forks, seeds.workers),
            forks,
            seat,
            needs_own_seed=seat[1] > 1,
        )
    follows_epoch |= bool(facts.epochs(batches))
    return Plan(
        about,
        lambda rows, seeds: sources.SamplerLoader(loader, batches, seeds, seat[0]),
        forks,
        seat,
        late_join=seat[1] == 1 and not follows_epoch,
        needs_own_seed=seat[1] > 1,
        steps=None if len(batches) else 0,
        skip=skip,
        has_end=True,
    )


def _for_part(
    loader: DataLoader, part: parts.Part, batches: Any, about: dict[str, Any], **common: Any
) -> Plan:
    rows, drop_last = part.stride if part.by_batch else batches.batch_size, batches.drop_last
    steps = part.count // rows if drop_last else -(-part.count // rows)
    about, forks = about | {"sampler": repr(part)}, common["forks"]
    uncut = Plan(
        **common,
        about=about | {"batch size": rows, "drop_last": drop_last},
        make=lambda rows, seeds: sources.PartLoader(loader, part, rows, drop_last, seeds, forks),
        rows=rows,
        steps=steps,
        repeats_first=part.by_batch and len(part.indices()) <= (steps - 1) * rows,
    )
    if part.by_batch or not _only_stacks(loader):
        return uncut
    return dataclasses.replace(
        uncut,
        about=about,
        make=lambda rows, seeds: sources.PartLoader(loader, part, rows, False, seeds, forks),
        drop_last=drop_last,
        uncut=uncut,
    )


def _only_stacks(loader: DataLoader) -> bool:
    """Whether a sample's row is sure not to depend on the rest of its batch, as by padding."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return loader.collate_fn is default_collate and not getattr(dataset, "__getitems__", None)


def _data(loader: DataLoader, **options: bool) -> Description:
    names = ("dataset", "collate_fn", "worker_init_fn")
    return facts.merged(*(facts.look(getattr(loader, name), name, **options) for name in names))


def _uses_cuda(found: Description) -> bool:
    return facts.mentions_cuda(found) and runtime.any_gpu()


def _length(batches: Any) -> float:
    try:
        return len(batches)
    except (TypeError, NotImplementedError):
        return float("inf")
