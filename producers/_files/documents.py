"""A corpus's files, and their documents, the same however they were saved."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from gensocket.kit import UsageError
from gensocket.producers._files.files import list_files
from gensocket.producers._files.records import JSON_LINES, STRUCTURED, read_records, undecodable
from gensocket.producers._files.tables import Warn, WrongField
from gensocket.producers._files.text import OPENERS, open_text, suffix_of

_PIECE = 1 << 16  # Characters. A tokenizer needs far more memory than the text that it is given.
_TEXT = JSON_LINES | {".txt", ".text", ".md", ".rst"}
_ABOUT = {"readme", "license", "dataset_info", "dataset_infos", "dataset_dict", "state"}

Piece = tuple[str, bool]
"""Some text, and whether it ends its document."""


def corpus_files(root: str, warn: Warn) -> list[str]:
    """The files to read, in order. Beside text files, a .json or a table is taken as metadata."""
    if os.path.isfile(root):
        return [root]
    if not os.path.isdir(root):
        raise UsageError(f"There is no file or folder {root!r}. Check the path.")
    found = [
        Path(name) for name in list_files(root, _TEXT | STRUCTURED | OPENERS.keys(), warn=warn)
    ]
    unpacked = set(found)
    single = [
        p for p in found if p.suffix.lower() not in OPENERS or p.with_suffix("") not in unpacked
    ]
    texts = [path for path in single if suffix_of(path) in _TEXT]
    others = [p for p in single if suffix_of(p) not in _TEXT and p.stem.lower() not in _ABOUT]
    has_text = any(path.stem.lower() not in _ABOUT - {"state"} for path in texts)
    chosen = texts if has_text else others or texts or single
    if left := sorted(unpacked - set(chosen)):
        warn(
            f"{len(left)} file(s) in {root!r}, such as {str(left[0])!r}, are taken for metadata or "
            "packed copies, and are not read. If they are the corpus, give them a folder of their "
            "own."
        )
    return [os.path.join(root, path) for path in chosen]


def read_pieces(
    name: str,
    encoding: str,
    by_line: bool,
    field: str | None,
    bad_record: Callable[[str, Exception], None],
    warn: Warn,
) -> Iterator[Piece]:
    """A file's documents without the blank space around them; long ones in several pieces.

    With no `field`, every file is plain text.
    """
    path = Path(name)

    def lines() -> Iterator[str]:
        # A bad byte spoils only its own record.
        with open_text(path, encoding, "surrogateescape") as file:
            first = _unmarked(file.readline(_PIECE))
            if "\0" in first and suffix_of(path) not in JSON_LINES:
                raise ValueError(undecodable("\0"))
            if not first.endswith("\n"):
                is_plain = suffix_of(path) not in STRUCTURED and not first.startswith(("{", "["))
                if is_plain:  # It may be a whole corpus on one line, too large to look at.
                    return
                first += _unmarked(file.readline())
            yield first
            yield from map(_unmarked, file)

    try:
        if field is None or (records := read_records(path, lines, [field], warn)) is None:
            with open_text(path, encoding) as file:
                if by_line:
                    yield from ((text, True) for line in file if (text := _clean(line).strip()))
                else:
                    yield from _whole(file)
            return
        nulls, field_fits = 0, False
        for record in records:
            field_fits = field_fits or not record.problem
            if record.problem:
                kind = WrongField if record.wrong_field and not field_fits else ValueError
                bad_record(record.where.removeprefix("line "), kind(f"it {record.problem}"))
            elif record.text is None:
                nulls += 1
            elif text := _clean(record.text).replace("\r\n", "\n").strip():
                yield text, True
        if nulls:
            warn(f"{nulls} record(s) in {name!r} have a null {field!r}, and are left out.")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"it is not {error.encoding} text ({error.reason}). "
            "If it is from Windows, try encoding=cp1252"
        ) from None
    except UsageError:
        raise
    except WrongField as error:
        raise WrongField(f"it {error}") from None
    except ValueError as error:
        raise ValueError(f"it {error}") from None


def _unmarked(text: str) -> str:
    # Files that were joined keep their byte order marks, and old DOS tools end with Ctrl-Z.
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\x1a", ""))


def _clean(text: str) -> str:
    if "\0" in text:
        raise ValueError(undecodable("\0"))
    return _unmarked(text)


def _whole(file: IO[str]) -> Iterator[Piece]:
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
