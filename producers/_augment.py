"""Random changes to a batch of images that leave the process's own generators alone."""

from collections.abc import Callable, Sequence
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
        if func in _DRAWING and kwargs.get("generator") is None:
            like = next((value.device for value in args if isinstance(value, Tensor)), "cpu")
            device = torch.device(kwargs.get("device") or like)
            if device not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(self._seed)
            kwargs = {**kwargs, "generator": self._generators[device]}
        return func(*args, **kwargs)


def shifted(images: Tensor, shift: float, flip: bool) -> Tensor:
    """Each NCHW image moved by up to `shift` of its side, its edge repeated, and maybe mirrored."""
    count, channels, height, width = images.shape

    def moved(length: int) -> Tensor:
        reach = int(shift * length)
        offsets = torch.randint(-reach, reach + 1, (count, 1))
        return (torch.arange(length) + offsets).clamp_(0, length - 1)

    rows, columns = moved(height), moved(width)
    if flip:
        columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    rows, columns = rows.to(images.device), columns.to(images.device)
    pixels = (rows[:, :, None] * width + columns[:, None, :]).view(count, 1, -1)
    return images.flatten(2).gather(2, pixels.expand(-1, channels, -1)).view(images.shape)


def transformed(samples: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """One call per sample: given a batch, torchvision would change all its images alike."""
    return torch.stack([transform(sample) for sample in samples])
