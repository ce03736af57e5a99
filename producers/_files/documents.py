"""A corpus's files, and their documents, the same however they were saved."""

import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from gensocket.kit import UsageError
from gensocket.producers._files.files import BrokenFiles, Warn, Warnings, list_files
from gensocket.producers._files.labels import find_splits
from gensocket.producers._files.records import JSON_LINES, REFUSED, STRUCTURED, read_rows, text_of
from gensocket.producers._files.text import (
    MOST_HELD,
    OPENERS,
    WrongField,
    check_size,
    naming,
    open_text,
    suffix_of,
    unmarked,
    without_nul,
)

_PIECE = 1 << 16  # Characters. A tokenizer needs far more memory than the text that it is given.
_CONTEXT = 64
_BETWEEN_WORDS = re.compile(r"(?<=\w) (?=\w)")
_TEXT = JSON_LINES | {".txt", ".text", ".md", ".rst"}
_KINDS = _TEXT | STRUCTURED | OPENERS.keys()
_UNREAD = (".pdf", ".docx", ".doc", ".odt", ".rtf", ".epub", ".xlsx", ".xls", ".ods")
_ABOUT = re.compile(
    r"(LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG|CONTRIBUTING|AUTHORS|Makefile)([._-].*)?"
    r"|(?i:read_?me([._-].*)?|licen[cs]e\.\w+|(.*[._-])?(checksum|md5|sha\d+)(sum)?s?(\.\w+)?"
    r"|dataset_(infos?|dict|card)\.\w+|state\.json)"
)
"""The names of files that describe a dataset, and are no part of it."""


class Piece(NamedTuple):
    """Some of a document's text, and the last of what came before it there."""

    text: str
    before: str
    is_last: bool


def corpus_files(
    root: str, encoding: str, field: str | None, broken: BrokenFiles, warnings: Warnings
) -> list[str]:
    """The files to read, in order: all but copies, and those that only describe the others."""
    if os.path.isfile(root):
        return [root]
    if not os.path.isdir(root):
        raise UsageError(f"There is no file or folder {root!r}. Check the path.")

    def is_text(path: str) -> bool:
        return Path(path).suffix.lower() in _KINDS and suffix_of(Path(path)) not in REFUSED

    names, others = list_files(root, is_text, _KINDS)
    documents = [name for name in others if not _ABOUT.fullmatch(os.path.basename(name))]
    broken.report_unread(root, names, documents, _UNREAD, are_texts=True)
    warnings.add_unread(root, others)
    found = {Path(root, name): _unpacked(Path(root, name)) for name in names}
    files = [path for path, plain in found.items() if plain == path or plain not in found]
    if not (files := [path for path in files if not _ABOUT.fullmatch(found[path].name)]):
        raise UsageError(f"{root!r} holds no corpus. To read {names[0]!r}, set path to that file.")
    largest = max(filter(Path.exists, files), key=os.path.getsize, default=Path())
    files = [p for p in files if not _describes(p, largest, encoding, field or "text")] or files
    stems = Counter(found[path].with_suffix("") for path in files)
    for path in files:
        if suffix_of(path) in STRUCTURED and stems[found[path].with_suffix("")] > 1:
            raise UsageError(
                f"{str(path)!r} may be a copy of the file beside it with the same stem. Move one "
                "away, or if they hold different texts, rename one."
            )
    if splits := find_splits([os.path.relpath(path, root) for path in files]):
        raise UsageError(
            f"{splits[0]!r} and {splits[-1]!r} in {root!r} look like different splits. Set path to "
            "a file or folder with one split, or if all are meant, link them under other names."
        )
    if left := sorted(found.keys() - set(files)):
        warnings.add(
            f"{len(left)} file(s) in {root!r}, such as {os.path.relpath(left[0], root)!r}, are "
            "copies or describe the corpus, and are not read."
        )
    return list(map(str, files))


def _unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path


def _describes(path: Path, largest: Path, encoding: str, field: str) -> bool:
    """Whether it has no `field`, and is not of the largest file's kind, unless as one object."""
    if suffix_of(path) in _TEXT and path.stem != "metadata":
        return False
    first = []
    try:
        rows = read_rows(path, lambda: _lines(path, encoding), [field])
        for _, row in (first := list(itertools.islice(rows or (), 2)))[:1]:
            text_of(row, [field])
    except ValueError as error:  # Damage is reported when the file is read.
        is_unlike = suffix_of(path) != suffix_of(largest) or (len(first) == 1 and path != largest)
        return isinstance(error, WrongField) and is_unlike
    return False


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
    with naming("it"):
        lines = functools.partial(_lines, path, encoding)
        if field is None or (rows := read_rows(path, lines, [field])) is None:
            with open_text(path, encoding) as file:
                chunks = map(unmarked, iter(lambda: file.read(_PIECE) + file.readline(_PIECE), ""))
                for document in ([line] for line in _each(file)) if by_line else [chunks]:
                    yield from _cut(map(without_nul, document))
            return
        nulls, field_fits = 0, False
        for where, row in rows:
            try:
                text = text_of(row, [field])
            except ValueError as error:
                kind = ValueError if field_fits else type(error)
                bad_record(where.removeprefix("line "), kind(f"it {error}"))
                continue
            nulls, field_fits = nulls + (text is None), True
            yield from _cut([unmarked(text or "").replace("\r\n", "\n")])
    if nulls:
        warn(f"{nulls} record(s) in {name!r} have a null {field!r}, and are left out.")


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding, "surrogateescape") as file:  # A bad byte spoils only its record.
        first = unmarked(file.readline(_PIECE))
        if not first.endswith("\n"):
            if suffix_of(path) not in STRUCTURED and not first.startswith(("{", "[")):
                return  # It may be a whole corpus on one line, too large to look at.
            first += next(_each(file), "")
        yield first if suffix_of(path) in JSON_LINES else without_nul(first)
        yield from _each(file)


def _each(file: IO[str]) -> Iterator[str]:
    while line := file.readline(MOST_HELD + 1):
        check_size(len(line), MOST_HELD)
        yield unmarked(line)


def _cut(document: Iterable[str]) -> Iterator[Piece]:
    """A long one is cut where no token is likely to lie across the cut."""
    before, rest = "", ""
    for chunk in document:
        rest = rest + chunk if before else (rest + chunk).lstrip()
        at, end = 0, len(rest.rstrip())
        while end - at > _PIECE:
            gap = _BETWEEN_WORDS.search(rest, at + _PIECE // 2, at + _PIECE)
            text = rest[at : gap.start() if gap else at + _PIECE]
            yield Piece(text, before, False)
            before, at = text[-_CONTEXT:], at + len(text)
        rest = rest[at:]
    if rest := rest.rstrip():
        yield Piece(rest, before, True)
