"""Seeding the global Python, NumPy and torch generators, quickly enough to do it per sample."""

import random

import numpy as np
import torch

from gensocket.kit import derive_seed

_WORDS = 624  # The size of a Mersenne Twister.

# Torch's saved CPU state, as 64-bit fields: the seed, two of position, then the twister's words.
_state = torch.Generator().manual_seed(0).get_state()
_fields = _state.numpy().view(np.uint64)


def seed_globals(*parts: int | str) -> None:
    """Give each of the three generators a stream of its own that depends on `parts` alone."""
    seed = derive_seed(*parts)
    random.seed(seed)
    # Python and NumPy expand a key in the same way, so equal keys would give equal numbers.
    np.random.seed((seed & 0xFFFFFFFF, seed >> 32, 1))
    # torch.manual_seed visits every device, and keeps only 32 bits: a million samples would
    # hold a hundred pairs with the same augmentation.
    _fields[0] = seed
    _fields[3 : 3 + _WORDS] = np.frombuffer(random.randbytes(4 * _WORDS), np.uint32)
    torch.default_generator.set_state(_state)
