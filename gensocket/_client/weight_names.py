"""Which of the learner's tensors a trainer's are."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gensocket._base.errors import UsageError
from gensocket._source.learner import LearnerSpec

_WRAPPERS = {"module", "_orig_mod", "base_layer", "default"}
"""Parts of a name that DDP, `torch.compile` and peft add."""
_NO_WEIGHTS = "_extra_state", "n_averaged"


def for_learner(model: Any, learner: LearnerSpec) -> dict[str, torch.Tensor]:
    """A module's or state dict's tensors by the learner's names. Raises unless they all fit."""
    state = model.state_dict() if isinstance(model, torch.nn.Module) else model
    state = dict(state) if isinstance(state, Iterator) else state  # Of `named_parameters`.
    if not isinstance(state, Mapping):
        raise UsageError(f"publish takes a module or a state dict, not a {type(model).__name__}.")
    is_a_modules = hasattr(state, "_metadata")
    state = {name: value for name, value in state.items() if not str(name).endswith(_NO_WEIGHTS)}
    for name, value in state.items():
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            raise UsageError(
                f"Cannot publish {name!r}, which is a {type(value).__name__}. Publish the model "
                "alone, as plain tensors, and gather a sharded one first."
            )
    if not state:
        raise UsageError("There are no weights in what was given to publish.")
    shapes = {str(name): tuple(value.shape) for name, value in state.items()}
    names = _match(shapes, learner, is_a_modules)
    tensors: dict[str, torch.Tensor] = {}
    for name, value in zip(names, state.values(), strict=True):
        twin = tensors.setdefault(learner.ties.get(name, name), value)
        if twin.data_ptr() != value.data_ptr() and not torch.equal(twin, value):
            raise UsageError(
                f"The learner's {name!r} is one tensor with another, and the two differ in what "
                "was published. Give the producer a learner that is built as the model is."
            )
    return tensors


def _match(
    shapes: dict[str, tuple[int, ...]], learner: LearnerSpec, is_a_modules: bool
) -> list[str]:
    """A submodule's names lack its own, so it goes in the one place where it fits."""
    if shapes == learner.shapes:
        return list(shapes)
    known, given = {_bare(name): name for name in learner.shapes}, list(map(_bare, shapes))
    places = [name.removesuffix(given[0]) for name in known if f".{name}".endswith(f".{given[0]}")]
    fits, why = {}, f"it has no {next(iter(shapes))!r}. Its names are like {list(known)[:3]}"
    for place in sorted(places, key=len, reverse=True):
        exact = [place + name for name in shapes]
        is_exact = learner.shapes.keys() >= set(exact)  # A layer may have a wrapper's name.
        names = exact if is_exact else [known.get(place + name, "") for name in given]
        for (name, shape), ours in zip(shapes.items(), names, strict=True):
            if (wanted := learner.shapes.get(ours)) != shape:
                why = f"{name!r} has shape {shape}, and its own {wanted}"
                why = why if ours else f"it has no {name!r}"
                break
        else:
            fits[place] = names
    if len(fits) == 1 or ("" in fits and not is_a_modules):
        return fits[min(fits)]
    if fits:
        raise UsageError(
            f"These weights fit the learner in several places, such as {sorted(fits)[:3]}. "
            "Publish a plain dict of them, under their full names."
        )
    raise UsageError(
        f"These weights do not fit the producer's learner: {why}. Give the producer a learner "
        "that is built as the model is, with any adapter that it has."
    )


def _bare(name: str) -> str:
    parts = (part for part in name.split(".") if part not in _WRAPPERS)
    return ".".join(parts).removeprefix("base_model.model.")
