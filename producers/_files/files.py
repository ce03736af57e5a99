"""Finding a folder's files, and dealing with the files that are broken."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from gensocket.kit import UsageError, checks

log = logging.getLogger(__name__)

_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
_MOST_FILE_WARNINGS = 10


def list_files(
    root: str,
    extensions: Collection[str],
    labelled: bool = False,
    warn: Callable[[str], None] = log.warning,
    accepts: Callable[[str], bool] = lambda path: True,
    claims: Callable[[list[str], list[str]], Collection[str]] = lambda found, rest: (),
) -> list[str]:
    """Paths under `root` and relative to it, in an order that is the same on any file system.

    `labelled` says that the sub-folders of `root` are classes, numbered by their order.
    `accepts` has the last word on a file with one of the extensions. `claims` says which of the
    rest belong to the files found, and so need no warning.
    """
    if not os.path.isdir(root):
        raise UsageError(f"{root!r} is not a folder. Check the path.")
    found, dead, rest = [], [], []
    for path in _walk(root, "", frozenset()):
        extension = os.path.splitext(path)[1].lower()
        if extension in extensions and accepts(os.path.join(root, path)):
            found.append(path)
        elif not os.path.exists(os.path.join(root, path)):
            dead.append(path)
        else:
            rest.append(path)
    claimed = claims(found, rest) if found else ()
    others = Counter(os.path.splitext(path)[1].lower() for path in rest if path not in claimed)
    has_classes = labelled and any("/" in path for path in found)
    for path in dead:
        link = os.path.join(root, path)
        if has_classes and "/" not in path:
            raise UsageError(
                f"The link {link!r} leads nowhere. If it is a class, leaving it out would change "
                "the labels of those after it. Mend or remove it."
            )
        warn(f"The link {link!r} leads nowhere, and is not read.")
    ignored = ", ".join(f"{count} of type {kind!r}" for kind, count in others.most_common(5))
    if not found and others.keys() & extensions:
        raise UsageError(f"No file in {root!r} holds what this producer reads. It has {ignored}.")
    if not found:
        raise UsageError(
            f"{root!r} has no file that ends in {', '.join(sorted(extensions))}."
            + (f" Its files are: {ignored}." if ignored else "")
        )
    if ignored:
        warn(f"Files in {root!r} that are not read: {ignored}.")
    return found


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
    """Logs warnings, and keeps them for the trainers, who may never see the server's log."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._of_files = 0

    def add(self, text: str) -> None:
        log.warning("%s", text)
        self._texts.append(text)

    def of_file(self, text: str) -> None:
        """There may be one for each of a million files, so only the first few are kept."""
        log.warning("%s", text)
        self._of_files += 1
        if self._of_files <= _MOST_FILE_WARNINGS:
            self._texts.append(text)
        elif self._of_files == _MOST_FILE_WARNINGS + 1:
            self._texts.append("The server's log has warnings about more files.")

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
