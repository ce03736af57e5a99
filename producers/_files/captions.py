"""Each image's captions, from metadata tables or from text files beside the images."""

import ast
import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from gensocket.kit import UsageError, checks
from gensocket.producers._files.files import Warn, readable
from gensocket.producers._files.records import STRUCTURED, find, read_rows, text_of
from gensocket.producers._files.text import (
    LONGEST_TEXT,
    Unreadable,
    WrongField,
    check_size,
    naming,
    read_text,
    suffix_of,
    tidy,
)

_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.parquet")
_SIDECARS = (".txt", ".caption")
_FILE_COLUMNS = ("file_name", "filename", "file name", "file", "image", "image_path", "path")
_CAPTION_COLUMNS = ("text", "caption", "captions", "prompt")
_BOX = re.compile(r"\d+([ \t]+-?\d*\.?\d+(e-?\d+)?){4,}\s*$", re.MULTILINE)  # As YOLO keeps them.
_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_LIST = re.compile(rf"\[(?:{_STRING},?\s*)+\]")  # As pandas writes a list or an array to a CSV.

_FIX = "Set caption_field to the column or key that holds the captions."

_Found = list[tuple[str, list[str], str]]
"""An image's key, its captions, and where the first is written."""


def check_captions(captions: Any, field: Any) -> bool | str | None:
    """The `captions` option. Naming a column asks for captions."""
    if not (field is None or (isinstance(field, str) and field.strip())):
        raise UsageError(f"caption_field must be the name of a column, not {field!r}.")
    is_kind = isinstance(captions, str) and (_is_suffix(captions) or captions in _TABLES)
    is_path = isinstance(captions, str | os.PathLike) and suffix_of(Path(captions)) in STRUCTURED
    if is_path and not is_kind:
        captions = checks.location("captions", captions)
    elif not (is_kind or captions is None or isinstance(captions, bool)):
        raise UsageError(
            "captions must be null, true, false, a suffix such as .txt, or a table such as "
            f"metadata.jsonl, not {captions!r}."
        )
    if field is None:
        return captions
    if captions is False or (isinstance(captions, str) and _is_suffix(captions)):
        raise UsageError(
            f"caption_field names a table's column, but captions is {captions!r}. Leave one out."
        )
    return captions or True


@dataclass
class CaptionFiles:
    """The files under `root`, an absolute path, that hold captions, as `choice` says."""

    root: str
    choice: bool | str | None
    field: str | None
    encoding: str
    used: set[str]
    """Those that have been read, relative to `root`."""

    def read(
        self, served: list[str], images: list[str], others: list[str], warn: Warn, skips: bool
    ) -> list[list[str]]:
        """Those of each image that is `served`, or nothing if no file is meant to hold any."""
        known: dict[str, tuple[list[str], str]] = {}
        problem = ""
        for read in self._readers(served, others):
            try:
                found = read()
            except Unreadable as error:
                if self.choice or not isinstance(error.__cause__, WrongField):
                    raise
                found, problem = [], f"{problem}Not read as captions: {error} "
            for key, texts, where in found:
                first, first_where = known.setdefault(key, (texts, where))
                if first != texts:
                    raise UsageError(
                        f"{key!r} has two captions: {first[0]!r:.60} in {first_where}, and "
                        f"{texts[0]!r:.60} in {where}. Keep one, or choose a kind of file, as in "
                        "captions=.txt or captions=metadata.jsonl."
                    )
        if not known and self.choice:
            raise UsageError(self._none_found())
        keys = {image: _key(self.root, image) for image in images if known}
        captions = [known.get(keys[image], ([], ""))[0] for image in served if known]
        # A table above `root` also lists the other splits.
        inside = _key(self.root, "").rstrip("/") + "/" if isinstance(self.choice, str) else ""
        if stray := sorted(key for key in known.keys() - keys.values() if key.startswith(inside)):
            problem += (
                f"{len(stray)} caption(s) are for no image in {self.root!r}, such as that of "
                f"{stray[0]!r} in {known[stray[0]][1]}. A file_name is a path from its table's "
                "folder, with the suffix. "
            )
        if lacking := captions.count([]):
            # Beside another oddity, or among so many, a gap is a mistake and not a missing file.
            refused = not skips if self.choice else problem or 2 * lacking > len(served)
            problem += (
                f"{lacking} of {len(served)} images in {self.root!r} have no caption, such as "
                f"{served[captions.index([])]!r}. "
            )
            if refused or lacking == len(served):
                raise UsageError(
                    f"{problem}Give each one, leave them out with captions=true and on_error=skip, "
                    "or set captions=false."
                )
        if problem:
            warn(problem.strip())
        return captions if self.choice else [texts or [""] for texts in captions]

    def _readers(self, images: list[str], others: list[str]) -> Iterator[Callable[[], _Found]]:
        """Each table, and then the text files beside the images."""
        kinds = (*_TABLES, *(() if self.field else _SIDECARS)) if self.choice is not False else ()
        if isinstance(self.choice, str):
            kinds = (self.choice.lower(),)
            if os.path.isabs(self.choice):
                self.used.add(os.path.relpath(self.choice, self.root))
                yield partial(self._from_table, Path(self.choice))
        stems: dict[str, list[str]] = {}
        for path in others:
            stem, suffix = os.path.splitext(path)
            if suffix.lower() in kinds:
                stems.setdefault(readable(stem), []).append(path)
            elif os.path.basename(path).lower() in kinds:
                self.used.add(path)
                yield partial(self._from_table, Path(self.root, path))
        yield partial(self._beside, images if stems else [], stems)

    def _beside(self, images: list[str], stems: dict[str, list[str]]) -> _Found:
        found = []
        for image in map(readable, images):
            for name in stems.get(os.path.splitext(image)[0], []) + stems.get(image, []):
                self.used.add(name)
                text = read_text(path := Path(self.root, name), self.encoding, LONGEST_TEXT)
                found.append((_key(self.root, image), [text.strip()], str(path)))
        filled = [(text, where) for _, [text], where in found if text]
        if filled and self.choice in (None, True) and all(_BOX.match(text) for text, _ in filled):
            with naming(filled[0][1], "If those are the captions, set captions=.txt."):
                raise WrongField("holds rows of numbers, like a detector's boxes")
        return found

    def _from_table(self, path: Path) -> _Found:
        """An image may have a list of captions, or several rows."""
        content = cache(lambda: read_text(path, self.encoding))
        wanted = [self.field] if self.field else _CAPTION_COLUMNS
        found: dict[str, tuple[list[str], str]] = {}
        with naming(path, _FIX):
            rows, row = read_rows(path, lambda: io.StringIO(content()), _FILE_COLUMNS, wanted), None
            for where, row in rows or ():
                try:
                    if texts := _captions(row, wanted):
                        key = _key(str(path.parent), _file_name(row))
                        known = found.setdefault(key, ([], f"{path}, {where}"))[0]
                        known += [text for text in texts if text not in known]
                except ValueError as error:  # Never a `WrongField`, which would drop every row.
                    raise UsageError(f"{path}, {where}, {error}.") from None
            if not found:
                text_of(row, wanted)  # It raises if the table is one of labels, and has no column.
                raise ValueError("holds no captions. Fill it, remove it, or set captions=false")
        return [(key, *rest) for key, rest in found.items()]

    def _none_found(self) -> str:
        if isinstance(self.choice, str) and _is_suffix(self.choice):
            return f"No image in {self.root!r} has a {self.choice} file beside it."
        lack = "are no captions" if self.choice is True else f"is no {self.choice}"
        above = (os.path.join(os.path.dirname(self.root), name) for name in _TABLES)
        table = next(filter(os.path.isfile, above), "path/to/table.csv")
        return (
            f"There {lack} in {self.root!r}. Add a metadata.jsonl or metadata.csv with "
            f"file_name and {self.field or 'text, or a .txt file beside each image'}. For a table "
            f"elsewhere, set captions={table!r}."
        )


def _key(folder: str, name: str) -> str:
    """One spelling of a path, whether a table from any system or the file system gave it."""
    path = readable(os.path.normpath(os.path.join(folder, name.replace("\\", "/"))))
    return path if path.isascii() else tidy(path)


def _is_suffix(choice: str) -> bool:
    return re.fullmatch(r"\.\w+", choice) is not None


def _file_name(row: Any) -> str:
    if not (find(row, _FILE_COLUMNS) and (name := (text_of(row, _FILE_COLUMNS) or "").strip())):
        raise ValueError("has no file_name")
    return name


def _captions(row: Any, columns: Sequence[str]) -> list[str]:
    """The row's texts. Where it has several of `columns`, they must agree."""
    if not isinstance(row, dict):
        raise ValueError(row if isinstance(row, ValueError) else f"has {row!r:.60}, not a record")
    keys = [key for name in columns if (key := find(row, [name]))]
    texts = [_texts(row[key]) for key in keys]
    if any(other != texts[0] for other in texts):
        raise ValueError(f"has different texts under {keys}. {_FIX[:-1]}")
    return texts[0] if texts else []


def _texts(cell: Any) -> list[str]:
    if isinstance(cell, str) and _LIST.fullmatch(cell):
        with contextlib.suppress(ValueError, SyntaxError):
            cell = list(map(ast.literal_eval, re.findall(_STRING, cell)))
    items = (text_of(x, _CAPTION_COLUMNS) for x in (cell if isinstance(cell, list) else [cell]))
    texts = [tidy(text).strip() for text in items if text is not None]
    check_size(max(map(len, texts), default=0), LONGEST_TEXT)
    return list(filter(None, texts)) or texts[:1]
