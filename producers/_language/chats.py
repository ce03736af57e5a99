"""Prompts as lists of messages, and their tokens."""

import datetime
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gensocket.kit import UsageError

Messages = list[dict[str, Any]]

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Some templates state today's date, which would change a seeded run's answers overnight.
_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_DATE = datetime.date(2025, 1, 1)


def messages_of(prompt: Any, system: str | None, where: str) -> Messages:
    """The chat to answer. One that ends with an answer is to get a new one in its place."""
    if isinstance(prompt, str):
        if re.match(r"""\s*(\{.*)?\[\s*\{\s*["'](role|content)["']\s*:""", prompt):
            raise UsageError(
                f"{where} has messages inside a string. Save them as JSON Lines, in .jsonl."
            )
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or not all(map(_is_message, prompt)):
        raise UsageError(
            f"{where} is {prompt!r:.100}. Give a string, or a list of messages that each have a "
            f"string as 'content' and one of {_ROLES} as 'role'."
        )
    # Parquet gives every message the keys that any has.
    chat = [{k: v for k, v in message.items() if v is not None} for message in prompt]
    if chat and chat[-1]["role"] == "assistant":
        chat.pop()
    if not chat or chat[-1]["role"] not in ("user", "tool") or not chat[-1]["content"].strip():
        raise UsageError(f"{where} has nothing to answer. End it with a message from the user.")
    if system is not None and chat[0]["role"] not in ("system", "developer"):
        chat.insert(0, {"role": "system", "content": system})
    return chat


def _is_message(one: Any) -> bool:
    has_text = isinstance(one, Mapping) and isinstance(one.get("content"), str)
    return has_text and one.get("role") in _ROLES


def tokens_of(chat: Messages, tokenizer: Any, where: str) -> np.ndarray:
    """The chat through the model's template, up to where the answer starts."""
    try:
        template = _TODAY.sub(lambda m: repr(_DATE.strftime(m[2])), tokenizer.get_chat_template())
        text = tokenizer.apply_chat_template(
            chat, chat_template=template, add_generation_prompt=True, tokenize=False
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise UsageError(f"{where} does not suit the model's chat template: {error}") from error
    return np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)
