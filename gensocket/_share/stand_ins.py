"""What `share` returns in place of a loader or an iterable.

Accelerate and Lightning do not iterate the DataLoader that they are given. They build another from
its attributes, and only then is it known which samples a rank gets. So the sharing rides on the one
attribute that every such copy keeps, `collate_fn`, and `DataLoader.__iter__` is patched to look for
it. A loader without it is iterated as ever.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gensocket._base.errors import UsageError
from gensocket._share.sharing import Sharing
from gensocket._share.sources import changed

_HOLDERS = ("base_dataloader", "_dataloader")  # In Accelerate's prepared loaders, and Fabric's.
_ALONE = "%r is being loaded by this run alone, and is not shared: %s."


class SharedCollate:
    """The user's collate function, and the sharing that goes with it."""

    def __init__(self, collate_fn: Callable[[Any], Any], dataset: Any, sharing: Sharing) -> None:
        self.collate_fn, self.dataset, self.sharing = collate_fn, dataset, sharing
        _patch()

    def __call__(self, samples: Any) -> Any:
        is_loading = sys._getframe(1).f_globals.get("__name__", "").endswith("_utils.fetch")
        if is_loading and getattr(get_worker_info(), "id", 0) == 0:
            why = "its loader has an iterator of its own, as a StatefulDataLoader does"
            self.sharing.say_once(_ALONE, self.sharing.name, why)
        return self.collate_fn(samples)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.collate_fn, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedCollate, (self.collate_fn, self.dataset, self.sharing)


class SharedLoader(DataLoader):
    """A DataLoader whose batches come from a stream."""

    def close(self) -> None:
        """Leave the stream, as the end of the process would. Another run takes over its serving."""
        if isinstance(self.collate_fn, SharedCollate):
            self.collate_fn.sharing.close()

    def __enter__(self) -> "SharedLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class SharedIterable:
    """An iterable whose batches come from a stream. Its other attributes are the original's."""

    def __init__(self, source: Any, sharing: Sharing, *, is_cut: bool) -> None:
        vars(self).update(_source=source, _sharing=sharing, _is_cut=is_cut)

    def __iter__(self) -> Iterator[Any]:
        return self._sharing.passes(self._source)

    def __len__(self) -> int:
        return self._sharing.length(self._source) if self._is_cut else len(self._source)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._source, name, value)

    def close(self) -> None:
        """Leave the stream, as the end of the process would. Another run takes over its serving."""
        self._sharing.close()

    def __enter__(self) -> "SharedIterable":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def inner_loader(source: Any) -> DataLoader | None:
    """The DataLoader that `source` is, or that a framework has put inside it."""
    held = getattr(source, "__dict__", {})
    found = (*map(held.get, _HOLDERS), source)
    return next((one for one in found if issubclass(type(one), DataLoader)), None)


def unshared(loader: DataLoader) -> DataLoader:
    collate: Any = loader.collate_fn
    return changed(loader, collate_fn=collate.collate_fn if _is_shared(loader) else collate)


def check_can_share(loader: DataLoader) -> None:
    if any(isinstance(v, _BaseDataLoaderIter) for k, v in vars(loader).items() if k != "_iterator"):
        raise UsageError(
            f"A {type(loader).__name__} starts loading when it is built, so it cannot be shared. "
            "Share a plain DataLoader, with persistent_workers=True."
        )


def stand_in(source: Any, sharing: Sharing) -> Any:
    """A copy of a DataLoader, or a prepared one itself, since its framework keeps track of it."""
    loader: Any = inner_loader(source)
    collate = SharedCollate(unshared(loader).collate_fn, loader.dataset, sharing)
    if loader is source:
        source = loader = copy.copy(loader)
        if type(loader) is DataLoader:
            loader.__class__ = SharedLoader
    # Lightning builds its copy from the first arguments, and then repeats these assignments.
    assignments = [*vars(loader).get("__pl_attrs_record", ()), (("collate_fn", collate), setattr)]
    assignments = [one for one in assignments if one[0][0] != "__class__"]
    vars(loader).update(collate_fn=collate, _iterator=None, __pl_attrs_record=assignments)
    if not hasattr(source, "close"):
        vars(source)["close"] = sharing.close
    return source


def _is_shared(loader: DataLoader) -> bool:
    return type(loader.collate_fn) is SharedCollate


def _sharing_of(loader: Any) -> Sharing | None:
    if not _is_shared(loader):
        return None
    shared, maker = loader.collate_fn, type(loader.batch_sampler).__module__
    # Accelerate gives each rank a wrapper or a shard of an iterable dataset.
    is_shard = all(isinstance(one, IterableDataset) for one in (loader.dataset, shared.dataset))
    if maker.startswith(("lightning.", "pytorch_lightning.")):
        why = "Lightning's predict notes each batch's indices as it is loaded"
        shared.sharing.say_once(_ALONE, shared.sharing.name, why)
    elif type(loader)._get_iterator is not DataLoader._get_iterator:
        return None
    elif (loader.dataset is shared.dataset or is_shard) and not maker.startswith("gensocket."):
        return shared.sharing
    loader.collate_fn = shared.collate_fn
    return None


@functools.cache
def _patch() -> None:
    alone = DataLoader.__iter__

    @functools.wraps(alone)
    def shared_or_alone(loader: Any) -> Any:
        sharing = _sharing_of(loader)
        return alone(loader) if sharing is None else sharing.passes(unshared(loader))

    DataLoader.__iter__ = shared_or_alone  # type: ignore[method-assign, assignment]
