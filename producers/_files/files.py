"""Finding a folder's files, and dealing with the files that are broken."""

import contextlib
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator

from gensocket.kit import UsageError, checks

log = logging.getLogger(__name__)

Warn = Callable[[str], None]
Listing = tuple[list[str], list[str]]
"""The samples and the other files, relative to the root, in one order on any file system."""

_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_MOST_WARNINGS = 10
_KNOWN = re.compile(
    r"\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|opus|m4a|mid|mp4|avi|mov|mkv|webm|3g2"
    r"|txt|csv|json|pdf|docx?|xlsx?|parquet|arrow|np[yz]|mat|h5|pkl|pickle|pth?|safetensors|bin"
    r"|idx|db|cache|zip|tar|t?gz|bz2|xz|zst|7z|rar|py|ipynb|sh|ya?ml|toml|cfg|ini|log|lock|md5"
    r"|gensocket-cache(-journal)?)"
)
"""What datasets ship beside their samples: other media, arrays, archives, code and settings."""


def list_files(root: str, is_sample: Callable[[str], bool], suffixes: Iterable[str]) -> Listing:
    if not os.path.isdir(root):
        raise UsageError(f"{root!r} is not a folder. Check the path.")
    found: list[str] = []
    others: list[str] = []
    for path in _walk(root, "", frozenset()):
        if is_sample(whole := os.path.join(root, path)):
            found.append(path)
        elif os.path.exists(whole):
            others.append(path)
        else:  # It may stand for a class, a folder of data, or a caption.
            raise UsageError(f"The link {whole!r} leads nowhere. Mend or remove it.")
    if not found:
        raise UsageError(
            f"{root!r} has no file that ends in {', '.join(sorted(suffixes))} and holds what this "
            "producer reads."
            + (f" Its files are: {_kinds(others)}. Rename or convert them." if others else "")
        )
    return found, others


def _kinds(paths: Iterable[str]) -> str:
    counts = Counter(os.path.splitext(path)[1].lower() for path in paths)
    return ", ".join(f"{count} of type {kind!r}" for kind, count in counts.most_common(5))


def entries(folder: str) -> list[os.DirEntry[str]]:
    """What `folder` holds, in order, without what is hidden or was left by a system."""
    try:
        with os.scandir(folder) as scan:
            found = [e for e in scan if e.name[0] != "." and e.name.lower() not in _LITTER]
    except OSError as error:
        raise UsageError(f"Cannot list {folder!r}: {error.strerror}.") from None
    return sorted(found, key=lambda entry: (readable(entry.name), entry.name))


def _walk(root: str, prefix: str, parents: frozenset[tuple[int, int]]) -> Iterator[str]:
    folder = os.path.join(root, prefix)
    inside, status = entries(folder), os.stat(folder)
    identity = status.st_dev, status.st_ino
    if identity in parents:  # A link back to a folder above.
        return
    for entry in inside:
        # Unlike the entry's own test, os.path's does not raise on a link that leads to itself.
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from _walk(root, f"{prefix}{entry.name}/", parents | {identity})
        elif (entry.is_symlink() and not os.path.exists(entry)) or entry.is_file():
            yield prefix + entry.name  # A dead link is reported later.


def readable(name: str) -> str:
    """`name` as valid text, with accents spelled as on Linux even if it came from a Mac."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


class Warnings:
    """Logs warnings, and keeps the first few for trainers, who may never see the server's log."""

    def __init__(self) -> None:
        self._texts: list[str] = []

    def add(self, text: str) -> None:
        log.warning("%s", text)
        self._texts.append(text)
        if len(self._texts) > _MOST_WARNINGS:  # There may be one for each of a million files.
            self._texts[_MOST_WARNINGS:] = ["The server's log has warnings about more files."]

    def add_unread(self, root: str, paths: list[str]) -> None:
        if paths:
            self.add(f"Files in {root!r} that are not read: {_kinds(paths)}.")

    def info(self) -> dict[str, list[str]]:
        return {"warnings": list(self._texts)} if self._texts else {}


class BrokenFiles:
    """What `on_error` asks for."""

    def __init__(self, on_error: str) -> None:
        self.skips = checks.one_of("on_error", on_error, "raise", "skip") == "skip"
        self._seen: set[str] = set()

    def __len__(self) -> int:
        return len(self._seen)

    def report(self, name: str, error: Exception, fix: str | None = None) -> None:
        """Raise an error that names the file, or log and count the file once."""
        cause = (str(error) or type(error).__name__).rstrip(".")
        cause = "".join(c if c.isprintable() else repr(c)[1:-1] for c in cause)
        if not self.skips:
            fix = fix or "Fix or remove it, or set on_error=skip"
            raise UsageError(f"Cannot read {name!r}: {cause}. {fix}.") from error
        if name not in self._seen:
            self._seen.add(name)
            log.warning("Skipping %r: %s.", name, cause)

    def report_unread(
        self,
        root: str,
        found: list[str],
        others: list[str],
        suffixes: Collection[str],
        are_texts: bool = False,
    ) -> None:
        """Report `others` that may be samples, and share their stem with none of those `found`.

        Such a file has one of `suffixes`, or an unknown one and is text just if the samples are.
        """
        stems = {os.path.splitext(path)[0] for path in found}
        fix = (
            f"Convert it to the format and suffix of {found[0]!r}, remove it, or set on_error=skip"
        )
        for stem, suffix in map(os.path.splitext, others):
            path, kind = os.path.join(root, stem + suffix), suffix.lower()
            if stem not in stems and (
                kind in suffixes or (not _KNOWN.fullmatch(kind) and _is_text(path) == are_texts)
            ):
                self.report(path, ValueError("its type is not read"), fix)


def _is_text(path: str) -> bool | None:
    """By Git's test, which is for a NUL. `None` if there is nothing to read."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if start := file.read(8000):
            return b"\0" not in start or start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return None
