"""Telling a small batch that differs from an earlier one in its tensors' values alone.

Planning such a batch anew would take several times as long as copying it.
"""

from typing import Any

import torch

from gensocket._memory import runtime
from gensocket._memory.recycle import LARGE

_DEEPEST = 3


def form_of(node: Any, tensors: list[torch.Tensor], depth: int = 0) -> Any:
    """All but the values, or `None` unless it is plain containers of small, plain host tensors.

    Those are added to `tensors`, in the order in which `Packing` places them.
    """
    kind = type(node)
    if kind is torch.Tensor:
        if node.layout is not torch.strided or node.is_nested or node.is_conj() or node.is_neg():
            return None
        tensors.append(node)
        is_plain = node.is_cpu and node.is_contiguous() and runtime.index_of(node) is None
        return (node.dtype, node.shape, node.stride()) if is_plain and node.nbytes < LARGE else None
    if kind not in (tuple, list, dict) or depth == _DEEPEST:
        return None
    form: list[Any] = [kind]
    for key, item in node.items() if kind is dict else enumerate(node):
        if (part := form_of(item, tensors, depth + 1)) is None or type(key) not in (str, int):
            return None
        form += key, part
    return form
