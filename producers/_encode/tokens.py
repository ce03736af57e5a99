"""Strings to padded rows of ids."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from gensocket.kit import UsageError

log = logging.getLogger(__name__)


class Tokens:
    """Pads on the right: to `length`, where it also cuts, or else to the batch's longest."""

    def __init__(self, load: Callable[[], Any], length: int | None, warn: bool = False) -> None:
        self._load, self._length, self._warn = load, length, warn

    @cached_property
    def _tokenizer(self) -> Any:
        """Not loaded before a string comes, since a model that is given ids needs none."""
        return self._load()

    def __call__(self, texts: Sequence[str], target: bool = False) -> dict[str, torch.Tensor]:
        tokenizer = self._tokenizer
        given = {"text_target" if target else "text": list(map(str, texts)), "verbose": False}
        rows = tokenizer(**given)["input_ids"]
        longest = max(map(len, rows))
        if self._length and longest > self._length:
            if self._warn:
                self._warn = False
                log.warning(
                    "A text of %d tokens is cut to the pipeline's %d, as any other will be. "
                    "Setting max_length silences this.",
                    *(longest, self._length),
                )
            # By the tokenizer, which keeps its closing token.
            rows = tokenizer(**given, truncation=True, max_length=self._length)["input_ids"]
            if max(map(len, rows)) > self._length:
                raise UsageError("max_length leaves no room beside the special tokens. Raise it.")
        pads = tokenizer.pad_token_id, tokenizer.eos_token_id, 0
        pad = next(one for one in pads if one is not None)
        ids = np.full((len(rows), self._length or longest or 1), pad, np.int64)
        mask = np.zeros_like(ids)
        for at, row in enumerate(rows):
            ids[at, : len(row)], mask[at, : len(row)] = row, 1
        return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask)}
