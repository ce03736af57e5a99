"""Random numbers for library code that takes no generator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DRAWING = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm),
    *(torch.rand_like, torch.randn_like, torch.randint_like),
    *(torch.bernoulli, torch.multinomial, torch.normal, torch.poisson),
    *(Tensor.bernoulli, Tensor.multinomial),
    *(Tensor.bernoulli_, Tensor.exponential_, Tensor.normal_, Tensor.random_, Tensor.uniform_),
}


class OwnGenerators(TorchFunctionMode):
    """Inside it, this thread's torch draws come from private generators.

    Seeding the global one instead would race with a trainer or a source on another thread.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Those of torch.nn.init name the argument even when they are given none.
        if (func in _DRAWING or "generator" in kwargs) and kwargs.get("generator") is None:
            like = next((value.device for value in args if isinstance(value, Tensor)), "cpu")
            device = torch.device(kwargs.get("device") or like)
            if device.type == "meta":
                return func(*args, **kwargs)
            if device not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(self._seed)
            kwargs = {**kwargs, "generator": self._generators[device]}
        return func(*args, **kwargs)
