"""Reading a text file however an editor or a spreadsheet saved it."""

import codecs
import logging
import unicodedata
from pathlib import Path

from gensocket.kit import UsageError

log = logging.getLogger(__name__)
_MARKS = {  # UTF-32's little-endian mark starts with UTF-16's.
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a file's byte-order mark names, if it starts with one."""
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)


def read_text(path: Path) -> str:
    """The file's text, with plain line ends and spaces, and composed accents."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        text = _decode(path, data)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UsageError(
            f"{path} is not text in a known encoding. Save it as text or CSV, in UTF-8."
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    # Joined files have a byte-order mark in the middle, and DOS ended files with Ctrl-Z.
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").rstrip("\x1a"))


def _decode(path: Path, data: bytes) -> str:
    if encoding := marked_encoding(data):
        return data.decode(encoding)
    try:
        return data.decode()
    except UnicodeDecodeError:
        if b"\0" in data:
            raise
        log.warning("%s is not UTF-8, so it is read as Windows-1252 (Western European).", path)
        return data.decode("cp1252")
