"""A batch as JSON plus named tensors, and back. Recordings depend on it: only ever add to it."""

import collections
import contextlib
import functools
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from gensocket import PerSample
from gensocket.kit import Splitter, UsageError, kind_of, restore_kind

# Every release of safetensors holds these. Other dtypes are stored as their bytes.
_NATIVE = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"}
_BUILT: dict[str, Any] = {
    kind.__name__: kind for kind in (list, dict, collections.OrderedDict, tuple, bytes, bytearray)
}


class Packer:
    """Describes one batch, and collects copies of its tensors under names like `3/image`."""

    def __init__(self, prefix: str) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._prefix = prefix

    def pack(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        """`value` as JSON data. Each JSON object in it has a `type`."""
        node = self._plain(value, path)
        if isinstance(value, Mapping | list | tuple | torch.Tensor) and (kind := kind_of(value)):
            node = node if isinstance(node, dict) else {"type": "list", "items": node}
            node["kind"] = kind
        return node

    def _plain(self, value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, Mapping):
            kind = "OrderedDict" if isinstance(value, collections.OrderedDict) else "dict"
            items = [[self.pack(k, path), self.pack(v, (*path, k))] for k, v in value.items()]
            return {"type": kind, "items": items}
        if isinstance(value, list | tuple):
            items = [self.pack(item, (*path, at)) for at, item in enumerate(value)]
            if fields := getattr(value, "_fields", None):
                name = type(value).__name__
                return {"type": "namedtuple", "name": name, "fields": fields, "items": items}
            return items if isinstance(value, list) else {"type": "tuple", "items": items}
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value, path)
        if isinstance(value, bytes | bytearray):
            return {"type": type(value).__name__, "data": self._store(_as_tensor(value), path)}
        if isinstance(value, complex):
            return {"type": "complex", "items": [self.pack(value.real), self.pack(value.imag)]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"type": "float", "bits": struct.pack(">d", value).hex()}
        return value

    def _tensor(self, value: torch.Tensor, path: tuple[Any, ...]) -> dict[str, Any]:
        dtype = str(value.dtype).removeprefix("torch.")
        stored = torch.empty(value.shape, dtype=value.dtype)
        stored.copy_(value.detach().as_subclass(torch.Tensor))
        if dtype not in _NATIVE and dtype != "bfloat16":
            stored = stored.view(-1).view(torch.uint8)
        data = self._store(stored, path)
        return {"type": "tensor", "dtype": dtype, "shape": list(value.shape), "data": data}

    def _array(self, value: Any, path: tuple[Any, ...]) -> dict[str, Any]:
        array = np.array(value, order="C")
        native = array.dtype.name in _NATIVE and array.dtype.isnative
        stored = torch.from_numpy(array) if native else _as_tensor(array.tobytes())
        return {
            "type": "array" if isinstance(value, np.ndarray) else "scalar",
            "dtype": self.pack(dtype_to_descr(array.dtype)),
            "shape": list(array.shape),
            "data": self._store(stored, path),
        }

    def _store(self, tensor: torch.Tensor, path: tuple[Any, ...]) -> str:
        name = "/".join([self._prefix, *map(str, path)]).encode(errors="replace").decode()
        if name in self.tensors:
            name += f"#{len(self.tensors)}"
        while name in self.tensors:
            name += "#"
        self.tensors[name] = tensor
        return name


def unpack(node: Any, tensor: Callable[[str], torch.Tensor]) -> Any:
    """The value that `node` describes. Its tensors and arrays are views of what `tensor` gives."""
    if isinstance(node, list):
        return [unpack(item, tensor) for item in node]
    if not isinstance(node, dict):
        return node
    kind, plain = node.get("kind"), _plain(node, tensor)
    # Older files name types of which they kept only the items, and mark fields and texts too.
    is_texts = type(plain) is tuple and all(isinstance(item, str | bytes) for item in plain)
    if kind and (kind[0] == "lost" or kind == ["mark", False] or (kind[0] == "mark" and is_texts)):
        return plain
    return restore_kind(kind, plain)


def column_lists(node: Any, count: int, path: tuple[Any, ...] = ()) -> dict[Any, bool]:
    """For `Splitter.split`: how to read the plain lists of an older batch of `count` samples.

    One of that length is a column unless its items are, and one of another length is not.
    """
    if type(node) is PerSample:
        return {path: True}
    if not isinstance(node, Mapping | list | tuple):
        return {}
    found: dict[Any, bool] = {}
    for key, item in node.items() if isinstance(node, Mapping) else enumerate(node):
        found |= column_lists(item, count, (*path, key))
    if type(node) not in (list, tuple):
        return found
    if len(node) != count:
        return found | {path: False}
    with contextlib.suppress(UsageError):
        inner = {at[len(path) :]: is_column for at, is_column in found.items()}
        if Splitter().split(node, count, lists=inner).count == count:
            return found
    return {path: True}


def _plain(node: dict[str, Any], tensor: Callable[[str], torch.Tensor]) -> Any:
    items = unpack(node.get("items"), tensor)
    match node["type"]:
        case "list" | "dict" | "OrderedDict" | "tuple":
            return _BUILT[node["type"]](items)
        case "namedtuple":
            return _named_tuple(node["name"], tuple(node["fields"]))(*items)
        case "complex":
            return complex(*items)
        case "float":
            return struct.unpack(">d", bytes.fromhex(node["bits"]))[0]
        case "bytes" | "bytearray":
            return _BUILT[node["type"]](tensor(node["data"]).numpy().data)
        case "tensor":
            stored, dtype = tensor(node["data"]), getattr(torch, node["dtype"])
            if not stored.numel():
                stored = torch.empty(0, dtype=dtype)
            elif stored.dtype != dtype:  # Bytes, which a copy aligns.
                stored = stored.clone().view(dtype)
            return stored.view(node["shape"])
        case "array" | "scalar":
            dtype = descr_to_dtype(unpack(node["dtype"], tensor))
            if dtype.hasobject:
                raise ValueError("an array holds Python objects")
            array = np.ndarray(node["shape"], dtype, tensor(node["data"]).numpy())
            return array if node["type"] == "array" else array[()]
    raise ValueError(f"unknown type {node['type']!r}")


def _as_tensor(data: bytes | bytearray) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)
