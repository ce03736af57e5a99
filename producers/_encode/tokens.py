"""Strings to padded rows of ids."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from gensocket.kit import UsageError
from gensocket.producers._encode.request import Request
from gensocket.producers._models.checkpoint import Checkpoint
from gensocket.producers._models.words import start_ids


class Tokens:
    """Pads on the right: to `length`, where it also cuts, or else to the batch's longest."""

    def __init__(self, request: Request, checkpoint: Checkpoint | None) -> None:
        given = request.tokenizer
        self._source = Checkpoint(given, None, "text") if given else checkpoint
        self.length = request.max_length
        self._warn = None if request.max_length else request.warn

    @cached_property
    def tokenizer(self) -> Any:
        """Not loaded before it is needed, since a model that is given ids may have none."""
        if self._source is None:
            raise UsageError("Your module cannot read strings. Set tokenizer to a name or folder.")
        return self._source.tokenizer()

    def __call__(
        self, texts: Sequence[str], target: bool = False, width: int | None = None
    ) -> dict[str, torch.Tensor]:
        """`width` is the least that rows are padded to, if there is no `length`."""
        tokenizer, start = self.tokenizer, [] if target else start_ids(self.tokenizer)
        given = {"text_target" if target else "text": list(map(str, texts)), "verbose": False}
        made = tokenizer(**given)
        longest = max(map(len, made["input_ids"]))
        if self.length and longest > self.length:
            if self._warn:
                self._warn(
                    f"A text of {longest} tokens is cut to the pipeline's {self.length}, as any "
                    "other will be. Setting max_length silences this."
                )
                self._warn = None
            # By the tokenizer, which keeps its closing token.
            made = tokenizer(**given, truncation=True, max_length=self.length)
            if max(map(len, made["input_ids"])) > self.length:
                raise UsageError("max_length leaves no room beside the special tokens. Raise it.")
        made["attention_mask"] = [[1] * len(row) for row in made["input_ids"]]
        for at, ids in enumerate(made["input_ids"]):
            if ids[: 2 * len(start)] == 2 * start:  # A rendered chat template has its own.
                for rows in made.values():
                    del rows[at][: len(start)]
        longest = max(map(len, made["input_ids"]))
        # The tokenizer's own padding needs a pad token, and fails on a batch of empty texts.
        pads = tokenizer.pad_token_id, tokenizer.eos_token_id, 0
        pad = next(one for one in pads if one is not None)
        shape = len(texts), self.length or max(longest, width or 1)
        padded = {}
        for name, rows in made.items():
            padded[name] = np.full(shape, pad if name == "input_ids" else 0, np.int64)
            for at, row in enumerate(rows):
                padded[name][at, : len(row)] = row
        return {name: torch.from_numpy(rows) for name, rows in padded.items()}
