"""Reading a `device` option."""

from typing import Any

import torch

from gensocket._base.errors import UsageError
from gensocket._memory import runtime


def gpu_index(device: Any) -> int | None:
    """The GPU that `device` names, or `None` for the CPU."""
    try:
        parsed = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise UsageError(f"device must be 'cpu', 'cuda' or like 'cuda:1', not {device!r}.")
    if parsed.type == "cpu":
        return None
    count = len(runtime.uuids())
    if count == 0:
        raise UsageError(
            f"device={device} needs a GPU, and torch sees none. Use device=cpu, or check "
            "CUDA_VISIBLE_DEVICES and the driver with: python -m gensocket.doctor"
        )
    index = runtime.current_index() if parsed.index is None else parsed.index
    if index >= count:
        raise UsageError(f"There is no {device}. Torch sees cuda:0 to cuda:{count - 1}.")
    return index
