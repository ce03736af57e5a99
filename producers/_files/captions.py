"""Each image's caption, from metadata tables or from text files beside the images."""

import functools
import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gensocket.kit import UsageError, checks
from gensocket.producers._files.files import readable
from gensocket.producers._files.records import STRUCTURED, read_rows, to_record
from gensocket.producers._files.tables import Warn
from gensocket.producers._files.text import read_text, suffix_of, tidy

_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.parquet")
_SIDECARS = (".txt", ".caption")
_FILE_COLUMNS = ("file_name", "filename", "file name", "file", "image", "image_path", "path")
_CAPTION_COLUMNS = ("text", "caption", "prompt")
_BOX = re.compile(r"\d+([ \t]+-?\d*\.?\d+(e-?\d+)?){4,}\s*$", re.MULTILINE)  # As YOLO keeps them.
_REPEATS = re.compile(r"(\d+)_[^/]+/")

_Found = Iterator[tuple[str, str, str]]
"""An image's key, its caption, and where that is written."""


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


class CaptionFiles:
    """The files under `root`, an absolute path, that hold captions, as `choice` says."""

    def __init__(self, root: str, choice: bool | str | None, field: str | None) -> None:
        self._root = root
        self._choice, self._field = choice if isinstance(choice, str) else None, field
        self._tables: list[str] = []
        self._sidecars: dict[str, list[str]] = {}
        self._images: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self._tables or self._sidecars)

    def claim(self, images: Sequence[str], others: Sequence[str]) -> set[str]:
        """Find the caption files among `others`, and return them. All are relative to `root`."""
        names: Sequence[str] = _TABLES
        suffixes: Sequence[str] = () if self._field else _SIDECARS
        if choice := self._choice:
            names, suffixes = ((), [choice.lower()]) if _is_suffix(choice) else ([choice], ())
        tables = [path for path in others if os.path.basename(path).lower() in names]
        if choice and os.path.isabs(choice):
            self._tables, tables = [choice], [os.path.relpath(choice, self._root)]
        else:
            self._tables = [os.path.join(self._root, path) for path in tables]
        stems: dict[str, list[str]] = {}
        for path in others:
            stem, suffix = os.path.splitext(path)
            if suffix.lower() in suffixes:
                stems.setdefault(readable(stem), []).append(path)
        for image in images if stems else ():
            name = readable(image)
            if found := stems.get(os.path.splitext(name)[0], []) + stems.get(name, []):
                self._sidecars[image] = found
        self._images = images
        return {*tables, *(path for found in self._sidecars.values() for path in found)}

    def read(self, images: Sequence[str], warn: Warn, complete: bool) -> list[str | None]:
        """A caption for each of `images`. Unless `complete`, some may be `None`."""
        if not self:
            raise UsageError(self._none_found())
        keys = [self._key(self._root, image) for image in images]
        known: dict[str, tuple[str, str]] = {}
        sources = [self._from_table(table, warn) for table in self._tables]
        for key, text, where in (x for one in (*sources, self._beside(images)) for x in one):
            first, first_where = known.setdefault(key, (text, where))
            if first != text:
                raise UsageError(
                    f"{key!r} has two captions: {first!r:.60} in {first_where}, and {text!r:.60} "
                    f"in {where}. Keep one, or choose a kind of file, as in captions=.txt or "
                    "captions=metadata.jsonl."
                )
        present = {self._key(self._root, image) for image in self._images}
        inside = self._key(self._root, "").rstrip("/") + "/"
        # A table above `root` also lists the other splits.
        stray = [
            k for k in known if k not in present and (k.startswith(inside) or not self._choice)
        ]
        strays = stray and (
            f"{len(stray)} caption(s) are for no image in {self._root!r}, such as that of "
            f"{stray[0]!r} in {known[stray[0]][1]}. A file_name is a path from its table's folder, "
            "with the suffix."
        )
        lacking = [image for image, key in zip(images, keys, strict=True) if key not in known]
        if lacking and (complete or len(lacking) == len(images)):
            raise UsageError(
                f"{len(lacking)} of {len(images)} images in {self._root!r} have no caption, such "
                f"as {lacking[0]!r}. {strays + ' ' if strays else ''}Give each one, or leave them "
                "out with captions=true and on_error=skip."
            )
        captions = [known[key][0] if key in known else None for key in keys]
        for doubt in filter(None, [strays, *self._doubts(images, captions)]):
            warn(str(doubt))
        return captions

    def _doubts(self, images: Sequence[str], captions: list[str | None]) -> Iterator[str]:
        if empty := captions.count(""):
            yield (
                f"{empty} image(s) in {self._root!r}, such as {images[captions.index('')]!r}, have "
                "an empty caption, and are served with it."
            )
        repeats = {found[0]: int(found[1]) for path in images if (found := _REPEATS.match(path))}
        if self._sidecars and len(set(repeats.values())) > 1:
            yield (
                f"Folders such as {max(repeats, key=repeats.__getitem__)!r} in {self._root!r} are "
                "named with repeat counts, but each image comes once an epoch. To weight them, "
                "serve each as a source of producer=mix."
            )

    def _beside(self, images: Sequence[str]) -> _Found:
        for image in images:
            for name in self._sidecars.get(image, ()):
                path = os.path.join(self._root, name)
                text = read_text(Path(path)).strip()
                if not self._choice and _BOX.match(text):
                    raise UsageError(
                        f"{path!r} holds rows of numbers, like a detector's boxes. If those are "
                        f"the captions, set captions={os.path.splitext(name)[1]}."
                    )
                yield self._key(self._root, image), text, repr(path)

    def _from_table(self, table: str, warn: Warn) -> _Found:
        path, folder = Path(table), os.path.dirname(table)
        content = functools.cache(lambda: read_text(path))
        wanted = [self._field] if self._field else _CAPTION_COLUMNS
        place = repr(table)
        try:
            rows = read_rows(path, lambda: io.StringIO(content()), _FILE_COLUMNS, wanted, warn)
            for where, row in rows:
                place = f"{table!r}, {where},"
                name, text = _file_name(row), _caption(row, wanted)
                if text is not None:
                    yield self._key(folder, name), tidy(text).strip(), place[:-1]
                place = repr(table)
        except UsageError:
            raise
        except ValueError as error:
            problem = str(error).partition(", or name the file .txt")[0]
            raise UsageError(f"{place} {problem}.") from None

    @staticmethod
    def _key(folder: str, name: str) -> str:
        """One spelling of a path, whether a table from any system or the file system gave it."""
        path = readable(os.path.normpath(os.path.join(folder, name.replace("\\", "/"))))
        return path if path.isascii() else tidy(path)

    def _none_found(self) -> str:
        if self._choice and _is_suffix(self._choice):
            return f"No image in {self._root!r} has a {self._choice} file beside it."
        lack = f"is no {self._choice}" if self._choice else "are no captions"
        above = (os.path.join(os.path.dirname(self._root), name) for name in _TABLES)
        table = next(filter(os.path.isfile, above), "path/to/table.csv")
        return (
            f"There {lack} in {self._root!r}. Add a metadata.jsonl or metadata.csv with "
            f"file_name and {self._field or 'text, or a .txt file beside each image'}. For a table "
            f"elsewhere, set captions={table!r}."
        )


def _is_suffix(choice: str) -> bool:
    return re.fullmatch(r"\.\w+", choice) is not None


def _file_name(row: Any) -> str:
    record = to_record("", row, _FILE_COLUMNS)
    if record.problem or not (name := (record.text or "").strip()):
        raise ValueError(record.problem or "has no file_name")
    return name


def _caption(row: Any, columns: Sequence[str]) -> str | None:
    """The row's text. Where it has several of `columns`, they must agree."""
    if not isinstance(row, dict):
        raise ValueError(f"has {row!r:.60} where a record with a file_name should be")
    names = {str(key).strip().lower() for key in row}
    present = [name for name in columns if name.strip().lower() in names]
    records = [to_record("", row, [name]) for name in present or columns[:1]]
    fix = "Set caption_field to the one that holds the captions"
    for record in records:
        if record.problem:
            raise ValueError(f"{record.problem}. {fix}" if record.wrong_field else record.problem)
    if len({record.text for record in records}) > 1:
        raise ValueError(f"has different texts under {present}. {fix}")
    return records[0].text
