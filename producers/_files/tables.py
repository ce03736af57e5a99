"""Rows of a CSV or TSV file, whether a program wrote it or a person typed it."""

import contextlib
import csv
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

from gensocket.producers._files.text import Lines, WrongField

_Rows = Iterator[tuple[int, list[str]]]

LABEL_NAMES = ("label", "labels", "class")
_ONE_COLUMN = "\x1f"  # As the delimiter: commas and semicolons then belong to the text.
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    is_sure: bool
    """'bottle, label, text' may be a prompt; 'text,label' and 'seed,prompt' are headers."""


def read_table(
    lines: Lines, wanted: Collection[str]
) -> Iterator[tuple[str, dict[str, str] | ValueError]]:
    """Each row's place, and its cells by lower-case column name or else what is wrong."""
    csv.field_size_limit(2**31 - 1)  # A cell may hold a book.
    if not any(map(str.strip, lines())):
        return
    header = _find_header(list(itertools.islice(lines(), 20)), wanted)
    rows, names = _choose_quoting(lines, header), header.names
    for (line, cells), (_, following) in itertools.pairwise(itertools.chain(rows(), [(0, [])])):
        if any(cells[len(names) :]):
            fix = f"Put double quotes around a text that holds {header.delimiter!r}"
            yield f"line {line}", ValueError(f"has more cells than the header. {fix}")
        elif following or not _is_total(cells, rows):
            pairs = list(itertools.zip_longest(names, cells, fillvalue=""))
            yield f"line {line}", dict(reversed(pairs))  # The first column of a name counts.


def looks_like_table(head: list[str], wanted: Collection[str]) -> bool:
    """Whether these first lines are a table beyond doubt, whatever the file is called."""
    if len(head) < 2 or not (header := _as_header(1, head[0], wanted)):
        return False
    if header.delimiter == "\t":
        return "\t" in head[1]
    rows = csv.reader((line[:10_000] for line in head[:5]), delimiter=header.delimiter)
    return header.is_sure and all(len(row) == len(header.names) > 1 for row in rows)


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in cells]


def _as_header(number: int, line: str, wanted: Collection[str]) -> _Header | None:
    for delimiter in ",;\t|":
        if set(names := _split(line, delimiter)) & set(wanted):
            known = len(names) > 1 and set(names) <= {*wanted, *LABEL_NAMES, "id", ""}
            is_sure = known or ("prompt" in names and f"{delimiter} " not in line)
            return _Header(number, delimiter if len(names) > 1 else _ONE_COLUMN, names, is_sure)
    return None


def _find_header(head: list[str], wanted: Collection[str]) -> _Header:
    """The line that names a wanted column, below any title, which may be 'Prompts'."""

    def tops_the_table(header: _Header) -> bool:
        width = sum(map(bool, header.names))
        above = (_split(x, header.delimiter) for x in head[: header.line - 1] if x[0] != "#")
        return sum(sum(map(bool, cells)) >= width for cells in above) <= (width == 1)

    found = [one for n, line in enumerate(head, 1) if (one := _as_header(n, line, wanted))]
    if len(found) > 1 and tops_the_table(found[1]):
        is_titled = [name for name in found[0].names if name] == ["prompts"]
        if found[1].is_sure or (is_titled and ", " not in head[found[1].line - 1]):
            return found[1]
    if found and (found[0].is_sure or tops_the_table(found[0])):
        return found[0]
    name, start = next(iter(wanted)), next(filter(None, map(str.strip, head)), "")
    raise WrongField(f"has no header row with a {name!r} column; it starts with {start!r:.2000}")


def _rows(lines: Lines, header: _Header, quote: str | None, spaced: bool = False) -> _Rows:
    """The rows below the header. `spaced` allows spaces after a closing quote."""
    body: Iterator[str] = itertools.islice(lines(), header.line, None)
    if spaced:
        body = map(partial(re.sub, rf'" +(?={re.escape(header.delimiter)}|$)', '"'), body)
    reader = csv.reader(
        body, delimiter=header.delimiter, quotechar=quote, skipinitialspace=True, strict=True
    )
    line = header.line
    try:
        for row in reader:
            line, cells = header.line + reader.line_num, [cell.strip() for cell in row]
            # Joined files repeat the header, and a pasted one ends with a Markdown fence.
            if any(cells) and cells != ["```"] and list(map(str.lower, cells)) != header.names:
                yield line, cells
    except csv.Error:
        raise ValueError(
            f"has unpaired double quotes in the row from line {line + 1}. "
            'Enclose that cell in quotes, and write each quote inside it as ""'
        ) from None


def _choose_quoting(lines: Lines, header: _Header) -> Callable[[], _Rows]:
    """Quotes enclose cells if the whole file can be read so. Otherwise they may be plain text."""
    is_tsv, plain = header.delimiter == "\t", partial(_rows, lines, header, None)

    def is_plain(cells: list[str]) -> bool:
        if any(_QUOTED.fullmatch(cell) and (not is_tsv or '""' in cell) for cell in cells):
            return False
        paired = all(cell.count('"') % 2 == 0 for cell in cells)
        return paired or (is_tsv and len(cells) == len(header.names))

    for spaced in (False, True):
        quoted = partial(_rows, lines, header, '"', spaced)
        with contextlib.suppress(ValueError):
            # Two stray quotes in a plain TSV would make one cell of all the rows between them.
            if not sum(is_tsv and "\t" in x and "\n" in x for _, cells in quoted() for x in cells):
                return quoted
            break
    return plain if all(is_plain(cells) for _, cells in plain()) else quoted


def _is_total(last: list[str], rows: Callable[[], _Rows]) -> bool:
    """Whether the last row says 'Total', and has the sum of a column."""

    def is_sum(at: int) -> bool:
        column = (cell for _, cells in rows() for cell in cells[at : at + 1])
        *parts, total = map(float, filter(_NUMBER.fullmatch, column))
        return len(parts) > 1 and math.isclose(sum(parts), total)

    says_so = any(cell.lower().rstrip(":") in ("total", "totals", "sum") for cell in last)
    return says_so and any(is_sum(at) for at, cell in enumerate(last) if _NUMBER.fullmatch(cell))
