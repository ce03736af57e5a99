"""Giving each row of a padded batch the output that it has alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._encode.request import Fields, Inputs
from gensocket.producers._tensors import upload

Run = Callable[[Inputs], Fields]

_TARGETS = ("labels", "decoder_input_ids", "decoder_attention_mask")


def trial_batch(config: Any, limit: int | None, left: bool) -> Inputs:
    """Three rows of ordinary tokens, padded on the left or the right."""
    pad, end = (getattr(config, f"{name}_token_id", None) for name in ("pad", "eos"))
    words = torch.tensor([n for n in range(min(config.vocab_size, 1000)) if n not in (pad, end)])
    width = min(limit or 19, 19)  # Not a likely size of an output's other axes.
    ids = words[torch.randint(len(words), (3, width), generator=torch.Generator().manual_seed(0))]
    lengths = torch.tensor([[width], [width * 3 // 4 - 1], [width // 2]])
    mask = torch.arange(width) < lengths
    if end is not None and end in range(config.vocab_size):  # Some models pool there.
        ids.scatter_(1, lengths - 1, end)
    if left:
        order = (torch.arange(width) + lengths) % width
        ids, mask = ids.gather(1, order), mask.gather(1, order)
    return {"input_ids": ids, "attention_mask": mask.long()}


def agree(run: Run, reference: Run, inputs: Inputs, tolerance: float) -> bool:
    """Whether they give the same for the tokens, whatever they give for the padding."""

    def of_tokens(run: Run) -> list[Tensor]:
        mask = inputs["attention_mask"] != 0
        floats = [one.float() for one in run(inputs).values() if one.is_floating_point()]
        return [one[mask] if one.shape[:2] == mask.shape else one for one in floats]

    try:
        pairs = zip(of_tokens(run), of_tokens(reference), strict=True)
        return all((ours - one).norm() <= tolerance * one.norm() for ours, one in pairs)
    except Exception:  # It takes no such batch. Any other fault shows again with real rows.
        return False


def reads_padding(model: Any, run: Run, inputs: Inputs) -> bool:
    """Whether other embeddings at the padding change any bit, which rounding cannot explain."""
    mask = inputs["attention_mask"][..., None] != 0
    seen: dict[Any, Tensor] = {}
    last = [model, *(one for one in model.modules() if isinstance(one, torch.nn.Linear))][-1]

    def replace(_: Any, given: Any, made: Tensor) -> Tensor:
        return made.where(mask, made[0].flip(-1)) if made.shape[:2] == mask.shape[:2] else made

    def watched(inputs: Inputs) -> Fields:
        # A score is one number, and may well round to the same. What it is made from does not.
        with last.register_forward_pre_hook(lambda _, given: seen.update(enumerate(given))):
            return run(inputs) | seen

    def replaced(inputs: Inputs) -> Fields:
        with model.get_input_embeddings().register_forward_hook(replace):
            return watched(inputs)

    return not agree(watched, replaced, inputs, 0)


def row_by_row(run: Run, inputs: Inputs) -> Fields:
    """`run` on each row without its padding. Outputs for each token are 0 at the padding."""
    ids = inputs["input_ids"]
    mask = inputs.get("attention_mask", torch.ones_like(ids)).cpu() != 0
    mask |= ~mask.any(1, keepdim=True)  # Few models take no tokens.
    places = [upload(row.nonzero()[:, 0], ids.device) for row in mask]
    parts = []
    for row, at in enumerate(places):
        given = {name: one[row : row + 1] for name, one in inputs.items()}
        for name, one in inputs.items():
            if one.shape[:2] == ids.shape and name not in _TARGETS:
                given[name] = given[name][:, at]
        parts.append(run(given))
    return {name: _joined([part[name] for part in parts], places, ids.shape) for name in parts[0]}


def _joined(rows: list[Tensor], places: list[Tensor], shape: torch.Size) -> Tensor:
    widths = [row.shape[1:2].numel() for row in rows]
    if widths == [len(at) for at in places] and (rows[0].ndim > 2 or len(set(widths)) > 1):
        rows = [
            row.new_zeros(1, shape[1], *row.shape[2:]).index_copy_(1, at, row)
            for row, at in zip(rows, places, strict=True)
        ]
    if len({row.shape for row in rows}) > 1:
        raise UsageError(
            "Padding changes this model's output, and rows without it give outputs that do not "
            "line up with their tokens. Choose another output or layer, or set batch_size=1."
        )
    return torch.cat(rows)
