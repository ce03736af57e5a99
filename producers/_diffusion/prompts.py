"""Prompts, and their labels, from a list, templates or a file."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gensocket.kit import UsageError
from gensocket.producers._diffusion.classes import find_class
from gensocket.producers._files.text import read_text

_PROMPT_COLUMNS = ("prompt", "prompts", "caption", "text")
_LABEL_COLUMNS = ("label", "labels", "class")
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


def from_file(path: Path, classes: list[str] | None) -> Prompts:
    """A table (.csv, .tsv) with a header row, or else one prompt per line."""
    content = re.sub(r"(?m)^```\w*$", "", read_text(path))  # As pasted from Markdown.
    if path.suffix.lower() in (".csv", ".tsv"):
        rows = list(_table(path, content))
    else:
        rows = [(0, line.strip(), None) for line in content.split("\n") if line.strip()]
    if not rows:
        raise UsageError(f"{path} holds no prompts.")
    texts = [text for _, text, _ in rows]
    if rows[0][2] is None:
        if classes:
            raise UsageError(f"classes is set, but {path} has no 'label' column. Add it in a CSV.")
        return Prompts(texts, [], [])
    cells = [_plain_number(cell or "") for _, _, cell in rows]
    classes = classes or _classes_of(path, cells)
    labels: dict[str, int] = {}
    for (line, _, _), cell in zip(rows, cells, strict=True):
        try:
            if cell not in labels:
                labels[cell] = find_class(cell, classes)
        except UsageError as error:
            raise UsageError(f"{path}, line {line}: {error}") from None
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


def _table(path: Path, content: str) -> Iterator[tuple[int, str, str | None]]:
    """The line, prompt and label of each row below the header."""
    lines = content.split("\n")
    start, delimiter, header = _header(path, lines)
    prompt_at = next(header.index(name) for name in _PROMPT_COLUMNS if name in header)
    label_at = next((header.index(name) for name in _LABEL_COLUMNS if name in header), None)
    # The strict reader notices a quote that is left open, but also refuses a space after one.
    body = io.StringIO(
        re.sub(rf'" +(?={re.escape(delimiter)}|\n|$)', '"', "\n".join(lines[start:]))
    )
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            line, cells = start + reader.line_num, [cell.strip() for cell in row]
            if not any(cells) or [cell.lower() for cell in cells] == header:
                continue
            if any(cells[len(header) :]):
                raise UsageError(
                    f"{path}, line {line}, has more cells than the header. "
                    f"Put double quotes around a prompt that holds {delimiter!r}."
                )
            cells += [""] * (len(header) - len(cells))
            for at in (prompt_at, label_at):
                if at is not None and not cells[at]:
                    raise UsageError(f"{path}, line {line}, has no {header[at]}.")
            yield line, cells[prompt_at], None if label_at is None else cells[label_at]
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {start + reader.line_num}: {error}. Check the double quotes."
        ) from None


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and names. A title may stand above it."""
    found = []
    for number, line in enumerate(lines[:20], 1):
        for delimiter in ",;\t|":
            cells = next(
                csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            names = [cell.strip().lower() for cell in cells]
            if any(name in _PROMPT_COLUMNS for name in names):
                # In a single column, commas and semicolons belong to the prompts.
                found.append((number, delimiter if len(names) > 1 else "\x1f", names))
                break
    if not found:
        raise UsageError(
            f"{path} has no header row with a 'prompt' column. Add one, such as 'prompt,label', "
            "or name the file .txt if each line is a prompt."
        )
    # A title such as 'Prompts' looks like a header too, but no label column comes with it.
    return next((one for one in found if set(one[2]) & set(_LABEL_COLUMNS)), found[0])
