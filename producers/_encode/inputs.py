"""Taking a model's inputs out of a batch."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from gensocket.kit import checks
from gensocket.producers._encode.request import Field, Inputs
from gensocket.producers._stages.common import field_of, like
from gensocket.producers._tensors import upload

_BESIDE_IDS = (
    *("attention_mask", "token_type_ids", "position_ids"),
    *("decoder_input_ids", "decoder_attention_mask", "labels"),
)


def check_field(field: Any) -> Any:
    """A `Field` in plain types, as Hydra's are not."""
    if isinstance(field, Mapping):
        return dict(zip(field, checks.names("field", field.values()), strict=True))
    return field if isinstance(field, str | int | np.integer) else checks.names("field", field)


def arguments(field: Field) -> dict[Any, str | int]:
    """The field behind each of the model's inputs."""
    if isinstance(field, dict):
        return field
    return {name: name for name in (field if isinstance(field, list) else [field])}


def take(batch: Any, field: Field) -> Inputs:
    return {name: _as_tensor(field_of(batch, one)) for name, one in arguments(field).items()}


def beside_ids(batch: Any, field: Field) -> Inputs:
    """What a tokenizer or collator put beside the ids: `x_attention_mask` for `x_input_ids`."""
    names = arguments(field)
    ids = str(names.get("input_ids", next(iter(names.values()))))
    if not (isinstance(batch, Mapping) and ids.endswith("input_ids")):
        return {}
    keys = {name: ids.removesuffix("input_ids") + name for name in _BESIDE_IDS}
    free = batch.keys() - set(names.values())
    return take(batch, {name: key for name, key in keys.items() if key in free})


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.from_numpy(value.copy())
    return value


def is_text(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray) and all(isinstance(v, str) for v in value)


def one_blank_row(inputs: Inputs) -> Inputs:
    """For a batch whose samples the source all skipped, since few models take no rows."""
    filled = dict(inputs)
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.shape[:1] == (0,):
            filled[name] = value.new_zeros(1, *value.shape[1:])
        elif is_text(value) and not len(value):
            filled[name] = [""]
    return filled


def own_copy(value: Any, device: torch.device) -> Any:
    """A copy with every tensor on `device`, for a model that may work in place."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        there = upload(tensor, device)
        return there.clone() if there is tensor else there

    if isinstance(value, torch.Tensor):
        return moved(value)
    # Through deepcopy's memo, so that containers keep their classes.
    return copy.deepcopy(value, {id(one): moved(one) for one in _movable(value)})


def _movable(node: Any) -> Iterator[torch.Tensor]:
    if isinstance(node, PackedSequence):  # Torch wants `batch_sizes` on the CPU.
        node = node.data, node.sorted_indices, node.unsorted_indices
    if isinstance(node, torch.Tensor):
        yield node
    elif isinstance(node, Mapping | list | tuple):
        for item in node.values() if isinstance(node, Mapping) else node:
            yield from _movable(item)


def without(batch: Any, fields: list[str | int]) -> Any:
    if isinstance(batch, Mapping):
        return like(batch, {key: value for key, value in batch.items() if key not in fields})
    if not isinstance(batch, list | tuple):
        return ()
    rest = [value for position, value in enumerate(batch) if position not in fields]
    return rest if isinstance(batch, list) else tuple(rest)
