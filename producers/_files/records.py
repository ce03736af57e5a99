"""Texts and their labels from a structured file, for prompts and corpora alike.

A `ValueError` here is worded to follow the name of the file or the record: "has no ...".
"""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gensocket.kit import require
from gensocket.producers._files.tables import (
    LABEL_NAMES,
    Lines,
    Warn,
    WrongField,
    looks_like_table,
    read_table,
)
from gensocket.producers._files.text import suffix_of

JSON_LINES = frozenset({".jsonl", ".ndjson"})
_TABLES = frozenset({".csv", ".tsv", ".tab"})
_COLUMNS = frozenset({".parquet", ".arrow", ".feather"})
STRUCTURED = JSON_LINES | _TABLES | _COLUMNS | {".json"}
_REFUSED = {
    "a spreadsheet. Save it as CSV": ".xlsx .xlsm .xls .ods .numbers",
    "a formatted document. Save it as plain text": ".docx .doc .odt .rtf .pdf .epub",
    "an archive. Unpack it": ".zip .tar .tgz .7z .rar",
    "binary data. Export it as JSON Lines": ".pkl .pickle .pt .npy .npz .h5 .db .sqlite .avro",
    "markup. Export its texts as JSON Lines, or name it .txt if the markup is meant too": (
        ".yaml .yml .toml .xml .html .htm .ipynb .json5 .jsonc"
    ),
}
_MOST_NAMES = 200
_SPACE = re.compile(r"\s*")
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # As `surrogateescape` spells one.

_Values = Iterator[tuple[str, Any]]


class Record(NamedTuple):
    where: str
    """Such as 'line 3' or 'record 3'."""
    text: str | None = None
    """None if it is null."""
    label: Any = None
    """None if the record has no such key, and '' if it is null."""
    problem: str | None = None
    """Why this record, though not the whole file, cannot be read."""
    wrong_field: bool = False
    """Another field might not have the problem."""


def read_records(
    path: Path, lines: Lines, fields: Sequence[str], warn: Warn
) -> Iterator[Record] | None:
    """The file's records, with the first of `fields` as the text, or None for plain text."""
    suffix = suffix_of(path)
    for what, suffixes in _REFUSED.items():
        if suffix in suffixes.split():
            raise ValueError(f"is {what}")
    if suffix not in STRUCTURED and not (suffix := _suffix_by_content(path, lines, fields, warn)):
        return None
    rows = read_rows(path, lines, fields, LABEL_NAMES, warn, suffix)
    return (to_record(where, row, fields) for where, row in rows)


def read_rows(
    path: Path, lines: Lines, fields: Sequence[str], more: Sequence[str], warn: Warn, kind: str = ""
) -> _Values:
    """Each row's place, and what it holds or else a `ValueError`. `kind` replaces the suffix.

    One of `fields` marks the header. Columns other than those and `more` may be left out.
    """
    suffix, wanted = kind or suffix_of(path), [_key(field) for field in fields]
    if suffix in _COLUMNS:
        return _columns(path, wanted, [_key(name) for name in more])
    if suffix in _TABLES:
        return ((f"line {n}", row) for n, row in read_table(str(path), lines, wanted, warn))
    return _json(lines, fields, suffix in JSON_LINES)


def undecodable(text: str) -> str | None:
    """What is wrong with text that was decoded with `surrogateescape`, if anything."""
    if not text.isascii() and _BAD_BYTE.search(text):
        return "has a byte that is not in the encoding. If it is from Windows, try encoding=cp1252"
    return "holds NUL characters. If it is text, try encoding=utf-16-le" if "\0" in text else None


def _suffix_by_content(path: Path, lines: Lines, fields: Sequence[str], warn: Warn) -> str:
    """Records are often saved as .txt, or with no suffix. Only clear cases count."""
    head = list(itertools.islice(filter(str.strip, lines()), 20))
    if looks_like_table(head, [_key(field) for field in fields]):
        warn(f"{path} starts with a header row, so it is read as a table.")
        return ".csv"
    if re.match(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"', "".join(line[:99] for line in head)):
        with contextlib.suppress(ValueError):
            first = list(itertools.islice(_json(lines, fields, False), 2))
            if first and not any(isinstance(value, ValueError) for _, value in first):
                if to_record(*first[0], fields).problem is None:
                    warn(f"{path} holds JSON records, so it is read as JSON.")
                    return ".json"
                warn(f"{path} holds JSON with no {fields[0]!r} key, and is read as text.")
    return ""


def _key(name: object) -> str:
    return str(name).strip().lower()


def _names(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return f"{names[:_MOST_NAMES]} and {rest} more" if rest > 0 else str(names)


def _find(record: dict[str, Any], names: Sequence[str]) -> str | None:
    for name in names:
        if name in record:
            return name
        for key in record:
            if _key(key) == _key(name):
                return key
    return None


def to_record(where: str, value: Any, fields: Sequence[str]) -> Record:
    """A row's text, under the first of `fields` that it has."""
    if isinstance(value, ValueError):
        return Record(where, problem=str(value))
    text, label = value, None
    if isinstance(value, dict):
        if (key := _find(value, fields)) is None:
            lack = f"has no field {fields[0]!r}; its keys are {_names(list(value))}"
            return Record(where, problem=lack, wrong_field=True)
        text = value[key]
        if (key := _find(value, LABEL_NAMES)) is not None:
            label = "" if _is_null(value[key]) else value[key]
    if _is_null(text):
        return Record(where, None, label)
    if not isinstance(text, str):
        keys = f"; its keys are {_names(list(value))}" if isinstance(value, dict) else ""
        misfit = f"has {text!r:.60} where a text should be{keys}"
        return Record(where, problem=misfit, wrong_field=bool(keys))
    if "\0" in text:
        return Record(where, problem="has a NUL character in its text")
    if problem := undecodable(text):
        return Record(where, problem=problem)
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON can spell one, and tokenizers refuse it.
        return Record(where, problem="has half of a surrogate pair")
    return Record(where, text, label)


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # As in pandas.


def _parse(line: str) -> Any:
    if problem := undecodable(line):
        return ValueError(problem)
    try:
        return json.loads(line.strip())
    except (ValueError, RecursionError) as error:
        return ValueError(f"is not one JSON value ({getattr(error, 'msg', error)})")


def _json(lines: Lines, fields: Sequence[str], named_lines: bool) -> _Values:
    """JSON Lines are streamed. Either form of JSON turns up under the other's name."""
    head = [line.strip() for line in itertools.islice(filter(str.strip, lines()), 2)]
    if not head:
        return
    parses = not isinstance(_parse(head[0]), ValueError)
    spans_lines = not parses and (not named_lines or re.match(r'\{$|\[\s*($|[{"])', head[0]))
    if spans_lines or (parses and len(head) == 1):
        yield from _whole_json("".join(lines()), fields)
    else:
        yield from ((f"line {n}", _parse(one)) for n, one in enumerate(lines(), 1) if one.strip())


def _whole_json(text: str, fields: Sequence[str]) -> _Values:
    """One JSON value, or several in a row as `jq` prints them."""
    decoder, at, line, count = json.JSONDecoder(), 0, 1, 0
    while (start := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ValueError(undecodable(text) or f"is not valid JSON ({error})") from None
        if (items := _unwrap(value, fields)) is None:
            yield f"line {line}", value
        else:
            yield from ((f"record {n}", item) for n, item in enumerate(items, count + 1))
            count += len(items)
        line += text.count("\n", start, at)


def _unwrap(value: Any, fields: Sequence[str]) -> list[Any] | None:
    """The records that a JSON value holds, or None if it is one itself."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None

    def holds_text(item: Any) -> bool:
        return isinstance(item, dict) and _find(item, fields) is not None

    if (key := _find(value, fields)) is not None:
        texts = value[key]
        if isinstance(texts, dict) and all(map(str.isdecimal, texts)):  # pandas' default form.
            columns = {name: one for name, one in value.items() if isinstance(one, dict)}
            return [{name: one.get(row) for name, one in columns.items()} for row in texts]
        if not isinstance(texts, list):
            return None
        if any(isinstance(item, dict) for item in texts):
            return texts
        if (labels := _find(value, LABEL_NAMES)) is None:
            return texts
        if not isinstance(value[labels], list) or len(value[labels]) != len(texts):
            raise ValueError(f"has not one item in {labels!r} for each in {key!r}")
        return [{key: a, labels: b} for a, b in zip(texts, value[labels], strict=True)]
    if value and all(map(holds_text, value.values())):  # Records by their ids.
        return list(value.values())
    lists = [k for k, one in value.items() if isinstance(one, list) and any(map(holds_text, one))]
    if len(lists) > 1:
        raise ValueError(f"has records under each of {lists}. Save the one that you mean")
    return value[lists[0]] if lists else None


def _columns(path: Path, wanted: Sequence[str], more: Sequence[str]) -> _Values:
    """Parquet or Arrow, a batch at a time."""
    arrow = require("pyarrow", "text")
    try:
        with arrow.memory_map(str(path)) as source:
            if suffix_of(path) == ".parquet":
                file = require("pyarrow.parquet", "text").ParquetFile(source)
                names = file.schema_arrow.names
                batches = file.iter_batches(1024, columns=_kept(names, wanted, more))
            elif source.read_at(6, 0) == b"ARROW1":
                file = arrow.ipc.open_file(source)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                batches = arrow.ipc.open_stream(source)
            kept = (batch.select(_kept(batch.schema.names, wanted, more)) for batch in batches)
            rows = (row for batch in kept for row in batch.to_pylist())
            yield from ((f"record {n}", row) for n, row in enumerate(rows, 1))
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"cannot be opened as {suffix_of(path)} ({error})") from None


def _kept(names: list[str], wanted: Sequence[str], more: Sequence[str]) -> list[str]:
    """Other columns may hold whole images."""
    if not any(_key(name) in wanted for name in names):
        raise WrongField(f"has no {wanted[0]!r} column; its columns are {_names(names)}")
    return [name for name in names if _key(name) in (*wanted, *more)]
