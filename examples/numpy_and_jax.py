"""Softmax regression in NumPy and in JAX. `np.asarray` views a CPU batch without a copy.

python -m gensocket producer=dataset
python examples/numpy_and_jax.py
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import gensocket


def numpy_step(weights: np.ndarray, pixels: np.ndarray, labels: np.ndarray) -> np.ndarray:
    odds = np.exp(pixels @ weights)
    error = odds / odds.sum(1, keepdims=True) - np.eye(10, dtype=np.float32)[labels]
    return weights - pixels.T @ error / len(labels)


@jax.jit
def jax_step(weights: jax.Array, pixels: jax.Array, labels: jax.Array) -> jax.Array:
    def loss(weights: jax.Array) -> jax.Array:
        return -(jax.nn.log_softmax(pixels @ weights) * jax.nn.one_hot(labels, 10)).sum(1).mean()

    return weights - jax.grad(loss)(weights)


def main(step: Callable[..., Any], epochs: int = 5) -> np.ndarray:
    weights = np.zeros((64, 10), np.float32)
    with gensocket.Consumer("default", device="cpu") as loader:
        for _ in range(epochs):
            for batch in loader:
                pixels, labels = np.asarray(batch["image"].flatten(1)), np.asarray(batch["label"])
                weights = step(weights, pixels, labels)
    print(
        f"{step.__name__}: {np.mean((pixels @ weights).argmax(1) == labels):.1%} of the last batch"
    )
    return np.asarray(weights)


if __name__ == "__main__":
    main(numpy_step)
    main(jax_step)
