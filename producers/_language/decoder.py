"""Sampling tokens from a causal language model."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gensocket.kit import UsageError
from gensocket.producers._learner import logits_of
from gensocket.producers._models.checkpoint import (
    Checkpoint,
    leave_out_cudnn_attention,
    run_in_float32,
)
from gensocket.producers._tensors import upload

FREE, PAD = -1, -2
"""Places in a row that hold no given token: one to sample, and one that the model must not see."""


class Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float

    def choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        """For each row, the token at which the running probability passes its draw."""
        if not self.temperature:
            return logits.argmax(-1)
        candidates = None
        if self.top_k or self.top_p < 1:
            logits, candidates = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        chances = (logits.double() / self.temperature).softmax(-1)
        if self.top_p < 1:
            chances = chances * (chances.cumsum(-1) - chances < self.top_p)
        running = chances.cumsum(-1)
        place = (running <= draws[:, None] * running[:, -1:]).sum(-1, keepdim=True)
        return (place if candidates is None else candidates.gather(1, place))[:, 0]


class _OneDnnLinear(torch.nn.Linear):
    """A step multiplies few rows. On an AMD EPYC, oneDNN does that twice as fast as MKL."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.contiguous().to_mkldnn()).to_dense()


def load_model(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, keep_ties: bool
) -> Any:
    """With `keep_ties`, a head that shares the embeddings' weight goes on sharing it."""
    model, missing = checkpoint.model("AutoModelForCausalLM", dtype)
    if missing:
        raise UsageError(
            f"{model.name_or_path!r} has no weights for {missing[:3]}. "
            "Choose a causal language model."
        )
    embeddings, head = model.to(device).get_input_embeddings(), model.get_output_embeddings()
    is_tied = keep_ties and embeddings.weight is head.weight
    run_in_float32(head, device)
    if is_tied and embeddings.weight is not head.weight:
        embeddings.weight = head.weight
        embeddings.register_forward_hook(lambda _, inputs, output: output.to(dtype))
    return model


class Decoder:
    """Keeps nothing between batches, so the weights of `model` may change there.

    A model that is not transformers' has no cache, and reads each row again for each token.
    """

    def __init__(self, model: Any, device: torch.device, sampling: Sampling) -> None:
        leave_out_cudnn_attention(device)
        is_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
        is_onednn &= all(weight.dtype == torch.float32 for weight in model.parameters())
        for module in model.modules():
            if is_onednn and type(module) is torch.nn.Linear:
                module.__class__ = _OneDnnLinear
            # Padding always has a mask, and looking for it makes the host wait at each token.
            if hasattr(module, "warn_if_padding_and_no_attention_mask"):
                module.warn_if_padding_and_no_attention_mask = lambda *_: None
        self.model, self._device, self._sampling = model, device, sampling
        self._caches = hasattr(model, "generation_config")
        self._takes = set(inspect.signature(model.forward).parameters if self._caches else ())

    def lay_out(self, prompts: Sequence[list[int]], room: int) -> tuple[np.ndarray, int]:
        """Rows for `fill` with `room` after each prompt, and how many tokens open them all."""
        longest = max(map(len, prompts))
        given = np.full((len(prompts), longest + room), FREE, np.int64)
        can_pad, shared = "position_ids" in self._takes, 0
        if can_pad and self._skips_gaps(given.shape[1]):
            # Each row's last token is left, since its logits start the answer.
            columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
            shared = len(list(itertools.takewhile(lambda one: len(set(one)) == 1, columns)))
        for row, prompt in zip(given, prompts, strict=True):
            gap = [PAD] * (longest - len(prompt)) if can_pad else []
            row[: len(prompt) + len(gap)] = prompt[:shared] + gap + prompt[shared:]
        return given, shared

    def _skips_gaps(self, width: int) -> bool:
        """Whether padding can lie inside a row. A window or a convolution would count it."""
        from transformers import DynamicCache

        return self.model.is_backend_compatible() and all(
            type(layer).__name__ in ("DynamicLayer", "DynamicSlidingWindowLayer")
            and width <= getattr(layer, "sliding_window", width)
            for layer in DynamicCache(config=self.model.config).layers
        )

    @torch.no_grad()
    def fill(
        self,
        given: np.ndarray,
        draws: np.ndarray,
        shared: int = 0,
        add: Callable[[int, int, float], bool] | None = None,
    ) -> Tensor:
        """`given`, with each `FREE` sampled by its draw. A longer prompt is fed in step.

        `add` is told each new token's row, id and log-probability. The row leaves the batch when
        it returns false. Without it, the host does not wait for the device between tokens.
        """
        tokens, uniform = upload(given.clip(0), self._device), upload(draws, self._device)
        free, rows = upload(given == FREE, self._device), list(range(len(given)))
        # No mask unless there is padding: transformers reads it back at each token.
        mask = upload(given != PAD, self._device, torch.int64) if (given == PAD).any() else None
        cache: dict[str, Any] = {}
        if shared:
            cache = self._select(self._run(tokens[:1, :shared], None, {}, 0)[1], [0] * len(rows))
        cached = shared
        for at in range((given != FREE).sum(1).min(), given.shape[1]):
            logits, cache = self._run(tokens[:, :at], mask, cache, cached if cache else 0)
            chosen, cached = self._sampling.choose(logits, uniform[:, at]), at
            tokens[:, at] = torch.where(free[:, at], chosen, tokens[:, at])
            if add is None:
                continue
            logprobs = logits.float().log_softmax(-1).gather(1, chosen[:, None])[:, 0]
            self._check(logprobs := logprobs.cpu())
            new = enumerate(zip(rows, chosen.tolist(), logprobs.tolist(), strict=True))
            stay = [n for n, (row, *token) in new if given[row, at] != FREE or add(row, *token)]
            if not stay:
                break
            if len(stay) < len(rows):
                rows, kept = [rows[n] for n in stay], upload(stay, self._device)
                tokens, uniform, free = tokens[kept], uniform[kept], free[kept]
                mask, cache = None if mask is None else mask[kept], self._select(cache, stay)
        self._check(logits)
        return tokens

    def _run(
        self, tokens: Tensor, mask: Tensor | None, cache: dict[str, Any], cached: int
    ) -> tuple[Tensor, dict[str, Any]]:
        """The next token's logits, and the cache, whose name depends on the model."""
        if not self._caches:
            return logits_of(self.model, tokens)[:, -1], {}
        options = {"logits_to_keep": 1, **cache} if "logits_to_keep" in self._takes else {**cache}
        if mask is not None:
            options["attention_mask"] = mask = mask[:, : tokens.shape[1]]
            options["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, cached:]
        output = self.model(input_ids=tokens[:, cached:], use_cache=True, **options)
        cache = {k: v for k, v in output.items() if k in ("cache", "past_key_values")}
        return output.logits[:, -1], cache

    def _select(self, cache: dict[str, Any], rows: list[int]) -> dict[str, Any]:
        for one in cache.values():
            one.reorder_cache(upload(rows, self._device))
        return cache

    def _check(self, values: Tensor) -> None:
        if values.isnan().any():
            raise UsageError(
                "The model gave NaN. Set dtype=bfloat16 or float32. If trainers publish its "
                "weights, lower their learning rate."
            )
