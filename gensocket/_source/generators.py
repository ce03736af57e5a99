"""Random numbers for code that takes no generator."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gensocket._base.seeds import derive_seed

_DRAWING: set[Callable[..., Any]] = {
    *(torch.rand, torch.randn, torch.randint, torch.randperm),
    *(torch.rand_like, torch.randn_like, torch.randint_like),
    *(torch.bernoulli, torch.multinomial, torch.normal, torch.poisson),
    *(Tensor.bernoulli, Tensor.multinomial),
    *(Tensor.bernoulli_, Tensor.exponential_, Tensor.normal_, Tensor.random_, Tensor.uniform_),
    *(Tensor.cauchy_, Tensor.geometric_, Tensor.log_normal_, torch.binomial),
    *(torch._sample_dirichlet, torch._standard_gamma),
}
# These take no generator, and make their draws where a function mode does not see them.
_HIDING = {
    *(functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(functional.alpha_dropout, functional.feature_alpha_dropout, functional.gumbel_softmax),
    *(functional.fractional_max_pool2d, functional.fractional_max_pool2d_with_indices),
    *(functional.fractional_max_pool3d, functional.fractional_max_pool3d_with_indices),
}
_HIDDEN = {
    torch.ops.aten.bernoulli_: Tensor.bernoulli_,
    torch.ops.aten.exponential_: Tensor.exponential_,
    torch.ops.aten.rand: torch.rand,
}


def _show_to_compiler() -> None:
    """`torch.compile` hands a mode only the functions on a list, which lacks `randn_like`."""
    if compiler := sys.modules.get("torch._dynamo.variables.torch"):
        compiler.get_overridable_functions().update(_DRAWING)
    else:  # It makes its list from this one.
        torch.overrides.get_overridable_functions()[__name__] = list(_DRAWING)


def _generator(device: torch.device, seed: int, used: Iterable[torch.device]) -> torch.Generator:
    """Two GPUs would draw the same numbers from one seed, so each further one gets another."""
    earlier = sum(other.type == device.type for other in used)
    return torch.Generator(device).manual_seed(derive_seed(seed, earlier) if earlier else seed)


class _Reveal(TorchDispatchMode):
    """Hands the draws inside one torch function to `owner`. Too slow to leave on for all."""

    def __init__(self, owner: TorchFunctionMode) -> None:
        super().__init__()
        self._owner = owner

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if draw := _HIDDEN.get(func.overloadpacket):
            return self._owner.__torch_function__(draw, (), tuple(args), kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            with self:  # Under inference_mode, a dropout arrives in one piece.
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        return func(*args, **kwargs)


class OwnGenerators(TorchFunctionMode):
    """Inside it, this thread's torch draws come from private generators that start at `seed`.

    Seeding the global one instead would race with a trainer or a source on another thread.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        _show_to_compiler()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout:
            return self._dropout(*args, **kwargs)
        if func is functional.rrelu:
            return self._rrelu(*args, **kwargs)
        if func in _HIDING and kwargs.get("training", True):
            with _Reveal(self):
                return func(*args, **kwargs)
        # Those of torch.nn.init name the argument even when they are given none.
        if (func in _DRAWING or "generator" in kwargs) and kwargs.get("generator") is None:
            given = (*args, *kwargs.values())
            places = (value.device for value in given if isinstance(value, Tensor))
            named = next(places, None) if kwargs.get("device") is None else kwargs["device"]
            device = torch.empty(0, device=named).device  # `cuda`, `cuda:0` and 0 are one GPU.
            if device.type != "meta":
                return self._draw(func, args, kwargs, device)
        return func(*args, **kwargs)

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        """torch's own takes no generator."""
        if not (training and 0 < p < 1):
            return functional.dropout(input, p, training, inplace)
        mask = self.__torch_function__(Tensor.bernoulli_, (), (torch.empty_like(input), 1 - p))
        return (input.mul_ if inplace else input.mul)(mask / (1 - p))

    def _rrelu(
        self, input: Tensor, lower: float, upper: float, training: bool, inplace: bool
    ) -> Tensor:
        if not training:
            return functional.rrelu(input, lower, upper, training, inplace)
        empty = torch.empty_like(input)
        slope = self.__torch_function__(Tensor.uniform_, (), (empty, lower, upper))
        return (input.mul_ if inplace else input.mul)(slope.masked_fill(input > 0, 1))

    def _draw(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device
    ) -> Any:
        if device not in self._generators:
            self._generators[device] = _generator(device, self._seed, self._generators)
        return func(*args, **{**kwargs, "generator": self._generators[device]})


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
            self._rows[device] = [_generator(device, seed, self._rows) for seed in self._seeds()]
        generators = self._rows[device]
        if not isinstance(whole, Tensor) or whole.shape[:1] != (len(generators),):
            return whole
        # The items of such a vector depend on each other.
        joint = (torch.randperm, torch.multinomial, Tensor.multinomial, torch._sample_dirichlet)
        if (func in joint and whole.ndim == 1) or kwargs.get("out") is not None:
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
