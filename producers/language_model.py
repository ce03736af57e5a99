"""Token sequences sampled from a causal language model."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gensocket.kit import UsageError, checks, derive_seed
from gensocket.producer import Producer
from gensocket.producers._diffusion.prompt_order import PromptOrder
from gensocket.producers._diffusion.prompts import Prompts, check_file, read_prompts
from gensocket.producers._files.text import check_encoding
from gensocket.producers._models.checkpoint import (
    Checkpoint,
    check_dtype,
    dtype_for,
    leave_out_cudnn_attention,
    run_in_float32,
)
from gensocket.producers._models.words import start_ids, started, vocabulary_of
from gensocket.producers._tensors import upload

__all__ = ["LanguageModel"]


class LanguageModel(Producer):
    """Batches of `input_ids` (int64, `length` to a sample, never padded) and `index`.

    A sample's prompt and random numbers depend only on the seed, `split` and its index.
    `conf/producer/language_model.yaml` describes the arguments.
    """

    def __init__(
        self,
        *,
        model: str | os.PathLike[str] = "distilbert/distilgpt2",
        revision: str | None = None,
        batch_size: int = 16,
        length: int = 64,
        prompts: Sequence[str] | None = None,
        prompt_file: str | os.PathLike[str] | None = None,
        prompt_field: str | None = None,
        encoding: str = "utf-8",
        temperature: float = 1.0,
        top_k: int | None = 50,
        top_p: float = 1.0,
        text: bool = False,
        dtype: str = "auto",
        size: int | None = None,
        split: str = "train",
    ) -> None:
        self._file, self._field = check_file(prompts, prompt_file, prompt_field), prompt_field
        self._encoding = check_encoding(encoding)
        if prompts and self._file is not None:
            raise UsageError("Give one source of prompts: prompts=[...] or prompt_file=FILE.")
        prompts = [prompts] if isinstance(prompts, str) else prompts or [""]
        if not isinstance(prompts, Sequence) or not all(isinstance(one, str) for one in prompts):
            raise UsageError(f"prompts must be a list of strings, not {prompts!r}. Quote each one.")
        self.batch_size = checks.whole("batch_size", batch_size)
        self.size = None if size is None else checks.whole("size", size)
        self.shuffle = size is not None
        self._name, self._revision, self._dtype = model, revision, check_dtype(dtype)
        self._length = checks.whole("length", length)
        self._prompts, self._split = list(prompts), split
        self._temperature = checks.number("temperature", temperature, least=0)
        self._top_p = checks.number("top_p", top_p, above=0, most=1)
        self._top_k = None if top_k is None else checks.whole("top_k", top_k)
        self._text = checks.flag("text", text)
        self._model: Any = None
        self._info: dict[str, Any] = {}

    def setup(self, device: torch.device, seed: int) -> None:
        if self._file is not None:  # First, so that a bad file does not wait for a download.
            rows = read_prompts(self._file, self._field, self._encoding)
            self._prompts = [text for _, text, _ in rows]
        checkpoint = Checkpoint(self._name, self._revision, "text")
        model, missing = checkpoint.model("AutoModelForCausalLM", dtype_for(self._dtype, device))
        if missing:
            raise UsageError(
                f"{self._name!r} has no weights for {missing[:3]}. Choose a causal language model."
            )
        most = getattr(model.config, "max_position_embeddings", None)
        if most and 0 < most < self._length:
            raise UsageError(f"{self._name!r} reads at most {most} tokens. Lower length.")
        self._tokenizer = checkpoint.tokenizer()
        start = start_ids(self._tokenizer)
        self._starts = [self._tokenize(prompt, start) for prompt in self._prompts]
        self._order = PromptOrder(Prompts(self._prompts, [], []), None, seed, self._split)
        self._check_room(most)
        self._model = model.to(device)
        run_in_float32(model.get_output_embeddings(), device)
        leave_out_cudnn_attention(device)
        for module in model.modules():
            # Nothing is padded, and looking for padding makes the host wait at each token.
            if hasattr(module, "warn_if_padding_and_no_attention_mask"):
                module.warn_if_padding_and_no_attention_mask = lambda *_: None
        self._device, self._seed = device, seed
        keeps = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._options = {"use_cache": True, **({"logits_to_keep": 1} if keeps else {})}
        vocabulary = model.get_output_embeddings().weight.shape[0]
        name = os.path.abspath(self._name) if os.path.isdir(self._name) else str(self._name)
        self._info = {
            "revision": checkpoint.commit,
            "vocab_size": vocabulary,
            "tokenizer": name,
            "vocabulary": vocabulary_of(self._tokenizer),
        }

    def _tokenize(self, prompt: str, start: list[int]) -> list[int]:
        # Without what the tokenizer puts at the end: the text is to go on.
        tokens = started(self._tokenizer(prompt, add_special_tokens=False)["input_ids"], start)
        if not tokens:  # A model with no start token has seen documents start after an end token.
            special = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
            tokens = [token for token in special if token is not None][:1]
        if not tokens:
            raise UsageError(f"{self._name!r} has no start token. Give it prompts.")
        return tokens

    def _check_room(self, most: int | None) -> None:
        sizes = [len(start) for start in self._starts]
        if count := sum(size >= self._length for size in sizes):
            longest = max(sizes)
            fix = f"Raise length to at least {longest + 1}, or shorten them."
            if most and 0 < most <= longest:
                fix = f"Shorten them: {self._name!r} reads at most {most} tokens."
            raise UsageError(
                f"{count} of {len(sizes)} prompts leave none of length={self._length} to sample. "
                f"The longest, {self._prompts[sizes.index(longest)][:60]!r}, has {longest} tokens. "
                f"{fix}"
            )

    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        given = np.full((len(indices), self._length), -1, np.int64)
        draws = np.empty(given.shape)
        starts = [self._starts[number] for number in self._order.choose(indices)]
        for row, (index, start) in enumerate(zip(indices, starts, strict=True)):
            random = np.random.default_rng(derive_seed(self._seed, "tokens", self._split, index))
            given[row, : len(start)] = start
            draws[row] = random.random(self._length)
        tokens = upload(given, self._device)
        self._fill(tokens, upload(draws, self._device), (given >= 0).sum(1).min())
        batch: dict[str, Any] = {"input_ids": tokens}
        if self._text:
            batch["text"] = self._tokenizer.batch_decode(tokens.tolist(), skip_special_tokens=True)
        batch["index"] = upload(indices, self._device, torch.int64)
        return batch

    @torch.no_grad()
    def _fill(self, tokens: Tensor, draws: Tensor, start: int) -> None:
        """Sample the tokens that are -1. Longer prompts are fed in step, so no row is padded."""
        cache: dict[str, Any] = {}
        cached = 0
        for at in range(start, self._length):
            # No attention mask: transformers would read it back at each token.
            output = self._model(input_ids=tokens[:, cached:at], **cache, **self._options)
            # The cache's name depends on the release of transformers.
            cache = {k: v for k, v in output.items() if k in ("cache", "past_key_values")}
            cached = at if cache else 0
            logits = output.logits[:, -1]
            chosen = self._choose(logits, draws[:, at])
            tokens[:, at] = torch.where(tokens[:, at] < 0, chosen, tokens[:, at])
        if logits.isnan().any():
            raise UsageError(f"{self._name!r} gave NaN. Set dtype=bfloat16 or float32.")

    def _choose(self, logits: Tensor, draws: Tensor) -> Tensor:
        """For each row, the token at which the running probability passes its draw."""
        if not self._temperature:
            return logits.argmax(-1)
        candidates = None
        if self._top_k or self._top_p < 1:
            logits, candidates = logits.topk(min(self._top_k or logits.shape[1], logits.shape[1]))
        chances = (logits.double() / self._temperature).softmax(-1)
        if self._top_p < 1:
            chances = chances * (chances.cumsum(-1) - chances < self._top_p)
        running = chances.cumsum(-1)
        place = (running <= draws[:, None] * running[:, -1:]).sum(-1, keepdim=True)
        return (place if candidates is None else candidates.gather(1, place))[:, 0]

    def info(self) -> dict[str, Any]:
        return dict(self._info)

    def close(self) -> None:
        self._model = None
