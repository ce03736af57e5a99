"""Unpacking and decoding a text file, however an editor or a spreadsheet saved it."""

import bz2
import contextlib
import gzip
import io
import itertools
import json
import lzma
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from gensocket.kit import UsageError, require

Lines = Callable[[], Iterator[str]]
"""Reads a file from its start. A table takes several passes, and may not fit in memory."""

LONGEST_TEXT = 2**20  # Characters in one prompt or caption.
MOST_HELD = 2**29  # Characters in a file or a line that is held in memory whole.
_CHUNK = 2**16
NOT_DECODED = (
    "is not UTF-8, or not in the encoding that was named. Save it as UTF-8, or name its encoding, "
    "as in encoding=cp1252 or encoding=gbk"
)


class WrongField(ValueError):
    """The file may be sound, with its texts under another column or key."""


class Unreadable(UsageError):
    """The input's fault, unlike a full disk, and so fit to be skipped."""


def _open_zstd(path: Path, mode: str) -> Any:
    zstd = require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "text")
    return zstd.open(path, mode, options={zstd.DecompressionParameter.window_log_max: 31})


OPENERS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
    ".lz4": lambda path, _: require("pyarrow", "text").input_stream(str(path), compression="lz4"),
}
_NOT_TEXT = {
    rb"\x1f\x8b|BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|PAR1\x15|PK\x03\x04": (
        "packed data. Unpack it, or end its name with its suffix, such as .gz or .parquet"
    ),
    rb"%PDF-\d|\{\\rtf1": "a PDF or RTF document. Save it as plain text",
    rb"version \S+git-lfs\S+\s+oid ": "a Git LFS pointer. Fetch the file with: git lfs pull",
}


def suffix_of(path: Path) -> str:
    """The suffix that says what a file holds: `.csv` for `a.CSV.gz`."""
    packed = path.suffix.lower() in OPENERS
    return (Path(path.stem) if packed else path).suffix.lower()


def check_encoding(encoding: Any) -> str:
    try:
        "".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"There is no encoding {encoding!r}. Try utf-8 or cp1252.") from None
    return str(encoding)


@contextlib.contextmanager
def naming(name: object, field_fix: str = "") -> Iterator[None]:
    """Put `name` before a reader's `ValueError`, which is worded to follow it: "has no ..."."""
    try:
        yield
    except UsageError:
        raise
    except MemoryError:
        raise Unreadable(f"{name} does not fit in memory. Split it.") from None
    except ValueError as error:
        fix = f" {field_fix}" if field_fix and isinstance(error, WrongField) else ""
        raise Unreadable(f"{name} {error}.{fix}") from error


@contextlib.contextmanager
def open_text(path: Path, encoding: str, errors: str = "strict") -> Iterator[IO[str]]:
    """A stream in the encoding that the file's byte-order mark names, or else in `encoding`."""
    try:
        with io.BufferedReader(OPENERS.get(path.suffix.lower(), open)(path, "rb")) as file:
            for start, what in _NOT_TEXT.items():
                if re.match(start, file.peek(64)):
                    raise ValueError(f"is not text but {what}")
            if (marked := json.detect_encoding(file.peek(4))) in ("utf-8-sig", "utf-16", "utf-32"):
                encoding = marked
            yield io.TextIOWrapper(file, encoding, errors)
    except UnicodeError:
        raise ValueError(NOT_DECODED) from None
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # Each unpacker has errors of its own.
        raise ValueError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def read_text(path: Path, encoding: str = "utf-8", most: int = MOST_HELD) -> str:
    """A whole file's `tidy` text, if it has at most `most` characters."""
    with naming(path), open_text(path, encoding) as file:
        chunks = iter(lambda: file.read(_CHUNK), "")  # One read would reserve `most` at once.
        kept = list(itertools.islice(chunks, most // _CHUNK + 1))
        check_size(sum(map(len, kept)), most)
        return tidy(without_nul("".join(kept)))


def check_size(size: int, most: int) -> None:
    if size > most:
        raise ValueError(f"is over the limit of {most:,} characters. Split or shorten it")


def without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("is not text: it holds NUL characters. For UTF-16, try encoding=utf-16-le")
    return text


def unmarked(text: str) -> str:
    """With composed accents, and no byte-order marks of joined files nor the Ctrl-Z of DOS."""
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\x1a", ""))


def tidy(text: str) -> str:
    """`unmarked`, with plain line ends and spaces."""
    return unmarked(text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " "))
