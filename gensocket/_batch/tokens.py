"""Token ids as text, and a teacher's top tokens."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gensocket._batch.markup import heading, table

_SAMPLES = 8
_POSITIONS = 24
_TOP = 5
_MAX_TEXT = 1000
_IGNORED = -100


class _Words:
    """Names for ids. Without a tokenizer they stay numbers, and `lack` says why."""

    def __init__(self, tokenizer: Any, revision: str | None = None) -> None:
        self._tokenizer, self.lack = None, ""
        try:
            if tokenizer is None:
                raise ValueError("the stream names no tokenizer")
            is_name = isinstance(tokenizer, str | os.PathLike)
            self._tokenizer = _load(os.fspath(tokenizer), revision) if is_name else tokenizer
        except Exception as error:  # The rest of the page is still worth drawing.
            cause = str(error).partition("\n")[0][:200].rstrip(".")
            self.lack = f". Ids are not decoded ({cause}). Pass peek(..., tokenizer=...)"

    def decode(self, ids: list[int]) -> str:
        if self._tokenizer is None or not all(0 <= one < self._size for one in ids):
            return " ".join(f"#{one}" for one in ids)
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def token(self, number: int) -> str:
        """In quotes, since its spaces matter."""
        word = self.decode([number])
        return word if word == f"#{number}" else repr(word)

    @functools.cached_property
    def _size(self) -> int:
        return max(self._tokenizer.get_vocab().values(), default=-1) + 1  # type: ignore[union-attr]


@functools.lru_cache(4)
def _load(name: str, revision: str | None) -> Any:
    """Drawing a batch downloads nothing, and runs no repository's code."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            os.path.expanduser(name),
            revision=revision,
            local_files_only=True,
            trust_remote_code=False,
        )
    except (OSError, ValueError):
        tokenizer = None
    # With no files, transformers makes one of special tokens alone.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError(f"this machine has no tokenizer {name!r}")
    return tokenizer


def sections(tensors: dict[str, Tensor], info: dict[str, Any], tokenizer: Any) -> Iterator[str]:
    """For each field of ids, its text, and for each teacher, its choices."""
    encoders = info.get("encoders", {})
    for name, ids in tensors.items():
        if ids.is_floating_point() or not ids.numel():
            continue
        if name.endswith("input_ids") and ids.ndim <= 2:
            prefix = name.removesuffix("input_ids")
            owners = [encoders[prefix[:-1]]] if prefix[:-1] in encoders else encoders.values()
            words = _words(tokenizer, [*owners] if prefix else [info, *owners])
            yield _decoded(name, ids, tensors.get(f"{prefix}attention_mask"), words)
        elif name.endswith("top_ids") and ids.ndim in (2, 3):
            prefix = name.removesuffix("top_ids")
            keys = [prefix[:-1]] if prefix else ["top_logits", "sampled_logits"]
            about: Any = next((encoders[key] for key in keys if key in encoders), {})
            if (
                logs := tensors.get(f"{prefix}top_logprobs")
            ) is not None and logs.shape == ids.shape:
                yield _teacher(prefix, tensors, about, _words(tokenizer, [about, info]))


def _words(tokenizer: Any, owners: list[dict[str, Any]]) -> _Words:
    """The caller's tokenizer, or else the first that one of `owners` names."""
    about = next((one for one in owners if one.get("tokenizer")), {})
    if tokenizer is not None or not about:
        return _Words(tokenizer)
    is_models = about["tokenizer"] == about.get("model")
    return _Words(about["tokenizer"], about.get("revision") if is_models else None)


def _real(ids: Tensor, mask: Tensor | None) -> Tensor:
    """Where `ids` is not padding."""
    fits = mask is not None and mask.shape == ids.shape
    return (mask if mask is not None and fits else torch.ones_like(ids)) != 0


def _decoded(name: str, ids: Tensor, mask: Tensor | None, words: _Words) -> str:
    if ids.ndim == 1:  # Each sample is one token.
        rows = [[words.token(one)] for one in ids[: 4 * _SAMPLES].tolist()]
        return heading(name, f"decoded{words.lack}") + table(["token"], rows)
    kept = (row[real].tolist() for row, real in zip(ids[:_SAMPLES], _real(ids, mask), strict=False))
    lines = [[len(row), words.decode(row[:_MAX_TEXT])] for row in kept]
    about = f"decoded, without padding{words.lack}"
    return heading(name, about) + table(["tokens", "text"], lines, _MAX_TEXT)


def _teacher(prefix: str, tensors: dict[str, Tensor], about: dict[str, Any], words: _Words) -> str:
    ids, logs = tensors[f"{prefix}top_ids"], tensors[f"{prefix}top_logprobs"]
    given, real = _given(prefix, tensors, ids.shape[:-1])
    is_sequence = ids.ndim == 3
    if is_sequence:
        ids, logs, real, given = ids[0], logs[0], real[0], None if given is None else given[0]
    classes = dict(enumerate(about.get("classes", ())))
    count, rows = min(_TOP, ids.shape[-1]), []
    for at in real.nonzero()[:_POSITIONS, 0].tolist():
        best, places = logs[at].float().topk(count)
        row = [at, "" if given is None else words.token(int(given[at]))]
        for one, share in zip(ids[at, places].tolist(), best.exp().tolist(), strict=True):
            row += [classes.get(one) or words.token(one), f"{share:.1%}"]
        rows.append(row)
    what = "drawn tokens" if about.get("output") == "sampled_logits" else "top choices"
    where = "at each position of the first sample" if is_sequence else "for each sample"
    header = ["position" if is_sequence else "sample", "input"]
    header += [cell for rank in range(count) for cell in (str(rank + 1), "")]
    note = f"the teacher's {what} {where}{'' if classes else words.lack}"
    return heading(f"{prefix}top_ids", note) + table(header, rows)


def _given(
    prefix: str, tensors: dict[str, Tensor], shape: torch.Size
) -> tuple[Tensor | None, Tensor]:
    """The teacher's input at each of its positions, if that is known, and which are not padding."""
    for stem in (f"{prefix}decoder_", "decoder_", prefix, ""):
        ids, labels = tensors.get(f"{stem}input_ids"), tensors.get(f"{stem}labels")
        if ids is None:
            continue
        # An encoder-decoder's positions are those of its labels.
        if labels is not None and labels.shape == shape and len(shape) == 2:
            real = labels != _IGNORED
            if ids.shape != shape or (labels != ids)[real].any():
                return None, real
        if ids.shape == shape:
            return ids, _real(ids, tensors.get(f"{stem}attention_mask"))
    return None, torch.ones(shape, dtype=torch.bool)
