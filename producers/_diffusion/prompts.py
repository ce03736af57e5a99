"""Prompts, and their labels, from a list, templates or a file."""

import functools
import io
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gensocket.kit import UsageError, checks
from gensocket.producers._diffusion.classes import find_class
from gensocket.producers._files.records import STRUCTURED, find, is_null, read_rows, text_of
from gensocket.producers._files.tables import LABEL_NAMES
from gensocket.producers._files.text import (
    LONGEST_TEXT,
    check_size,
    naming,
    read_text,
    suffix_of,
    tidy,
)

_NAME_FIELD = "Set prompt_field= to the column or key that holds the prompts."
_PROMPT_COLUMNS = ("prompt", "prompts", "caption", "text")
_MOST_CLASSES = 1_000_000


@dataclass
class Prompts:
    """`labels` has a position in `classes` for each text, or both are empty."""

    texts: list[str]
    labels: list[int]
    classes: list[str]


def check_texts(name: str, value: Any) -> list[str]:
    """`value`, a text or a list of them, as a list."""
    texts = [value] if isinstance(value, str) else value
    if not (
        isinstance(texts, Sequence)
        and texts
        and all(isinstance(text, str) and text.strip() for text in texts)
    ):
        raise UsageError(f"{name} must be a text or a list of texts, none empty, not {value!r}.")
    return list(texts)


def from_templates(templates: Sequence[str], classes: list[str]) -> Prompts:
    """Each template with each class name in place of its `{}`."""
    for template in templates:
        if "{}" not in template:
            raise UsageError(f"The template {template!r} has no {{}} for the class name.")
    texts = [template.replace("{}", name) for name in classes for template in templates]
    return Prompts(texts, [label for label in range(len(classes)) for _ in templates], classes)


def check_file(prompts: Any, file: Any, field: Any) -> Path | None:
    """The path in `prompt_file`. A file's name given as `prompts` is a slip, not a prompt."""
    only = prompts[0] if isinstance(prompts, Sequence) and len(prompts) == 1 else prompts
    if (
        isinstance(only, str)
        and suffix_of(Path(only)) in STRUCTURED | {".txt"}
        and (os.path.isfile(os.path.expanduser(only)) or (only is prompts and " " not in only))
    ):
        raise UsageError(f"prompts holds the prompts themselves. Set prompt_file={only}.")
    if field is not None and (file is None or not isinstance(field, str)):
        raise UsageError(f"prompt_field must name a column or key of prompt_file, not {field!r}.")
    return None if file is None else Path(checks.location("prompt_file", file))


def read_prompts(
    path: Path, field: str | None = None, encoding: str = "utf-8", chats: bool = False
) -> list[tuple[str, Any, Any]]:
    """Each prompt's place in the file, text and label: one for each record, or else each line.

    With `chats`, a list may stand in place of a text.
    """

    @functools.cache
    def content() -> str:
        return re.sub(r"(?m)^```\w*$", "", read_text(path, encoding))  # As pasted from Markdown.

    usual = ("messages", *_PROMPT_COLUMNS) if chats else _PROMPT_COLUMNS
    fields = usual if field is None else [field]
    prompts: list[tuple[str, Any, Any]] = []
    row: Any
    with naming(path, f"{_NAME_FIELD} Name a plain list of prompts .txt."):
        if (rows := read_rows(path, lambda: io.StringIO(content()), fields)) is None:
            if field is not None:
                raise ValueError(f"is plain text, with no field {field!r}. Leave prompt_field out")
            rows = ((f"line {n}", x) for n, x in enumerate(content().split("\n"), 1) if x.strip())
        for where, row in rows:
            if chats and isinstance(held := row[k] if (k := find(row, fields)) else row, list):
                prompts.append((where, held, None))
                continue
            with naming(f"{path}, {where},", "" if prompts else _NAME_FIELD):
                if not (prompt := tidy((text := text_of(row, fields)) or "").strip()):
                    raise ValueError(f"has no prompt: it is {'null' if text is None else 'empty'}")
                check_size(len(prompt), LONGEST_TEXT)
            key = find(row, LABEL_NAMES)
            prompts.append((where, prompt, key and ("" if is_null(row[key]) else row[key])))
        if not prompts:
            raise ValueError("holds no prompts")
    return prompts


def from_file(
    path: Path, classes: list[str] | None, field: str | None = None, encoding: str = "utf-8"
) -> Prompts:
    """A file's prompts, with their labels if it has any."""
    rows = read_prompts(path, field, encoding)
    texts = [text for _, text, _ in rows]
    if all(label is None for _, _, label in rows):
        if classes:
            raise UsageError(f"classes is set, but {path} has no 'label' column. Add it in a CSV.")
        return Prompts(texts, [], [])
    cells = []
    for where, _, label in rows:
        if not isinstance(label, str | int | float | None):
            raise UsageError(f"{path}, {where}, has {label!r:.60} as its label. Give it one class.")
        if label is None or not (cell := tidy(str(label)).strip()):
            raise UsageError(f"{path}, {where}, has no label.")
        cells.append(_plain_number(cell))
    classes = classes or _classes_of(path, cells)
    labels: dict[str, int] = {}
    for (where, _, _), cell in zip(rows, cells, strict=True):
        try:
            if cell not in labels:
                labels[cell] = find_class(cell, classes)
        except UsageError as error:
            raise UsageError(f"{path}, {where}: {error}") from None
    return Prompts(texts, [labels[cell] for cell in cells], classes)


def _plain_number(cell: str) -> str:
    """Spreadsheets and data frames may write the label 3 as 3.0, 3,0 or 3E+00."""
    if re.fullmatch(r"\d+([.,]0+|(\.\d+)?[eE]\+\d\d)", cell):
        number = float(cell.replace(",", "."))
        return str(int(number)) if number.is_integer() else cell
    return cell


def _classes_of(path: Path, cells: list[str]) -> list[str]:
    """Numbers stand for themselves, and names are sorted as class folders are."""
    names = sorted(set(cells))
    numbers = [name for name in names if name.isdecimal()]
    fix = "Correct the file, or list the names in classes if that is meant."
    if numbers and len(numbers) < len(names):
        other = next(name for name in names if not name.isdecimal())
        raise UsageError(
            f"{path} mixes the number {numbers[0]} and the name {other!r} as labels. {fix}"
        )
    if numbers and max(map(int, numbers)) < _MOST_CLASSES:
        return [str(label) for label in range(max(map(int, numbers)) + 1)]
    seen: dict[str, str] = {}
    for name in names:
        key = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        if seen.setdefault(key, name) != name:
            raise UsageError(f"{path} has both {seen[key]!r} and {name!r} as labels. {fix}")
    return names
