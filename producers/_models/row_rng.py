"""Random numbers for a model, so that a sample's draws do not depend on the rest of its batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gensocket.producers._models.rng import OwnGenerators


class RowGenerators(OwnGenerators):
    """A draw that has a row for each sample takes each row from a generator of that sample's.

    `seeds` gives one seed per sample. It is not called unless something is drawn.
    """

    def __init__(self, seed: int, seeds: Callable[[], list[int]]) -> None:
        super().__init__(seed)
        self._seeds = seeds
        self._rows: dict[torch.device, list[torch.Generator]] = {}

    def _draw(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device
    ) -> Any:
        # Drawn whole first, which checks the arguments and shows the shape.
        whole = super()._draw(func, args, kwargs, device)
        if device not in self._rows:
            self._rows[device] = [torch.Generator(device).manual_seed(n) for n in self._seeds()]
        generators = self._rows[device]
        if not isinstance(whole, Tensor) or whole.shape[:1] != (len(generators),):
            return whole
        without_replacement = func in (torch.randperm, torch.multinomial, Tensor.multinomial)
        if (without_replacement and whole.ndim == 1) or kwargs.get("out") is not None:
            return whole
        if func in (torch.rand, torch.randn) and args:
            args = (whole.shape,)

        def cut(value: Any, row: int) -> Any:
            if isinstance(value, Tensor) and value.ndim == whole.ndim and len(value) > 1:
                return value[row : row + 1]
            return (1, *value[1:]) if isinstance(value, (tuple, list)) else value

        with torch.no_grad():
            for row, generator in enumerate(generators):
                options = {name: cut(value, row) for name, value in kwargs.items()}
                options["generator"] = generator
                whole[row : row + 1] = func(*(cut(value, row) for value in args), **options)
        return whole
