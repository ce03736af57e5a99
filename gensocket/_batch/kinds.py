"""The batch types of torch, torchvision and transformers, as plain data and back.

A *kind* is a list of plain values that names a type, and holds what it has beside its items. Only
the types listed here are ever built from one, so reading a kind runs no code of the sender's.
"""

import copy
import functools
import importlib
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

from gensocket._base.errors import UsageError

Kind = list[Any]
_PLAIN = {dict, OrderedDict, list, tuple, torch.Tensor, np.ndarray, np.memmap}
_ONLY_ITEMS = {
    *("collections.defaultdict", "collections.UserDict", "collections.ChainMap"),
    *("builtins.mappingproxy", "torch.nn.parameter.Parameter"),
}
"""These arrive plain, with all their data."""
_TV_TENSORS = ("Image", "Video", "Mask", "BoundingBoxes", "KeyPoints")
_USER_DICTS = ("BatchEncoding", "BatchFeature")


class PerSample(list):
    """A list with one item per sample, for a batch whose shapes would not show that.

    Return it from a collate function or a producer. Trainers get a plain list.
    """


class _PerSampleTuple(tuple):
    pass


class _Fields(list):
    pass


class _FieldsTuple(tuple):
    pass


_MARKS: dict[type, bool] = {
    PerSample: True,
    _PerSampleTuple: True,
    _Fields: False,
    _FieldsTuple: False,
}


for _cls in _MARKS:  # Torch's tree functions, and so torchvision's transforms, go by exact type.
    _pytree.register_pytree_node(_cls, lambda xs: (list(xs), type(xs)), lambda xs, cls: cls(xs))


def mark(items: Any, per_sample: bool) -> Any:
    """A list or tuple that says whether it holds samples or fields."""
    if isinstance(items, list):
        return PerSample(items) if per_sample else _Fields(items)
    return _PerSampleTuple(items) if per_sample else _FieldsTuple(items)


def mark_of(items: Any) -> bool | None:
    return _MARKS.get(type(items))


def is_named(value: Any) -> bool:
    """Whether it is a tuple whose items have names, and so are fields."""
    return hasattr(value, "_fields") or type(value).__module__ == "torch.return_types"


def kind_of(value: Any) -> Kind | None:
    """What a container, tensor or array is beyond the plain one, if anything."""
    cls: Any = type(value)
    if cls in _PLAIN:
        return None
    if cls in _MARKS:
        return ["mark", _MARKS[cls]]
    module, name = cls.__module__, cls.__name__
    if cls in (torch.Size, PackedSequence):
        return [name]
    if module == "torch.return_types":
        return ["return_types", name]
    if module.startswith("torchvision.tv_tensors") and name in _TV_TENSORS:
        about = {key: getattr(value, key) for key in ("clamping_mode",) if hasattr(value, key)}
        if hasattr(value, "canvas_size"):
            about["canvas_size"] = [int(side) for side in value.canvas_size]
        if hasattr(value, "format"):
            about["format"] = value.format.name
        return ["tv_tensors", name, about]
    if module.startswith(("transformers.", __name__)):
        if name in _USER_DICTS:
            return [name]
        if any(base.__name__ == "ModelOutput" for base in cls.__mro__):
            return ["ModelOutput", module, name]
    if module.startswith("gensocket.") or (hasattr(cls, "_fields") and not _has_methods(cls)):
        return None
    return ["lost", f"{module}.{cls.__qualname__}"]


def restore(kind: Kind | None, plain: Any) -> Any:
    """`plain` as that kind. A tensor keeps its memory."""
    if kind is None:
        return plain
    try:
        match kind:
            case ["mark", per_sample]:
                return mark(plain, per_sample)
            case ["Size"]:
                return torch.Size(plain)
            case ["PackedSequence"]:
                return PackedSequence._make(plain)
            case ["return_types", name] if not name.startswith("__"):
                cls = getattr(torch.return_types, name)
                if isinstance(cls, type) and issubclass(cls, tuple):
                    return cls(plain)
            case ["tv_tensors", name, about] if name in _TV_TENSORS:
                return _tv_tensor(plain, name, about)
            case [name] if name in _USER_DICTS:
                return _as_dict(name)(plain)
            case ["ModelOutput", module, name] if module.startswith("transformers."):
                return _model_output(plain, module, name)
            case ["lost", name]:
                check_loss(name, "A part of the batch")
                return plain
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"The batch holds a {'.'.join(part for part in kind if isinstance(part, str))}, which "
            f"cannot be built here: {error}. Install the release of its library that made it."
        ) from None
    raise ValueError(f"unknown type {kind!r}")


def check_loss(name: str, where: str) -> None:
    """Raise `UsageError` if a type that a stream does not carry may hold more than its items."""
    if name not in _ONLY_ITEMS:
        raise UsageError(
            f"{where} is a {name}, which would arrive without its own methods and attributes. Make "
            "it a plain dict, list, tuple, tensor or array, in the dataset or a map stage, with "
            "those attributes as fields."
        )


@functools.lru_cache(256)
def _has_methods(cls: Any) -> bool:
    names = (name for base in cls.__mro__[:-2] for name in vars(base))
    return any(not name.startswith("_") and name not in cls._fields for name in names)


def _tv_tensor(plain: torch.Tensor, name: str, about: dict[str, Any]) -> torch.Tensor:
    tv_tensors = importlib.import_module("torchvision.tv_tensors")
    typed: Any = plain.as_subclass(getattr(tv_tensors, name))
    if "clamping_mode" in about:
        typed.clamping_mode = about["clamping_mode"]
    if "canvas_size" in about:
        typed.canvas_size = tuple(about["canvas_size"])
    if "format" in about:
        typed.format = tv_tensors.BoundingBoxFormat[about["format"]]
    return typed


def _model_output(plain: dict[str, Any], module: str, name: str) -> Any:
    cls = getattr(importlib.import_module(module), name)
    if not issubclass(cls, importlib.import_module("transformers.utils").ModelOutput):
        raise ValueError(f"{module}.{name} is no ModelOutput")
    output = cls.__new__(cls)  # Its constructor would take a lone list or dict apart.
    for key, value in plain.items():
        output[key] = value
    return output


class _RealDict(dict):
    """Makes a real dict of one of transformers' `UserDict`s, whose methods all work on `data`."""

    _library: Any

    def __init__(self, *args: Any, **options: Any) -> None:
        self._library.__init__(self, *args, **options)

    @property
    def data(self) -> dict[Any, Any]:
        return self

    @data.setter
    def data(self, items: dict[Any, Any]) -> None:
        items = dict(items)
        self.clear()
        self.update(items)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) or (not isinstance(key, slice) and key in self):
            return super().__getitem__(key)
        return self._library.__getitem__(self, key)

    def copy(self) -> Any:
        return type(self)(dict(self))

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return type(self)(copy.deepcopy(dict(self), memo))

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        """Saved, it is a plain dict, which `torch.load` accepts."""
        return dict, (dict(self),)


@functools.cache
def _as_dict(name: str) -> Any:
    library = getattr(importlib.import_module("transformers"), name)
    cls = type(library)(name, (_RealDict, library), {"_library": library, "__module__": __name__})
    _pytree.register_pytree_node(
        cls,
        lambda batch: (list(batch.values()), list(batch)),
        lambda values, keys: cls(dict(zip(keys, values, strict=True))),
    )
    return cls
