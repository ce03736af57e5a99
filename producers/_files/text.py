"""Unpacking and decoding a text file, however an editor or a spreadsheet saved it."""

import bz2
import gzip
import io
import logging
import lzma
import math
import re
import unicodedata
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import charset_normalizer
from charset_normalizer.utils import identify_sig_or_bom

from gensocket.kit import UsageError, require

log = logging.getLogger(__name__)


def _with_arrow(codec: str) -> Callable[[Path, str], Any]:
    return lambda path, _: require("pyarrow", "text").input_stream(str(path), compression=codec)


OPENERS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _with_arrow("zstd"),
    ".zstd": _with_arrow("zstd"),
    ".lz4": _with_arrow("lz4"),
}
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
"""What a missing, damaged or truncated file raises."""

_NOT_TEXT = {
    rb"\x1f\x8b": "gzip data. Unpack it, or add .gz to its name",
    rb"BZh\d1AY&SY": "bzip2 data. Unpack it, or add .bz2 to its name",
    rb"\xfd7zXZ": "xz data. Unpack it, or add .xz to its name",
    rb"\x28\xb5\x2f\xfd": "Zstandard data. Unpack it, or add .zst to its name",
    rb"PAR1\x15": "Parquet. End its name with .parquet",
    rb"PK\x03\x04": "a zip archive or an office file. Unpack it, or save it as CSV or text",
    rb"%PDF-\d|\{\\rtf1": "a PDF or RTF document. Save it as plain text",
    rb"version \S+git-lfs\S+\s+oid ": "a Git LFS pointer. Fetch the file with: git lfs pull",
}


def suffix_of(path: Path) -> str:
    """The suffix that says what a file holds: `.csv` for `a.CSV.gz`."""
    packed = path.suffix.lower() in OPENERS
    return (Path(path.stem) if packed else path).suffix.lower()


def open_text(path: Path, encoding: str, errors: str = "strict") -> IO[str]:
    """A stream in the encoding that the file's byte-order mark names, or else in `encoding`."""
    with _open(path) as file:
        head = file.read(64)
    if problem := _not_text(head):
        raise ValueError(problem)
    return io.TextIOWrapper(_open(path), identify_sig_or_bom(head)[0] or encoding, errors)


def read_text(path: Path) -> str:
    """A small file's `tidy` text. If it is not Unicode, it is Windows-1252, with a warning."""
    try:
        with _open(path) as file:
            data = file.read()
    except READ_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise UsageError(f"Cannot read {path}: {cause}.") from None
    if problem := _not_text(data):
        raise UsageError(f"{path} {problem}.")
    # Odd text is still text: no reading is ruled out, or preferred, for how it looks.
    readings = charset_normalizer.from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"],
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    best = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if best is None or "\0" in str(best) or str(best).startswith("ï»¿"):
        raise UsageError(
            f"{path} is not text in a known encoding, or holds NUL characters. "
            "Save it as text or CSV, in UTF-8."
        )
    if best.encoding == "cp1252":
        log.warning("%s is not UTF-8, so it is read as Windows-1252 (Western European).", path)
    return tidy(str(best))


def tidy(text: str) -> str:
    """`text` with plain line ends and spaces, and composed accents."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    # Joined files have a byte-order mark in the middle, and DOS ended files with Ctrl-Z.
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").rstrip("\x1a"))


def _open(path: Path) -> Any:
    return OPENERS.get(path.suffix.lower(), open)(path, "rb")


def _not_text(head: bytes) -> str | None:
    found = (what for start, what in _NOT_TEXT.items() if re.match(start, head))
    return next((f"is not text but {what}" for what in found), None)
