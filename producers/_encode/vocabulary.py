"""Keeping a model from ids that another tokenizer made."""

from typing import Any

from gensocket.kit import UsageError
from gensocket.producers._encode.inputs import arguments
from gensocket.producers._encode.request import Field
from gensocket.producers._encode.runner import Runner
from gensocket.producers._models import words

_FIX = "Set the source's tokenizer to the model's, or field to strings."


def agree_on_vocabulary(
    runner: Runner, name: str, field: Field, info: dict[str, Any]
) -> dict[str, str]:
    """Refuse ids of the source that mean other tokens to the model.

    Returns what the stream's info says of the ids that the model's tokenizer makes from strings.
    """
    makers = {
        "input_ids" if key == (about["output"] or "layers") else f"{key}_input_ids": about
        for key, about in info.get("encoders", {}).items()
        if "vocabulary" in about
    } | ({"input_ids": info} if info.keys() & {"vocabulary", "vocab_size"} else {})
    fields = list(arguments(field).values())
    maker = next((makers[one] for one in fields if one in makers), None)
    if maker is None:
        may_be_text = isinstance(fields[0], str) and not fields[0].endswith("input_ids")
        tokenizer = _tokenizer(runner) if may_be_text else None
        return {} if tokenizer is None else {"vocabulary": words.vocabulary_of(tokenizer)}
    if "vocabulary" in maker and (tokenizer := _tokenizer(runner)) is not None:
        if not words.reads(tokenizer, maker["vocabulary"]):
            raise UsageError(
                f"The source's ids come from the tokenizer {maker.get('tokenizer')!r}, and are "
                f"other tokens to {name!r}. {_FIX}"
            )
        return {}
    ours, theirs = runner.about.get("vocab_size"), maker.get("vocab_size")
    if ours and theirs and abs(ours - theirs) > 0.05 * ours:  # Models round theirs up a little.
        raise UsageError(
            f"The source has a vocabulary of {theirs} tokens and {name!r} one of {ours}. {_FIX}"
        )
    return {}


def _tokenizer(runner: Runner) -> Any:
    """`None` if the model has none, as one that was saved without it."""
    try:
        return runner.tokens and runner.tokens.tokenizer
    except UsageError:
        return None
