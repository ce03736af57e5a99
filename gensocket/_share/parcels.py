"""Batches of the run's own classes, which a stream would refuse or make plain.

Every run holds the same code, so such a batch is pickled. Its tensors travel beside the pickle, as
any batch's do.
"""

import gc
import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gensocket._base.errors import UsageError
from gensocket._batch.kinds import kind_of

KEY = "gensocket.pickle"
_PLAIN = {type(None), bool, int, float, complex, str, bytes, bytearray}
_local_classes: dict[tuple[str, str], type] = {}


def wrap(batch: Any) -> Any:
    """`batch` itself, if a stream carries it as it is."""
    if _is_carried(batch):
        return batch
    packer = _Packer(data := io.BytesIO())
    try:
        packer.dump(batch)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"A batch cannot be sent to the runs that share it ({error}). Have the collate "
            "function return tensors, plain data, and objects that hold those."
        ) from error
    # The one row keeps a batch whose tensors are all empty from being taken for no batch.
    return {KEY: data.getvalue(), "row": torch.zeros(1), "arrays": packer.arrays}


def unwrap(batch: Any) -> Any:
    if type(batch) is not dict or KEY not in batch:
        return batch
    return _Unpacker(batch).load()


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided and not (value.is_nested or value.is_quantized)
        return is_dense and _keeps_type(value)
    return type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject


def _keeps_type(value: Any) -> bool:
    kind = kind_of(value)
    return kind[0] != "lost" if kind else not hasattr(value, "_fields")


def _is_carried(value: Any) -> bool:
    if type(value) in _PLAIN or isinstance(value, np.number | np.bool_) or _is_array(value):
        return True
    if not isinstance(value, Mapping | list | tuple) or not _keeps_type(value):
        return False
    items = [*value, *value.values()] if isinstance(value, Mapping) else value
    return all(map(_is_carried, items))


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.arrays: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        if _is_array(value):
            self.arrays[len(self.arrays)] = value
            return len(self.arrays) - 1
        if isinstance(value, type) and not _can_import(value):
            return value.__module__, value.__qualname__
        return None


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(parcel[KEY]))
        self._arrays = parcel["arrays"]

    def persistent_load(self, key: Any) -> Any:
        return self._arrays[key] if isinstance(key, int) else _local_class(key)


def _can_import(cls: type) -> bool:
    try:
        pickle.dumps(cls)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


def _local_class(key: tuple[str, str]) -> type:
    """The latest class of that name, such as one that a function defines."""
    if key not in _local_classes:
        gc.collect()  # Classes of earlier calls linger in cycles.
        classes = [object]
        for cls in classes:
            classes += [sub for sub in type.__subclasses__(cls) if sub.__base__ is cls]
            if (getattr(cls, "__module__", None), cls.__qualname__) == key:
                _local_classes[key] = cls
    if key not in _local_classes:
        raise UsageError(
            f"A batch holds a {key[1]}, which this run has not defined. Define that class outside "
            "the dataset's and the collate function's code."
        )
    return _local_classes[key]


def forget_classes() -> None:
    """A new loader may come with new classes of the same names."""
    _local_classes.clear()
