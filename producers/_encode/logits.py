"""From logits to the fields that are served, a piece at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._encode.head import Head
from gensocket.producers._encode.request import MAIN, SOFTMAXED, SPARSE, Fields, Inputs, Request
from gensocket.producers._tensors import upload

_PIECE = 2**25  # Logits at a time: 128 MiB of float32.
_TOKENS = 1024  # For a call to a model whose head cannot be run apart.
_GOLDEN = (math.sqrt(5) - 1) / 2


def with_scores(
    run: Callable[[Inputs], Fields],
    inputs: Inputs,
    request: Request,
    head: Head | None = None,
    positions: Tensor | None = None,
) -> Fields:
    """`run(inputs)`, with the output in place of the logits, or of the states that `head` takes.

    If the whole batch's logits are not wanted, they never exist at once.
    """
    if request.output not in SOFTMAXED:
        return run(inputs)
    pieces = _few_rows(inputs) if request.output in SPARSE and not head else {0: inputs}
    parts, draws = [], None
    for start, piece in pieces.items():
        logits = (fields := run(piece)).pop(MAIN)
        if logits.ndim < 2 or logits.shape[-1] == 1:
            raise UsageError(
                f"output={request.output} is a softmax over classes, and the model gives lone "
                f"scores, of shape {tuple(logits.shape)}. Set output=logits."
            )
        if request.output == "soft_label":
            return {MAIN: (logits.float() / request.temperature).softmax(-1)} | fields
        if request.output == "sampled_logits" and not start:
            # A stage seeds a draw of this shape by sample, and it does not depend on the padding.
            count = len(logits if piece is inputs else next(iter(inputs.values())))
            draws = upload(torch.rand(count, dtype=torch.float64), logits.device)
        rows = slice(start, start + len(logits))
        spread = None if draws is None else _spread(draws, positions, rows, logits.shape[:-1])
        parts.append(_sparse(logits, head, request, spread) | fields)
        del logits  # Or two pieces would exist at once.
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _few_rows(inputs: Inputs) -> dict[int, Inputs]:
    """Pieces of about `_TOKENS` tokens, by their first row."""
    first, tensors = next(iter(inputs.values())), filter(torch.is_tensor, inputs.values())
    lengths = [one.shape[1] for one in tensors if one.ndim == 2 and not one.is_floating_point()]
    step = max(1, _TOKENS // max([1, *lengths]))
    if not (lengths and isinstance(first, Tensor) and step < len(first)):
        return {0: inputs}

    def cut(value: Any, start: int) -> Any:
        has_rows = value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, list | tuple)
        return value[start : start + step] if has_rows and len(value) == len(first) else value

    starts = range(0, len(first), step)
    return {at: {name: cut(value, at) for name, value in inputs.items()} for at in starts}


def _spread(draws: Tensor, positions: Tensor | None, rows: slice, shape: torch.Size) -> Tensor:
    """From a number for each sample, one that is uniform at each token and even along a row."""
    if positions is None or (positions := positions[rows]).shape != shape:
        positions = torch.arange(shape[1:].numel(), device=draws.device)
    return (draws[rows, None] + positions.double() * _GOLDEN).frac().reshape(-1, 1)


def _sparse(states: Tensor, head: Head | None, request: Request, draws: Tensor | None) -> Fields:
    vocabulary = head.vocabulary if head else states.shape[-1]
    flat, count = states.flatten(0, -2), min(request.top_k, vocabulary)
    ids = flat.new_empty(len(flat), count, dtype=torch.int64)
    logprobs = flat.new_empty(len(flat), count, dtype=torch.float32)
    step = max(1, _PIECE // vocabulary)
    for start in range(0, len(flat), step):
        at = slice(start, start + step)
        logits = (head(flat[at]) if head else flat[at]).float()
        if request.temperature != 1:
            logits = logits / request.temperature
        if draws is None:
            logprobs[at], ids[at] = logits.log_softmax(-1).topk(count)
        else:
            logprobs[at], ids[at] = _sampled(logits.softmax(-1), count, draws[at])
        del logits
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
