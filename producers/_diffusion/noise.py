"""Randomness that belongs to a sample, whatever batch the sample is in."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from gensocket.kit import derive_seed

# Where the Mersenne Twister's words lie in a CPU generator's state. Checkpoints hold this
# state, so torch keeps its layout.
_HEADER_BYTES = 24
_WORDS = 624


def sample_generators(
    seed: int, split: str, indices: Sequence[int], views: int = 1
) -> list[torch.Generator]:
    """A CPU generator for each view of each sample, which is the form that diffusers takes.

    `manual_seed` keeps 32 bits, so a million samples would hold about a hundred twins, some of
    them across splits. Filling the whole state from the hash keeps all 63.
    """
    state = torch.Generator().manual_seed(0).get_state()
    words = state.numpy()[_HEADER_BYTES:][: 8 * _WORDS].view(np.uint64)
    generators = []
    for index, view in itertools.product(indices, range(views)):
        key = derive_seed(seed, split, index, f"noise{view or ''}").to_bytes(8, "little")
        words[:] = np.frombuffer(hashlib.shake_128(key).digest(4 * _WORDS), "<u4")
        generators.append(torch.Generator().set_state(state))
    return generators


def draw_noise(generators: Sequence[torch.Generator], shape: Sequence[int]) -> torch.Tensor:
    """A float32 row from each generator, on the CPU so that every device gets the same."""
    noise = torch.empty(len(generators), *shape, dtype=torch.float32)
    for row, generator in zip(noise, generators, strict=True):
        row.normal_(generator=generator)
    return noise


def uniforms(seed: int, split: str, indices: Sequence[int], purpose: str) -> np.ndarray:
    """A number in [0, 1) per sample, independent of its noise and of other purposes."""
    return np.array([(derive_seed(seed, split, i, purpose) >> 10) / 2**53 for i in indices])


class Float32Noise(TorchFunctionMode):
    """Within this, the thread's `torch.randn` draws in float32 and then rounds.

    Torch draws other numbers in half precision. And pipelines draw their own noise, in their own
    shapes and at any step, so it cannot be handed in.
    """

    def __init__(self) -> None:
        super().__init__()
        self.drawn: list[torch.Tensor] = []
        """Each draw is added to this, so replace it before each run."""

    def skip(self, network: torch.nn.Module) -> None:
        """Step aside while `network` runs. It must draw no noise, and run only within this.

        A Python call for each op adds about 45% to a UNet's time on the host.
        """

        def resume(*_: Any) -> None:
            self.__enter__()

        network.register_forward_pre_hook(lambda *_: self.__exit__(None, None, None))
        network.register_forward_hook(resume, always_call=True)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.randn:
            return func(*args, **kwargs)
        if kwargs.get("dtype") in (torch.float16, torch.bfloat16):
            noise = func(*args, **{**kwargs, "dtype": torch.float32}).to(kwargs["dtype"])
        else:
            noise = func(*args, **kwargs)
        self.drawn.append(noise.clone())
        return noise
