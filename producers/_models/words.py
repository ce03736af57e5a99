"""What a tokenizer's ids mean."""

import hashlib
import json
from typing import Any


def start_ids(tokenizer: Any) -> list[int]:
    """The tokens that the tokenizer puts before any text."""
    text = (tokenizer.all_special_tokens or ["a"])[0]  # One that it surely knows.
    encoded = tokenizer(text, return_special_tokens_mask=True)
    return encoded["input_ids"][: encoded["special_tokens_mask"].index(0)]


def started(ids: list[int], start: list[int]) -> list[int]:
    """`ids` after `start`, unless they have it already, as a rendered chat template does."""
    return ids if ids[: len(start)] == start else start + ids


def vocabulary_of(tokenizer: Any, count: int | None = None) -> str:
    """The number of ids and a digest of their tokens: of all, or of the first `count`."""
    table = sorted((number, token) for token, number in tokenizer.get_vocab().items())
    count = table[-1][0] + 1 if count is None else count
    text = json.dumps([entry for entry in table if entry[0] < count])
    return f"{count}:{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def reads(tokenizer: Any, vocabulary: str) -> bool:
    """Whether each id of `vocabulary` is the same token to this tokenizer, which may have more."""
    return vocabulary_of(tokenizer, int(vocabulary.partition(":")[0])) == vocabulary
