"""The states of random generators, as values that can be compared and sent."""

import contextlib
import pickle
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
GLOBAL = (random._inst, np.random.mtrand._rand, torch.default_generator)
States = dict[int, Any]
"""By a generator's place in a list."""


def on_gpus() -> Sequence[torch.Generator]:
    return torch.cuda.default_generators if torch.cuda.is_initialized() else ()


def states(generators: Iterable[Any]) -> States:
    return dict(enumerate(map(_state, generators)))


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return pickle.dumps(state, 5)


def put(generators: Sequence[Any], found: States) -> None:
    for place, state in found.items():
        generator = generators[place]
        if isinstance(generator, random.Random):
            generator.setstate(state)
        elif isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(pickle.loads(state))
        else:
            generator.bit_generator.state = pickle.loads(state)


def changed(before: States, after: States) -> States:
    return {place: state for place, state in after.items() if before.get(place) != state}


@contextlib.contextmanager
def restored(generators: Sequence[Any]) -> Iterator[None]:
    before = states(generators)
    try:
        yield
    finally:
        put(generators, before)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed if isinstance(generator, random.Random) else divmod(seed, 2**32))
