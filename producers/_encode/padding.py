"""Rows of ids: their limits, their padding and their positions."""

from typing import Any

import torch
from torch import Tensor, nn

from gensocket.kit import UsageError
from gensocket.producers._encode.request import Inputs


def limit_of(model: Any) -> int | None:
    """The most tokens that the model reads."""
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not most or most < 0:
        return None
    for name, module in model.named_modules():
        if name.endswith("position_embeddings") and isinstance(module, nn.Embedding):
            # RoBERTa and its kin number positions from just past that of the padding.
            return int(most if module.padding_idx is None else most - module.padding_idx - 1)
    return int(most)


def positions_of(mask: Tensor) -> Tensor:
    """Counted from each row's first token, so that padding on the left does not move them."""
    start = (mask != 0).long().argmax(1, keepdim=True)
    return (torch.arange(mask.shape[1], device=mask.device) - start).clamp_(min=0)


def check_ids(inputs: Inputs, vocabulary: int, limit: int | None, fix: str) -> None:
    """An id or a position that is out of range would end a GPU's process with no explanation."""
    ids, mask = inputs["input_ids"], inputs.get("attention_mask")
    if ids.ndim != 2 or ids.is_floating_point() or not ids.shape[1]:
        raise UsageError(
            f"The model takes strings or rows of token ids, not {ids.dtype} of shape "
            f"{tuple(ids.shape)}. Set field, for example to input_ids."
        )
    if mask is not None and mask.shape != ids.shape:
        raise UsageError(
            f"The attention mask has shape {tuple(mask.shape)}, but the ids {tuple(ids.shape)}. "
            "Check field."
        )
    for name in ("input_ids", "decoder_input_ids", "labels"):
        if limit and name in inputs and inputs[name].shape[-1] > limit:
            raise UsageError(
                f"{name} has {inputs[name].shape[-1]} tokens in a row, but the model reads at most "
                f"{limit}. {fix} to {limit} or less."
            )
    low, high = torch.stack(ids.long().aminmax()).tolist()
    if low < 0 or high >= vocabulary:
        raise UsageError(
            f"The ids range from {low} to {high}, but the model knows {vocabulary} tokens. Set the "
            "source's tokenizer to the model's, or set field to strings."
        )


def with_decoder_ids(model: Any, inputs: Inputs) -> Inputs:
    inputs = dict(inputs)
    if "decoder_input_ids" in inputs:
        return inputs
    if "labels" not in inputs:
        raise UsageError(
            f"{type(model).__name__} scores a target. Give it labels or decoder_input_ids, as "
            "with field={input_ids: NAME, labels: NAME}, or set output=hidden."
        )
    labels = inputs.pop("labels")
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return inputs | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels)}
    shifted = labels.roll(1, 1)
    shifted[:, 0] = model.config.decoder_start_token_id
    return inputs | {"decoder_input_ids": shifted.where(shifted >= 0, model.config.pad_token_id)}


def mean_of(hidden: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over each row's tokens."""
    if mask is None:
        return hidden.float().mean(1)
    if mask.shape != hidden.shape[:2]:
        raise UsageError("The model's states do not line up with its mask. Set output=hidden.")
    is_token = mask[..., None] != 0
    return hidden.float().where(is_token, 0).sum(1) / is_token.sum(1).clamp(min=1)
