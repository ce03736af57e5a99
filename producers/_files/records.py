"""The rows of a structured file, and their texts, for prompts, captions and corpora alike."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gensocket.kit import require
from gensocket.producers._files.tables import LABEL_NAMES, looks_like_table, read_table
from gensocket.producers._files.text import NOT_DECODED, Lines, WrongField, suffix_of, without_nul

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
REFUSED = {suffix: what for what, suffixes in _REFUSED.items() for suffix in suffixes.split()}
_SPACE = re.compile(r"\s*")

Rows = Iterator[tuple[str, Any]]
"""Each row's place, such as 'line 3', and what it holds or else a `ValueError`."""


def read_rows(
    path: Path, lines: Lines, fields: Sequence[str], more: Sequence[str] = LABEL_NAMES
) -> Rows | None:
    """None for plain text. One of `fields` marks a header; only they and `more` need be read."""
    suffix, wanted = suffix_of(path), [_key(field) for field in fields]
    if what := REFUSED.get(suffix):
        raise ValueError(f"is {what}")
    if suffix in _COLUMNS:
        return _columns(path, wanted, [_key(name) for name in more])
    if suffix in STRUCTURED:
        return read_table(lines, wanted) if suffix in _TABLES else _json(lines, fields, suffix)
    # Records are often saved as .txt, or with no suffix. Only clear cases count.
    head = [line[:10_000] for line in itertools.islice(filter(str.strip, lines()), 5)]
    if looks_like_table(head, wanted):
        return read_table(lines, wanted)
    if re.match(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"', "".join(head)):
        with contextlib.suppress(ValueError, StopIteration):
            rows = _json(lines, fields, suffix)
            first, second = next(rows)[1], next(rows, None)
            if isinstance(second[1], dict | str) if second else text_of(first, fields):
                return _json(lines, fields, suffix)
    return None


def find(row: Any, names: Sequence[str]) -> str | None:
    """The row's key for the first of `names` that it has, in any letter case."""
    for name in names if isinstance(row, dict) else ():
        if name in row:
            return name
        for key in row:
            if _key(key) == _key(name):
                return key
    return None


def text_of(row: Any, fields: Sequence[str]) -> str | None:
    """A row's text, under the first of `fields` that it has. None if that is null."""
    if isinstance(row, ValueError):
        raise row
    text = row if (key := find(row, fields)) is None else row[key]
    if is_null(text):
        return None
    if not isinstance(text, str):
        misfit = f"has {text!r:.60} where a text should be"
        if not isinstance(row, dict):
            raise ValueError(misfit)
        lack = misfit if key else f"has no field {fields[0]!r}"
        raise WrongField(f"{lack}; its keys are {list(row)!r:.4000}")
    try:
        text.encode()
    except UnicodeEncodeError as error:  # `surrogateescape` spells a bad byte from U+DC80 up.
        is_byte = text[error.start] >= "\udc80"
        raise ValueError(NOT_DECODED if is_byte else "has half of a surrogate pair") from None
    return without_nul(text)


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # As in pandas.


def _key(name: object) -> str:
    return str(name).strip().lower()


def _parse(line: str) -> Any:
    try:
        return json.loads(without_nul(line).strip())
    except (ValueError, RecursionError) as error:
        return ValueError(f"is not one JSON value ({getattr(error, 'msg', error)})")


def _json(lines: Lines, fields: Sequence[str], suffix: str) -> Rows:
    """JSON Lines are streamed. Either form of JSON turns up under the other's name."""
    head = [line.strip() for line in itertools.islice(filter(str.strip, lines()), 2)]
    if isinstance(first := _parse(head[0]) if head else None, ValueError):
        is_whole = suffix not in JSON_LINES or bool(re.match(r'\{$|\[\s*($|[{"])', head[0]))
    else:
        is_whole = len(head) == 1 and _unwrap(first, fields) != [first]
    if not is_whole:
        return ((f"line {n}", _parse(line)) for n, line in enumerate(lines(), 1) if line.strip())
    rows = (row for value in _values("".join(lines())) for row in _unwrap(value, fields))
    return ((f"record {n}", row) for n, row in enumerate(rows, 1))


def _values(text: str) -> Iterator[Any]:
    """One JSON value, or several in a row as `jq` prints them."""
    decoder, at = json.JSONDecoder(), 0
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not valid JSON ({error})") from None
        yield value


def _unwrap(value: Any, fields: Sequence[str]) -> list[Any]:
    """The records that a JSON value holds, or itself if it is one."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if (key := find(value, fields)) is not None:
        texts, labels = value[key], find(value, LABEL_NAMES)
        if isinstance(texts, dict) and all(map(str.isdecimal, texts)):  # pandas' default form.
            columns = {name: one for name, one in value.items() if isinstance(one, dict)}
            return [{name: one.get(row) for name, one in columns.items()} for row in texts]
        if not isinstance(texts, list) or any(_is_message(item, fields) for item in texts):
            return [value]
        if labels is None or any(isinstance(item, dict) for item in texts):
            return texts
        if not isinstance(value[labels], list) or len(value[labels]) != len(texts):
            raise ValueError(f"has not one item in {labels!r} for each in {key!r}")
        return [{key: a, labels: b} for a, b in zip(texts, value[labels], strict=True)]
    if value and all(find(item, fields) for item in value.values()):  # Records by their ids.
        return list(value.values())
    lists = [k for k, v in value.items() if isinstance(v, list) and any(find(x, fields) for x in v)]
    if len(lists) > 1:
        raise ValueError(f"has records under each of {lists}. Save the one that you mean")
    return value[lists[0]] if lists else [value]


def _is_message(item: Any, fields: Sequence[str]) -> bool:
    """A turn of a chat, which is part of a record."""
    return isinstance(item, dict) and "role" in item and not find(item, fields)


def _columns(path: Path, wanted: Sequence[str], more: Sequence[str]) -> Rows:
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
        raise WrongField(f"has no {wanted[0]!r} column; its columns are {names!r:.4000}")
    return [name for name in names if _key(name) in (*wanted, *more)]
