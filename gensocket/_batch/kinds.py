"""The batch types of torch, torchvision and transformers, as plain data and back.

A *kind* is a list of plain values that names a type, and holds what it has beside its items. Only
the types listed here are ever built from one, so reading a kind runs no code of the sender's.
"""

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
    """A list with one item per sample, such as loose images or a dict of boxes for each.

    Return it from a collate function or a producer. Trainers get a plain list.
    """


# Torch's tree functions, and so torchvision's transforms, go by exact type.
_pytree.register_pytree_node(PerSample, lambda xs: (list(xs), None), lambda xs, _: PerSample(xs))


def kind_of(value: Any) -> Kind | None:
    """What a container, tensor or array is beyond the plain one, if anything."""
    cls: Any = type(value)
    if cls in _PLAIN:
        return None
    if cls is PerSample:
        return ["mark", True]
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
    if module.startswith("transformers."):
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
            case ["mark", True]:
                return PerSample(plain)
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
                return getattr(importlib.import_module("transformers"), name)(plain)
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
