"""The work of `DatasetProducer`: all that runs a user's code, and so needs seeded generators."""

import inspect
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

from torch.utils.data import Dataset, IterableDataset

from gensocket.kit import UsageError, check_whole, leaves, set_epoch
from gensocket.producers._dataset.collating import collate, column_kinds
from gensocket.producers._dataset.seeding import seed_globals


def is_factory(dataset: Any) -> bool:
    return isinstance(dataset, type) or (
        callable(dataset) and not isinstance(dataset, (Dataset, Iterable, Sized))
    )


def with_split(dataset: Any, split: str) -> Any:
    """`dataset`, told which split to load. Training data is never passed off as another split."""
    if is_factory(dataset):
        bound = _as_partial(dataset).keywords
        parameters = _parameters(dataset)
        options: dict[str, Any] = {"split": split}
        if split in ("train", "test"):
            options["train"] = split == "train"
        for name, value in options.items():
            if name in bound and bound[name] == value:
                return dataset
            if name in parameters and name not in bound:
                return partial(dataset, **{name: value})
    if split != "train":
        raise UsageError(
            f"split={split} cannot be passed on to this dataset. That takes a class or function "
            "(_partial_: true) with a `split` or `train` argument that is left unset. "
            "Or keep split=train, and choose the data with the dataset's own arguments."
        )
    return dataset


def with_pixels(dataset: Any, pixels: str) -> Any:
    """`dataset`, told to give uint8 if that is asked for. Only it knows what its pixels are."""
    if pixels == "float32":
        return dataset
    if not (is_factory(dataset) and "pixels" in _parameters(dataset)):
        raise UsageError(
            f"pixels={pixels} cannot be passed on to this dataset. That takes a class or function "
            "(_partial_: true) with a `pixels` argument. Or keep pixels=float32, which serves "
            "samples as they are, and have the dataset or its transform return uint8."
        )
    return partial(dataset, pixels=pixels)


@dataclass
class Description:
    indexed: bool
    size: int | None
    classes: list[str] | None
    features: dict[str, str]


@dataclass
class Loading:
    """Builds the dataset at its first use, in whichever process that happens."""

    source: Any
    transform: Callable[[Any], Any] | None
    collate_fn: Callable[[list[Any]], Any] | None
    seed: int
    pixels: str = "float32"
    features: dict[str, str] | None = None
    """The dataset's, since a process that only finishes batches never builds it."""
    _latest: ClassVar[tuple[object, int] | None] = None
    """Who in this process last set an epoch, and which. Two producers may share a dataset."""

    def __post_init__(self) -> None:
        self._pass: Iterator[Any] = iter(())
        self._token = object()

    @cached_property
    def _dataset(self) -> Any:
        return self._build()

    def _build(self) -> Any:
        if not is_factory(self.source):
            return self.source
        _check_arguments(self.source)
        seed_globals(self.seed, "dataset")
        return self.source()

    def for_another_pass(self) -> "Loading":
        """What a fork reads while a pass is open here. It builds its own dataset if it can."""
        if isinstance(self.source, Iterator) and not hasattr(self.source, "__dict__"):
            raise UsageError(
                f"The dataset is a {type(self.source).__name__} object, which cannot be read in "
                "two places at once. Pass a function that makes it."
            )
        return replace(self)

    def describe(self) -> Description:
        dataset = self._dataset
        kind = type(dataset).__name__
        if isinstance(dataset, (str, bytes)) or (isinstance(dataset, Mapping) and 0 not in dataset):
            raise UsageError(
                f"dataset is a {kind}, not a dataset of samples. Name its class or function with "
                "producer.dataset._target_=my_module.MyData, and choose one split of it."
            )
        try:
            size = len(dataset)
        except (TypeError, NotImplementedError):
            size = None
        indexed = (
            size is not None
            and hasattr(dataset, "__getitem__")
            and not isinstance(dataset, IterableDataset)
        )
        if not indexed and not isinstance(dataset, Iterable):
            raise UsageError(f"The dataset ({kind}) needs __getitem__ and __len__, or __iter__.")
        if not indexed:
            check_whole(dataset)
        if size == 0:
            raise UsageError(f"The dataset ({kind}) is empty. Check its path and split.")
        self.features = {} if self.transform else column_kinds(dataset)
        return Description(indexed, size, _classes(dataset), self.features)

    def make(self, indices: list[int], epoch: int) -> Any:
        """The batch of these samples of a map-style dataset."""
        dataset, samples = self._dataset, []
        if Loading._latest != (self._token, epoch):
            size = len(dataset)
            self._set_epoch(dataset, epoch)
            if len(dataset) != size:
                raise UsageError(
                    f"set_epoch({epoch}) took the dataset from {size} samples to {len(dataset)}. "
                    "Keep its length, or make it an IterableDataset."
                )
        for index in indices:
            seed_globals(self.seed, "sample", epoch, index)
            sample = dataset[index]
            samples.append(sample if self.transform is None else self.transform(sample))
        return self._collate(samples, epoch, indices[0])

    def read(self, epoch: int, first: int, count: int) -> list[Any]:
        """The next samples of an iterable dataset; fewer at its end. `first=0` begins a pass."""
        if first == 0:
            self._pass = iter(())  # The last pass cleans up before this one starts.
            dataset = self._dataset
            if isinstance(dataset, Generator):  # It runs once, so each pass needs a new one.
                dataset = self._build()
            self._set_epoch(dataset, epoch)
            self._pass = iter(dataset)
        samples: list[Any] = []
        for position in range(first, first + count):
            seed_globals(self.seed, "read", epoch, position)
            try:  # Not `islice`: its `iter` would restart a dataset that is its own iterator.
                samples.append(next(self._pass))
            except StopIteration:
                break
        return samples

    def finish(self, samples: list[Any], epoch: int, first: int) -> Any:
        """The batch of samples that `read` returned."""
        if Loading._latest != (self._token, epoch):  # This process may not be the one that reads.
            self._set_epoch(None, epoch)
        if self.transform is not None:
            for row, sample in enumerate(samples):
                seed_globals(self.seed, "sample", epoch, first + row)
                samples[row] = self.transform(sample)
        return self._collate(samples, epoch, first)

    def _set_epoch(self, dataset: Any, epoch: int) -> None:
        seed_globals(self.seed, "epoch", epoch)
        for part in (dataset, self.transform, self.collate_fn):
            set_epoch(part, epoch)
        Loading._latest = self._token, epoch

    def _collate(self, samples: list[Any], epoch: int, first: int) -> Any:
        seed_globals(self.seed, "collate", epoch, first)
        batch = self._stack(samples)
        kinds = (str(getattr(leaf, "dtype", "")) for _, leaf in leaves(batch))
        if self.pixels == "uint8" and not any(kind.endswith("uint8") for kind in kinds):
            raise UsageError(
                "pixels=uint8, but the batch holds no uint8. The transform and collate_fn are "
                "given values from 0 to 255 and must keep them so. Or set pixels=float32."
            )
        return batch

    def _stack(self, samples: list[Any]) -> Any:
        if self.collate_fn is not None:
            return self.collate_fn(samples)
        try:
            return collate(samples, self.features)
        except (TypeError, RuntimeError) as error:
            raise UsageError(
                f"The dataset's samples cannot be stacked into a batch: {error}. Give the "
                "producer a transform that returns tensors of one shape, or a collate_fn."
            ) from error


def _as_partial(factory: Any) -> partial[Any]:
    return factory if isinstance(factory, partial) else partial(factory)


def _parameters(factory: Any) -> set[str]:
    try:
        return set(inspect.signature(_as_partial(factory).func).parameters)
    except ValueError:  # Built-in types have no signature.
        return set()


def _check_arguments(source: Any) -> None:
    factory = _as_partial(source)
    try:
        inspect.signature(factory.func).bind(*factory.args, **factory.keywords)
    except ValueError:  # Built-in types have no signature.
        pass
    except TypeError as error:
        raise UsageError(
            f"Cannot build the dataset {getattr(factory.func, '__name__', factory.func)}: {error}. "
            "Give it its arguments as in +producer.dataset.root=data"
        ) from None


def _classes(dataset: Any) -> list[str] | None:
    """Class names, where torchvision or Hugging Face datasets keep them."""
    names = getattr(dataset, "classes", None)
    features = getattr(dataset, "features", None)
    if names is None and isinstance(features, Mapping):
        names = getattr(features.get("label"), "names", None)
    return [str(name) for name in names] if isinstance(names, Iterable) else None
