"""Token sequences sampled from a causal language model."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gensocket.kit import UsageError, checks, derive_seed
from gensocket.producers._diffusion.prompt_order import PromptOrder
from gensocket.producers._diffusion.prompts import Prompts, read_prompts
from gensocket.producers._language.base import LanguageBase
from gensocket.producers._language.decoder import FREE
from gensocket.producers._learner import steered
from gensocket.producers._models.words import start_ids, started
from gensocket.producers._tensors import upload

__all__ = ["LanguageModel"]


class LanguageModel(LanguageBase):
    """Batches of `input_ids` (int64, `length` to a sample, never padded) and `index`.

    A sample's prompt and random numbers depend only on the seed, `split` and its index.
    `conf/producer/language_model.yaml` describes the arguments. `common` are `LanguageBase`'s.
    """

    def __init__(
        self,
        *,
        model: str | os.PathLike[str] = "distilbert/distilgpt2",
        batch_size: int = 16,
        length: int = 64,
        prompts: Sequence[str] | None = None,
        text: bool = False,
        size: int | None = None,
        split: str = "train",
        **common: Any,
    ) -> None:
        super().__init__(model, prompts, **common)
        if prompts and self._file is not None:
            raise UsageError("Give one source of prompts: prompts=[...] or prompt_file=FILE.")
        prompts = [prompts] if isinstance(prompts, str) else prompts or [""]
        if not isinstance(prompts, Sequence) or not all(isinstance(one, str) for one in prompts):
            raise UsageError(f"prompts must be a list of strings, not {prompts!r}. Quote each one.")
        self.batch_size = checks.whole("batch_size", batch_size)
        self.size = None if size is None else checks.whole("size", size)
        self.shuffle = size is not None
        self._length = checks.whole("length", length)
        self._prompts, self._split = list(prompts), split
        self._text = checks.flag("text", text)

    def setup(self, device: torch.device, seed: int) -> None:
        if self._file is not None:  # First, so that a bad file does not wait for a download.
            rows = read_prompts(self._file, self._field, self._encoding)
            self._prompts = [text for _, text, _ in rows]
        checkpoint = self._open()
        if 0 < self._limit < self._length:
            raise UsageError(f"{self._name!r} reads at most {self._limit} tokens. Lower length.")
        self._load(checkpoint, device)
        start = start_ids(self._tokenizer)
        self._starts = [self._tokenize(prompt, start) for prompt in self._prompts]
        self._order = PromptOrder(Prompts(self._prompts, [], []), None, seed, self._split)
        self._check_room()
        self._device, self._seed = device, seed

    def _tokenize(self, prompt: str, start: list[int]) -> list[int]:
        # Without what the tokenizer puts at the end: the text is to go on.
        tokens = started(self._tokenizer(prompt, add_special_tokens=False)["input_ids"], start)
        if not tokens:  # A model with no start token has seen documents start after an end token.
            special = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
            tokens = [token for token in special if token is not None][:1]
        if not tokens:
            raise UsageError(f"{self._name!r} has no start token. Give it prompts.")
        return tokens

    def _check_room(self) -> None:
        sizes = [len(start) for start in self._starts]
        if count := sum(size >= self._length for size in sizes):
            longest = max(sizes)
            fix = f"Raise length to at least {longest + 1}, or shorten them."
            if 0 < self._limit <= longest:
                fix = f"Shorten them: {self._name!r} reads at most {self._limit} tokens."
            raise UsageError(
                f"{count} of {len(sizes)} prompts leave none of length={self._length} to sample. "
                f"The longest, {self._prompts[sizes.index(longest)][:60]!r}, has {longest} tokens. "
                f"{fix}"
            )

    @steered
    def make(self, indices: list[int], epoch: int) -> dict[str, Any]:
        given = np.full((len(indices), self._length), FREE, np.int64)
        draws = np.empty(given.shape)
        starts = [self._starts[number] for number in self._order.choose(indices)]
        for row, (index, start) in enumerate(zip(indices, starts, strict=True)):
            random = np.random.default_rng(derive_seed(self._seed, "tokens", self._split, index))
            given[row, : len(start)] = start
            draws[row] = random.random(self._length)
        tokens = self._decoder.fill(given, draws)
        batch: dict[str, Any] = {"input_ids": tokens}
        if self._text:
            batch["text"] = self._tokenizer.batch_decode(tokens.tolist(), skip_special_tokens=True)
        batch["index"] = upload(indices, self._device, torch.int64)
        return batch
