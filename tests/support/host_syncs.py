"""Counting the times that code would make the host wait for a GPU, with no GPU.

The `meta` device plays the GPU. Its tensors hold no values, so a read gets the answer of a healthy
batch: ones, except that `any()` finds nothing.
"""

import collections
import contextlib

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

DEVICE = torch.device("meta")

aten = torch.ops.aten
_FROM_PYTHON = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, Tensor.new_tensor: 1}
"""The position of each one's data."""


@contextlib.contextmanager
def host_syncs():
    """A counter of this thread's waits, by their cause."""
    waits = collections.Counter()
    with _PythonData(waits), _Operators(waits):
        yield waits


def _answer(tensor):
    return torch.full(tensor.shape, getattr(tensor, "answer", 1), dtype=tensor.dtype)


class _PythonData(TorchFunctionMode):
    """torch uploads a Python list without going through an operator."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is Tensor.tolist and args[0].is_meta:
            return args[0].cpu().tolist()
        result = func(*args, **kwargs or {})
        if func in _FROM_PYTHON:
            if result.is_meta and result.numel() and not torch.is_tensor(args[_FROM_PYTHON[func]]):
                self.waits["upload"] += 1
        elif func in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            parts = args[1] if isinstance(args[1], tuple) else args[1:2]
            for part in parts:
                if isinstance(part, list) or (
                    isinstance(part, Tensor) and part.is_cpu and part.ndim
                ):
                    self.waits["upload"] += 1
        return result


class _Operators(TorchDispatchMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, operator = kwargs or {}, func.overloadpacket
        if operator is aten._to_copy:
            target = torch.device(kwargs.get("device") or args[0].device)
            source = self._crossing(args[0], target, kwargs.get("non_blocking"))
            return func(source, **kwargs)
        if operator is aten.copy_:
            return func(args[0], self._crossing(args[1], args[0].device, any(args[2:])))
        if self._reads(operator, args):
            self.waits["read"] += 1
            return self._on_host(func, args, kwargs)
        with self:  # In inference mode an operator such as `item` comes before it is taken apart.
            result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
        if operator is aten.any:
            result.answer = 0
        return result

    def _crossing(self, source, target, non_blocking):
        if not isinstance(source, Tensor) or source.device.type == target.type:
            return source
        if not non_blocking:
            self.waits["download" if source.is_meta else "upload"] += 1
        return _answer(source) if source.is_meta else source

    def _reads(self, operator, args):
        """Whether the result, or its shape, depends on values that are on the device."""
        if not (args and isinstance(args[0], Tensor) and args[0].is_meta):
            return False
        if operator is aten.index:
            return any(part is not None and part.dtype == torch.bool for part in args[1])
        return operator in (
            *(aten._local_scalar_dense, aten._linalg_check_errors, aten.equal),
            *(aten.nonzero, aten.masked_select, aten._unique2, aten.bincount),
        )

    def _on_host(self, func, args, kwargs):
        if func.overloadpacket is aten._linalg_check_errors:
            return None
        result = func(*tree_map_only(Tensor, _answer, args), **kwargs)
        return tree_map_only(Tensor, lambda tensor: tensor.to(DEVICE), result)
