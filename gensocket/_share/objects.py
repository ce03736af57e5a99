"""`share` of something that the run holds: a DataLoader, an iterable or a `Producer`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from gensocket._base.errors import UsageError
from gensocket._share import facts, parts, stand_ins
from gensocket._share.plans import Plan
from gensocket._share.runs import Request, Run
from gensocket._share.sharing import Sharing
from gensocket._source.adapters import as_producer, check_iterable
from gensocket.producer import Producer

_CUTTING = ("batch_size", "drop_last", "steps_per_epoch")
_SHARDING = ("shard", "job", "keep_tail")


def own_seed(source: Any) -> int:
    """The seed that decides the order of `source` when it is not shared."""
    if isinstance(source, Producer):
        return 0
    loader: DataLoader | None = stand_ins.inner_loader(source)
    if loader is not None:
        batches = parts.unsharded(parts.without_skips(loader.batch_sampler)[0])
        sampler = getattr(batches, "sampler", loader.sampler)
        # Accelerate gives a sampler that has no generator one with a random seed.
        owners = (loader,) if batches is not loader.batch_sampler else (sampler, loader)
        for generator in (getattr(owner, "generator", None) for owner in owners):
            if isinstance(generator, torch.Generator):
                return generator.initial_seed()
        if type(seed := getattr(sampler, "seed", None)) is int and seed > 0:
            return seed
    return torch.initial_seed()


def share_object(source: Any, request: Request, on_lag: str | None) -> Any:
    if isinstance(source, Producer):
        return _share_producer(as_producer(source), request, on_lag)
    loader = stand_ins.inner_loader(source)
    for option in _SHARDING + (_CUTTING if loader is not None else ()):
        if request.options.pop(option):
            raise UsageError(
                f"share takes a {type(source).__name__} as it is, so {option} does not apply. Set "
                "batch_size and drop_last on the loader, and give ranks their samples as you would "
                "without share."
            )
    request.options["shard"] = False
    if loader is not None:
        stand_ins.check_can_share(loader)
        return stand_ins.stand_in(source, Sharing(request, stand_ins.unshared(loader), on_lag))
    check_iterable(source)
    if isinstance(source, Iterator):
        raise UsageError(
            f"A {type(source).__name__} can be read only once, so no other run could take over. "
            "Share an object whose __iter__ starts afresh each time."
        )
    is_cut = any(request.options[option] for option in _CUTTING)
    return stand_ins.SharedIterable(source, Sharing(request, source, on_lag), is_cut=is_cut)


class _ProducerRun(Run):
    admission: Any = None

    def close(self) -> None:
        super().close()
        if self.admission is not None:
            self.admission.close()


def _share_producer(producer: Producer, request: Request, on_lag: str | None) -> Run:
    found = facts.look(producer, "producer")
    admission = facts.admit(request.name, 0, found)
    plan = Plan({"batch size or workers": found.digest}, lambda rows, seeds: producer)
    device = request.options["device"]
    try:
        run = _ProducerRun(request, plan, device, on_lag=on_lag or "own_pace", or_wait=not on_lag)
    except BaseException:
        admission.close()
        raise
    run.admission = admission
    return run
