"""Turning a batch of sequences into one row for each token."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gensocket.kit import Samples, UsageError, leaves

_ARRAYS = (torch.Tensor, np.ndarray)
_MASK = "attention_mask"
_ABOUT_PADDING = re.compile(r"mask|(^|[._])(pad|padding|lens?|lengths?)($|[._])", re.IGNORECASE)


class Flatten:
    """Gives each token a row. Tokens lie along the second axis.

    `fields` are those with an entry for each token, or `None` to read that from their shapes. The
    first batch settles it, since a later one's length may equal some width by chance. `mask` is a
    field's name, `False` for no padding, or `None` for the one attention mask, if there is one.
    """

    def __init__(self, fields: Sequence[str] | None, mask: str | bool | None) -> None:
        self._fields, self._mask = fields, mask

    def __call__(self, samples: Samples) -> tuple[Samples, np.ndarray | None]:
        """Every token, sharing memory with `samples`, and the places of the real ones if masked."""
        names = {path: ".".join(map(str, path)) for path in samples.columns}
        columns = {names[path]: column for path, column in samples.columns.items()}
        if self._mask is None:
            self._mask = _mask_among(columns) or False
        mask = self._mask if isinstance(self._mask, str) else None
        if self._fields is None:
            self._fields = _token_fields(columns, mask)
        per_token = list(dict.fromkeys([*self._fields, *([mask] if mask else [])]))
        length = _length(columns, per_token)
        others = {path: columns[name] for path, name in names.items() if name not in per_token}
        kinds = {path: kind for path, kind in samples.kinds.items() if path in others}
        repeats = np.arange(samples.count).repeat(length)
        tokens = dataclasses.replace(samples, columns=others, kinds=kinds).take(repeats)
        for path in samples.columns.keys() - others.keys():
            column = samples.columns[path]
            tokens.columns[path] = column.reshape(tokens.count, *column.shape[2:])
        return tokens, _real(columns[mask], mask) if mask else None


def _mask_among(columns: dict[str, Any]) -> str | None:
    masks = [name for name in columns if name.endswith(_MASK)]
    if len(masks) > 1:
        raise UsageError(
            f"Shuffle cannot tell which of {masks} marks the tokens to keep. Set mask to one of "
            "them. An encoder-decoder's logits go with its decoder_attention_mask."
        )
    if masks:
        return masks[0]
    for name, column in columns.items():
        if _ABOUT_PADDING.search(name) or (name != "token_type_ids" and _is_like_a_mask(column)):
            raise UsageError(
                f"Shuffle cannot tell whether {name!r} marks padding. Set mask to the field "
                "(sequences x tokens) that is 1 at real tokens and 0 at padding, or mask=false "
                "to keep every token."
            )
    return None


def _is_like_a_mask(column: Any) -> bool:
    if _rank(column) != 2 or not re.search("bool|int|float", str(column.dtype)):
        return False
    return column.shape[1] > 1 and bool(((column == 0) | (column == 1)).all())


def _token_fields(columns: dict[str, Any], mask: str | None) -> list[str]:
    def doubt(why: str) -> UsageError:
        return UsageError(
            f"Shuffle cannot tell which fields hold tokens: {why}. Name those that have tokens "
            f"along their second axis, as in flatten=[a,b]. The source has {_listed(columns)}."
        )

    for name, column in columns.items():
        if not _rank(column) and any(_is_sequence(item) for item in column):
            raise doubt(f"{name!r} is a list of sequences, which must be padded to be flattened")
    wide = {name: column for name, column in columns.items() if _rank(column) > 1}
    if anchor := mask or ("input_ids" if "input_ids" in wide else None):
        length = _length(columns, [anchor])
    else:
        rank = max(map(_rank, wide.values()), default=0)
        lengths = {column.shape[1] for column in wide.values() if _rank(column) == rank}
        if rank > 3 or len(lengths) != 1:
            raise doubt("no mask or input_ids gives their number, and the shapes do not")
        (length,) = lengths
    for name, column in wide.items():
        if column.ndim > 2 and column.shape[1] != length:
            raise doubt(f"the second axis of {name!r} is not the {length} tokens")
        if column.shape[1:] == (length,) and "float" in str(column.dtype) and name != mask:
            raise doubt(f"{name!r} may be a number for each token or a vector for each sequence")
    return [name for name, column in wide.items() if column.shape[1] == length]


def _length(columns: dict[str, Any], names: list[str]) -> int:
    """The tokens in a sequence, on which these fields must agree."""
    for name in names:
        if _rank(columns.get(name)) < 2:
            raise UsageError(
                f"Shuffle's source has no field {name!r} of sequences x tokens. Set flatten and "
                f"mask from: {_listed(columns)}."
            )
    lengths = {columns[name].shape[1] for name in names}
    if len(lengths) > 1:
        raise UsageError(
            f"Shuffle flattens {_listed({name: columns[name] for name in names})}, whose second "
            "axes differ. Name the fields that hold the same tokens, as in flatten=[a,b], and "
            "their mask, or mask=false."
        )
    return lengths.pop()


def _real(mask: Any, name: str) -> np.ndarray:
    """The flat places of real tokens. For a mask on a GPU, this is the batch's one wait."""
    values = mask.detach().cpu().float().numpy() if isinstance(mask, torch.Tensor) else mask
    if values.ndim != 2 or not ((values == 0) | (values == 1)).all():
        raise UsageError(
            f"Shuffle's mask {name!r} must be sequences x tokens, with 1 at real tokens and 0 at "
            "padding. Convert it with producer=map, or set mask to another field or to false."
        )
    return np.flatnonzero(values)


def _rank(column: Any) -> int:
    return column.ndim if isinstance(column, _ARRAYS) else 0


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple) or any(_rank(leaf) for _, leaf in leaves(item))


def _listed(columns: dict[str, Any]) -> str:
    return ", ".join(
        f"{name!r} {list(column.shape) if _rank(column) else '(a list)'}"
        for name, column in columns.items()
    )
