"""A batch as a skeleton (msgpack) plus the raw bytes of its tensors. Nothing is pickled.

In a skeleton, `None`, booleans, floats and ordinary integers, strings and bytes stand for
themselves. Anything else is a list that starts with a tag.
"""

import ast
import functools
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from gensocket._base.errors import UsageError
from gensocket._base.limits import MAX_BATCH_BYTES, MAX_NESTING, MAX_VALUES
from gensocket._batch.kinds import check_loss, kind_of, restore
from gensocket._batch.tree import Path, check_nesting, key_name

_ALIGNMENT = 64
_PLAIN = (type(None), bool, float, bytes)
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one stretch of memory, each once, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride != expected:
                return False
            expected *= size
    return True


@dataclass(frozen=True, slots=True)
class Placed:
    """A tensor or array, and where its bytes go."""

    source: torch.Tensor | np.ndarray
    region: int
    offset: int
    strides: tuple[int, ...]


class Packing:
    """The plan for writing one batch. Region 0 is on the host, and ends with the skeleton.

    `home` gives the index of the GPU that a tensor should be shared on, or `None` for the host.
    """

    def __init__(self, batch: Any, home: Callable[[torch.Tensor], int | None]) -> None:
        self.homes: list[int | None] = [None]
        self.sizes = [0]
        self.placed: list[Placed] = []
        self._home = home
        self._values = 0
        self._on_host: set[int] = set()
        self.skeleton = msgspec.msgpack.encode(self._node(batch, ()))
        self.skeleton_span = self._reserve(0, len(self.skeleton)), self.sizes[0]
        if sum(self.sizes) > MAX_BATCH_BYTES:
            raise UsageError(
                f"A batch of {sum(self.sizes) / 2**30:.1f} GiB is over the limit of "
                f"{MAX_BATCH_BYTES // 2**30} GiB. Use a smaller batch size in the producer."
            )
        for at, placed in enumerate(self.placed):  # Only now, when they are known to fit.
            if isinstance(placed.source, np.ndarray) and not _is_packed(placed.source):
                self.placed[at] = replace(placed, source=np.ascontiguousarray(placed.source))

    def _reserve(self, region: int, size: int) -> int:
        offset = -(-self.sizes[region] // _ALIGNMENT) * _ALIGNMENT
        self.sizes[region] = offset + size
        return offset

    def _node(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return _typed(value, self._tensor(value, path), path)
        if kind in _PLAIN or (kind is int and -(2**63) <= value < 2**63):
            return value
        if kind is str:
            return value if value.isascii() else ["str", value.encode(errors="surrogatepass")]
        if isinstance(value, (Mapping, list, tuple)):
            return _typed(value, self._container(value, path), path)
        if isinstance(value, np.ndarray):
            return _typed(value, self._array(value, path), path)
        if isinstance(value, np.generic):
            return self._array(value, path)
        if kind is int:
            return ["int", hex(value)]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind is bytearray:
            return ["bytearray", value]
        raise _refusal(path, f"a {kind.__module__}.{kind.__qualname__}")

    def _container(self, value: Any, path: Path) -> list[Any]:
        self._values += len(value)
        if len(path) >= MAX_NESTING:
            check_nesting(value, path)
        if self._values > MAX_VALUES:
            raise UsageError(
                f"With {key_name(path)} the batch holds over {MAX_VALUES:,} separate values. "
                "Put long lists of numbers in tensors or arrays."
            )
        if isinstance(value, Mapping):
            keys = [self._node(key, (*path, key)) for key in value]
            items = [self._node(item, (*path, key)) for key, item in value.items()]
            return ["ordered" if isinstance(value, OrderedDict) else "dict", keys, items]
        if isinstance(value, PackedSequence):  # Torch wants these on the CPU.
            self._on_host.add(id(value.batch_sizes))
        items = [self._node(item, (*path, at)) for at, item in enumerate(value)]
        if hasattr(value, "_fields"):
            return ["named", type(value).__name__, value._fields, items]
        return ["list" if isinstance(value, list) else "tuple", items]

    def _tensor(self, value: torch.Tensor, path: Path) -> list[Any]:
        if value.layout is not torch.strided or value.is_nested or value.is_quantized:
            kind = "nested" if value.is_nested else "quantized" if value.is_quantized else "sparse"
            raise _refusal(path, f"a {kind} tensor ({value.layout})")
        if value.is_meta:
            raise _refusal(path, "a tensor on the meta device")
        on_host = id(value) in self._on_host
        if type(value) is not torch.Tensor or value.requires_grad:
            value = value.detach().as_subclass(torch.Tensor)
        home = None if on_host else self._home(value)
        if home not in self.homes:
            self.homes.append(home)
            self.sizes.append(0)
        region = self.homes.index(home)
        offset = self._reserve(region, value.nbytes)
        strides = (value if is_dense(value) else torch.empty_like(value, device="meta")).stride()
        self.placed.append(Placed(value, region, offset, strides))
        return ["tensor", region, offset, str(value.dtype), tuple(value.shape), strides]

    def _array(self, value: np.ndarray | np.generic, path: Path) -> list[Any]:
        dtype = value.dtype
        if dtype.hasobject or dtype.isbuiltin == 2 or isinstance(value, np.ma.MaskedArray):
            raise _refusal(path, f"a NumPy {type(value).__name__} of dtype {dtype}")
        descr = repr(np.lib.format.dtype_to_descr(dtype))
        if isinstance(value, np.generic):
            array = np.asarray(value)
            return ["scalar", repr(np.lib.format.dtype_to_descr(array.dtype)), array.tobytes()]
        offset = self._reserve(0, value.nbytes)
        strides = value.strides
        if not _is_packed(value):
            rows = torch.empty(value.shape, dtype=torch.uint8, device="meta").stride()
            strides = tuple(stride * value.itemsize for stride in rows)
        self.placed.append(Placed(value, 0, offset, strides))
        return ["array", offset, descr, value.shape, strides]


def _is_packed(array: np.ndarray) -> bool:
    return array.flags.c_contiguous or array.flags.f_contiguous


def _typed(value: Any, node: list[Any], path: Path) -> list[Any]:
    if (kind := kind_of(value)) and kind[0] == "lost":
        check_loss(kind[1], key_name(path))
    return node if kind is None else ["typed", kind, node]


def _refusal(path: Path, what: str) -> UsageError:
    return UsageError(
        f"{key_name(path)} is {what}, which a stream cannot carry. Convert it, in the dataset or "
        "its collate function, to dense tensors, NumPy arrays, strings, bytes or numbers."
    )


@torch.inference_mode(False)  # The views are kept, and may next be used for training.
def unpack(skeleton: bytes, regions: Sequence[torch.Tensor]) -> Any:
    """The batch, with its tensors and arrays as views of `regions`."""
    return _build(regions, msgspec.msgpack.decode(skeleton))


def _build(regions: Sequence[torch.Tensor], node: Any) -> Any:
    if type(node) is not list:
        return node
    build = functools.partial(_build, regions)
    match node:
        case ["tensor", region, offset, dtype, shape, strides]:
            return view(regions[region], offset, _DTYPES[dtype], shape, strides)
        case ["dict" | "ordered" as kind, keys, items]:
            pairs = zip(map(build, keys), map(build, items), strict=True)
            return dict(pairs) if kind == "dict" else OrderedDict(pairs)
        case ["typed", kind, plain]:
            return restore(kind, build(plain))
        case ["list", items]:
            return [build(item) for item in items]
        case ["tuple", items]:
            return tuple(map(build, items))
        case ["named", name, fields, items]:
            return _named(name, tuple(fields))(*map(build, items))
        case ["array", offset, descr, shape, strides]:
            array = np.ndarray(shape, _dtype(descr), regions[0].numpy(), offset, strides)
            array.flags.writeable = False
            return array
        case ["scalar", descr, data]:
            return np.frombuffer(data, _dtype(descr))[0]
        case ["str", data]:
            return data.decode(errors="surrogatepass")
        case ["int", digits]:
            return int(digits, 16)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["bytearray", data]:
            return bytearray(data)
    raise ValueError(f"Unknown node {node[:1]} in a batch's structure.")


def view(
    memory: torch.Tensor,
    offset: int,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    """A tensor over some of the bytes in `memory`."""
    size = torch.Size(shape).numel() * dtype.itemsize
    return memory[offset : offset + size].view(dtype).as_strided(shape, strides)


@functools.lru_cache(256)
def _dtype(descr: str) -> np.dtype:
    return np.lib.format.descr_to_dtype(ast.literal_eval(descr))


@functools.lru_cache(256)
def _named(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)
