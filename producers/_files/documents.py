"""Reading text files as documents, the same however an editor saved them."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import TextIO

from gensocket.producers._files.text import marked_encoding

_PIECE = 1 << 16  # Characters. A tokenizer needs far more memory than the text that it is given.
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # As `surrogateescape` spells one.

Piece = tuple[str, bool]
"""Some text, and whether it ends its document."""


def read_pieces(
    path: str, encoding: str, by_line: bool, field: str, bad_line: Callable[[int, Exception], None]
) -> Iterator[Piece]:
    """A file's documents without the blank space around them; long ones in several pieces."""
    with open(path, "rb") as raw:
        encoding = marked_encoding(raw.read(4)) or encoding
    is_json = path.lower().endswith((".jsonl", ".ndjson"))
    try:
        # A bad byte spoils only its own record.
        with open(path, encoding=encoding, errors="surrogateescape" if is_json else None) as file:
            if is_json:
                yield from _records(file, field, bad_line)
            elif by_line:
                yield from ((text, True) for line in file if (text := _clean(line).strip()))
            else:
                yield from _whole(file)
    except UnicodeDecodeError as error:
        raise _misread(encoding, error.reason) from None


def _misread(encoding: str, reason: str) -> ValueError:
    return ValueError(
        f"it is not {encoding} text ({reason}). If it is from Windows, try encoding=cp1252"
    )


def _clean(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds NUL characters. If it is text, try encoding=utf-16-le")
    # Files that were joined keep their byte order marks, and old DOS tools end with Ctrl-Z.
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\x1a", ""))


def _whole(file: TextIO) -> Iterator[Piece]:
    ready, gap = "", ""
    while chunk := file.read(_PIECE):
        text = gap + _clean(chunk + file.readline(_PIECE))
        # Cutting before blank space splits no word, and leaves none at the document's end.
        body = text.rstrip()
        gap = text[len(body) :]
        if body and ready:
            yield ready, False
            ready = body
        elif body:
            ready = body.lstrip()
    if ready:
        yield ready, True


def _records(
    file: TextIO, field: str, bad_line: Callable[[int, Exception], None]
) -> Iterator[Piece]:
    for number, line in enumerate(file, 1):
        try:
            if not line.isascii() and _BAD_BYTE.search(line):
                raise _misread(file.encoding, "invalid byte")
            if not (line := _clean(line).strip()):
                continue
            text = _field(line, field)
        except (ValueError, RecursionError) as error:
            bad_line(number, error)
            continue
        if text:
            yield text, True


def _field(line: str, field: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not one JSON object ({error.msg})") from None
    if not isinstance(record, dict) or not isinstance(record.get(field), str):
        keys = list(record)[:10] if isinstance(record, dict) else []
        raise ValueError(f"it has no text under field={field!r}; its keys are {keys}")
    text = _clean(record[field]).replace("\r\n", "\n").strip()
    text.encode()  # JSON can spell half of a surrogate pair, which tokenizers refuse.
    return text
