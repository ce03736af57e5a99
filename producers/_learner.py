"""What the producers that take a `learner` share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gensocket.kit import Learner, UsageError


def learner_of(module: Any, max_staleness: int | None) -> Learner | None:
    if module is None and max_staleness is not None:
        raise UsageError("max_staleness needs a learner. Set one, or leave it null.")
    return None if module is None else Learner(module, max_staleness)


def steered(make: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that makes a batch: it uses any learner's newest weights, and says which."""

    @functools.wraps(make)
    def with_latest(self: Any, indices: list[int], epoch: int) -> Any:
        if self.learner is None:
            return make(self, indices, epoch)
        self.learner.latest()
        return self.learner.stamp(make(self, indices, epoch))

    return with_latest


def logits_of(module: torch.nn.Module, inputs: Tensor, **more: Tensor) -> Tensor:
    """The learner's logits. Float inputs are first cast to the precision of its weights."""
    if inputs.is_floating_point():
        inputs = inputs.to(next(module.parameters(), inputs).dtype)
    try:
        output = module(inputs, **more)
    except (RuntimeError, TypeError, ValueError) as error:
        raise UsageError(
            f"The learner failed on {inputs.dtype} of shape {tuple(inputs.shape)}: {error}\nIt is "
            "given samples as they are served, so put any resizing or scaling inside it."
        ) from error
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.ndim < 2 or logits.shape[-1] < 2:
        found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(output)
        raise UsageError(f"The learner must return a logit for each class, not {found}.")
    return logits


def entropy(logits: Tensor) -> Tensor:
    logs = logits.log_softmax(-1).clamp(min=torch.finfo(logits.dtype).min)  # 0 * -inf is NaN.
    return -(logs.exp() * logs).sum(-1)
