"""Samples as bytes, and the way from the store to a batch with one copy.

A worker that collates with torch's own function never reads large tensors. It sends where they
lie, and the loop's process reads them straight into a batch, in memory that it uses again.
"""

import io
import pickle
import types
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from gensocket._base.errors import GensocketError
from gensocket._memory.recycle import LARGE, Recycler
from gensocket._share.exchange import Offer
from gensocket._share.seats import store_at

_APART_BYTES = 2**12
_PLAIN = (np.ndarray, np.generic, np.dtype, torch.dtype, type, types.FunctionType)
_batches = Recycler(keep=8)


class Packed(pickle.Pickler):
    """`data` is a pickle, and `arrays` are the bytes of its large tensors."""

    def __init__(self, value: Any) -> None:
        self.arrays: list[np.ndarray] = []
        self.is_plain = True
        """Whether it holds no object whose code might look at its tensors."""
        super().__init__(file := io.BytesIO(), 5, buffer_callback=self._stays_inside)
        self.dump(value)
        self.data = file.getvalue()
        self.clear_memo()

    def _stays_inside(self, buffer: pickle.PickleBuffer) -> bool:
        return not self.arrays or memoryview(buffer).obj is not self.arrays[-1]

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            self.is_plain &= isinstance(value, (*_PLAIN, types.BuiltinFunctionType))
            return NotImplemented
        if value.requires_grad or value.is_quantized or not value.is_cpu:
            raise TypeError("a tensor is on a GPU, is quantized, or needs gradients")
        if type(value) is not torch.Tensor or vars(value):
            self.is_plain = False
            return (
                torch.Tensor.as_subclass,
                (value.as_subclass(torch.Tensor), type(value)),
                vars(value),
            )
        order = list(range(value.ndim))
        if not value.is_contiguous():
            order.sort(key=value.stride, reverse=True)
        dense = value.permute(order).contiguous()
        data: Any = dense.view(-1).view(torch.uint8).numpy()
        if len(data) >= _APART_BYTES:
            self.arrays.append(data)
        return _tensor, (pickle.PickleBuffer(data), value.dtype, tuple(dense.shape), order)


@dataclass
class Stored:
    """Where a tensor's bytes lie. With `is_lazy`, it stands in for the tensor."""

    path: str
    offer: Offer
    offset: int
    size: int
    is_lazy: bool
    form: Any = None

    def read(self, into: torch.Tensor) -> torch.Tensor:
        store = store_at(self.path)
        store.read(self.offer.slot, self.offset, into.numpy())
        if store.slots["made"][self.offer.slot] != self.offer.made:
            raise GensocketError("A DataLoader worker died before its batch had been read.")
        return into


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...], order: list[int]) -> Any:
    if isinstance(data, Stored) and data.is_lazy:
        data.is_lazy, data.form = False, (dtype, shape, order)
        return data
    dense = torch.empty(shape, dtype=dtype, device="cpu")
    flat = dense.view(-1).view(torch.uint8)
    if isinstance(data, Stored):
        data.read(flat)
    else:
        flat.numpy()[:] = np.frombuffer(data, np.uint8)
    return dense if order == sorted(order) else dense.permute(np.argsort(order).tolist())


def collate_lazily(samples: Any) -> Any:
    """`default_collate` in a worker, for samples in which `Stored` stands in for some tensors."""
    stacking = dict.fromkeys((torch.Tensor, Stored), _stack)
    return collate(samples, collate_fn_map=default_collate_fn_map | stacking)


def _stack(rows: list[Any], **options: Any) -> Any:
    if all(type(row) is Stored and row.form == rows[0].form for row in rows):
        order = rows[0].form[2]
        if order == sorted(order) and rows[0].size * len(rows) >= LARGE:
            return _Stack(rows)
    rows = [_tensor(row, *row.form) if type(row) is Stored else row for row in rows]
    return default_collate_fn_map[torch.Tensor](rows, **options)


@dataclass
class _Stack:
    """Arrives from a worker as one tensor."""

    rows: list[Stored]

    def __reduce__(self) -> tuple[Any, ...]:
        return _gather, (self.rows,)


def _gather(rows: list[Stored]) -> torch.Tensor:
    dtype, shape, _ = rows[0].form
    memory = _batches.take(rows[0].size * len(rows))
    for row, into in zip(rows, memory.view(len(rows), -1), strict=True):
        row.read(into)
    return memory.view(dtype).view(len(rows), *shape).detach()
