"""From logits to the fields that are served, a piece at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._encode.request import MAIN, SOFTMAXED, SPARSE, Fields, Inputs, Request
from gensocket.producers._tensors import upload

_PIECE = 2**25  # Logits at a time: 128 MiB of float32.
_TOKENS = 1024  # For a call to a model whose head cannot be run apart.
_GOLDEN = (math.sqrt(5) - 1) / 2


def draws_for(rows: int, request: Request) -> Tensor | None:
    """One uniform number for each sample, which is all that `sampled_logits` needs.

    A stage seeds a draw of this shape by sample, and it does not depend on the padding.
    """
    if request.output != "sampled_logits":
        return None
    return upload(torch.rand(rows, dtype=torch.float64), request.device)


def from_logits(
    logits: Tensor, request: Request, draws: Tensor | None, positions: Tensor | None = None
) -> Fields:
    if request.output in SOFTMAXED and (logits.ndim < 2 or logits.shape[-1] == 1):
        raise UsageError(
            f"output={request.output} is a softmax over classes, and the model gives lone scores, "
            f"of shape {tuple(logits.shape)}. Set output=logits."
        )
    if request.output in SPARSE:
        return sparse(logits, lambda piece: piece, logits.shape[-1], request, draws, positions)
    if request.output == "soft_label":
        return {MAIN: (logits.float() / request.temperature).softmax(-1)}
    return {MAIN: logits}


def sparse(
    states: Tensor,
    head: Callable[[Tensor], Tensor],
    vocabulary: int,
    request: Request,
    draws: Tensor | None,
    positions: Tensor | None,
) -> Fields:
    """`top_ids` and `top_logprobs` of the logits that `head` gives for rows of `states`."""
    flat, count = states.flatten(0, -2), min(request.top_k, vocabulary)
    if draws is not None:
        if positions is None or positions.shape != states.shape[:-1]:
            positions = torch.arange(states.shape[1:-1].numel(), device=states.device)
        # Uniform at each token, and evenly spread along a sequence.
        draws = (draws[:, None] + positions.double() * _GOLDEN).frac().reshape(-1, 1)
    ids = flat.new_empty(len(flat), count, dtype=torch.int64)
    logprobs = flat.new_empty(len(flat), count, dtype=torch.float32)
    step = max(1, _PIECE // vocabulary)
    for start in range(0, len(flat), step):
        at = slice(start, start + step)
        logits = head(flat[at]).float()
        if request.temperature != 1:
            logits = logits / request.temperature
        if draws is None:
            logprobs[at], ids[at] = logits.log_softmax(-1).topk(count)
        else:
            logprobs[at], ids[at] = _sampled(logits.softmax(-1), count, draws[at])
        del logits  # Or two pieces would exist at once.
    shape = (*states.shape[:-1], count)
    return {"top_ids": ids.view(shape), "top_logprobs": logprobs.view(shape)}


def _sampled(chances: Tensor, count: int, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Log weights and ids, such that each token's expected weight is its chance.

    A token that is worth a place of its own keeps its chance. The other places share what is left
    equally, and are filled by systematic sampling. So ids do not repeat, and weights add up to 1.
    `chances` is overwritten.
    """
    top, ids = chances.topk(count)
    rest = chances.scatter_(1, ids, 0).sum(1, keepdim=True)
    place = torch.arange(count, device=top.device)
    from_here = top.flip(1).cumsum(1).flip(1) + rest
    is_kept = (top * (count - place) > from_here).cumprod(1).bool()
    kept = is_kept.sum(1, keepdim=True)
    running = chances.scatter_(1, ids, top * ~is_kept).cumsum_(1)
    total = running[:, -1:]
    share = total / (count - kept)
    points = ((place - kept + draws) * share).float().minimum(total * (1 - 2**-23))
    drawn = torch.searchsorted(running, points, right=True).clamp_(max=running.shape[1] - 1)
    weights = torch.where(is_kept, top, share).clamp_(min=torch.finfo(top.dtype).tiny)
    return weights.log_(), torch.where(is_kept, ids, drawn)


def few_rows_at_a_time(
    run: Callable[[Inputs, Tensor | None], Fields], inputs: Inputs, request: Request
) -> Fields:
    """`run(inputs, draws)`, in several calls if the whole batch's logits are not wanted."""
    if request.output not in SPARSE:
        return run(inputs, None)
    first = next(iter(inputs.values()))
    if not isinstance(first, Tensor):
        return run(inputs, None)
    rows, draws = len(first), draws_for(len(first), request)
    tensors = (one for one in inputs.values() if isinstance(one, Tensor))
    lengths = [one.shape[1] for one in tensors if one.ndim == 2 and not one.is_floating_point()]
    step = max(1, _TOKENS // max([1, *lengths]))
    if not lengths or step >= rows:
        return run(inputs, draws)

    def cut(value: Any, start: int) -> Any:
        has_rows = value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, list | tuple)
        return value[start : start + step] if has_rows and len(value) == rows else value

    parts = [
        run({name: cut(value, start) for name, value in inputs.items()}, cut(draws, start))
        for start in range(0, rows, step)
    ]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
