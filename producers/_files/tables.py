"""Rows of a CSV or TSV file, whether a program wrote it or a person typed it."""

import csv
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

Lines = Callable[[], Iterator[str]]
"""Reads a file from its start. A table takes several passes, and may not fit in memory."""
Warn = Callable[[str], None]
_Rows = Iterator[tuple[int, list[str]]]

LABEL_NAMES = ("label", "labels", "class")
_ONE_COLUMN = "\x1f"  # As the delimiter: commas and semicolons then belong to the text.
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class WrongField(ValueError):
    """The file may be sound, with its texts under another column or key."""


@dataclass
class _Header:
    line: int
    delimiter: str
    names: list[str]
    is_tight: bool
    """No space follows a delimiter, as one does in a list of tags."""

    @property
    def filled(self) -> list[str]:
        return [name for name in self.names if name]


def read_table(
    name: str, lines: Lines, wanted: Collection[str], warn: Warn
) -> Iterator[tuple[int, dict[str, str] | ValueError]]:
    """Each row's last line, and its cells by lower-case column name or else what is wrong."""
    csv.field_size_limit(2**31 - 1)  # A cell may hold a book.
    if not any(map(str.strip, lines())):
        return
    header = _find_header(list(itertools.islice(lines(), 20)), wanted)
    rows, names = _choose_quoting(lines, header), header.names
    for (line, cells), following in itertools.pairwise(itertools.chain(rows(), [(0, [])])):
        if any(cells[len(names) :]):
            fix = f"Put double quotes around a text that holds {header.delimiter!r}"
            yield line, ValueError(f"has more cells than the header. {fix}")
        elif not following[0] and _is_total(cells, rows):
            warn(f"{name}, line {line}, holds totals, and is not read.")
        else:  # Reversed, so that the first of two columns with one name counts.
            yield line, dict(reversed(list(itertools.zip_longest(names, cells, fillvalue=""))))


def looks_like_table(head: list[str], wanted: Collection[str]) -> bool:
    """Whether these first lines are a table beyond doubt, whatever the file is called."""
    header = _as_header(1, head[0], wanted) if len(head) > 1 else None
    if header is None or len(header.filled) < 2 or not header.is_tight:
        return False
    if header.delimiter == "\t":
        return "\t" in head[1]
    starts = (line[:10_000] for line in head[:5])
    rows = list(csv.reader(starts, delimiter=header.delimiter))
    return not _may_be_data(header, wanted) and all(len(row) == len(rows[0]) for row in rows)


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in cells]


def _as_header(number: int, line: str, wanted: Collection[str]) -> _Header | None:
    for delimiter in ",;\t|":
        names = _split(line, delimiter)
        if any(name in wanted for name in names):
            is_tight = f"{delimiter} " not in line
            return _Header(number, delimiter if len(names) > 1 else _ONE_COLUMN, names, is_tight)
    return None


def _may_be_data(header: _Header, wanted: Collection[str]) -> bool:
    """'bottle, label, text' may be a prompt; 'text,label' and 'id,prompt' are headers."""
    known = all(name in wanted or name in (*LABEL_NAMES, "id") for name in header.filled)
    return not (
        (known and len(header.filled) > 1) or (header.is_tight and "prompt" in header.names)
    )


def _find_header(head: list[str], wanted: Collection[str]) -> _Header:
    """The first line that names a wanted column, unless that is a title such as 'Prompts'."""

    def rows_between(start: int, header: _Header) -> int:
        """How many lines from `start` to the header are as full as it is."""
        lines = (line for line in head[start : header.line - 1] if not line.startswith("#"))
        counts = (sum(map(bool, _split(line, header.delimiter))) for line in lines)
        return sum(count >= len(header.filled) for count in counts)

    found = [one for n, line in enumerate(head, 1) if (one := _as_header(n, line, wanted))]
    if not found or (
        _may_be_data(found[0], wanted)
        and rows_between(0, found[0]) > (len(found[0].filled) == 1)  # One may be a title.
    ):
        start = next((line.strip() for line in head if line.strip()), "")
        start = start if len(start) <= 2000 else f"{start[:2000]}..."
        raise WrongField(
            f"has no header row with a {next(iter(wanted))!r} column; it starts with {start!r}. "
            "If it has no header, add one, or name the file .txt if it is plain text"
        )
    first = found[0]
    if len(found) == 1 or rows_between(first.line, second := found[1]):
        return first
    if len(first.filled) > 1:
        gains_labels = any(n in second.names and n not in first.names for n in LABEL_NAMES)
        return second if gains_labels and not _may_be_data(second, wanted) else first
    stands_apart = not head[second.line - 2].strip(",;| \t\n")
    titled = first.filled == ["prompts"] and (
        "prompt" in second.names or (len(second.filled) > 1 and (second.is_tight or stands_apart))
    )
    return second if titled or not _may_be_data(second, wanted) else first


def _choose_quoting(lines: Lines, header: _Header) -> Callable[[], _Rows]:
    """Quotes enclose cells if the whole file can be read so. Otherwise they may be plain text."""
    delimiter, width = header.delimiter, len(header.names)
    space_after_quote = re.compile(rf'" +(?={re.escape(delimiter)}|$)')

    def body() -> Iterator[str]:
        return itertools.islice(lines(), header.line, None)

    def rows(source: Iterator[str], quotechar: str | None = '"') -> _Rows:
        reader = csv.reader(
            source, delimiter=delimiter, quotechar=quotechar, skipinitialspace=True, strict=True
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

    def quoted() -> _Rows:
        return rows(body())

    def spaced() -> _Rows:
        return rows(space_after_quote.sub('"', line) for line in body())

    def plain() -> _Rows:
        return rows(body(), None)

    def is_plain(cells: list[str]) -> bool:
        if any(_QUOTED.fullmatch(one) and (delimiter != "\t" or '""' in one) for one in cells):
            return False
        paired = all(cell.count('"') % 2 == 0 for cell in cells)
        return paired or (delimiter == "\t" and len(cells) == width)

    for reading in (quoted, spaced):
        try:
            # Two stray quotes in a plain TSV would make one cell of all the rows between them.
            swallows = sum("\t" in one and "\n" in one for _, cells in reading() for one in cells)
        except ValueError:
            continue
        if swallows and delimiter == "\t" and all(len(cells) == width for _, cells in plain()):
            return plain
        return reading
    return plain if all(is_plain(cells) for _, cells in plain()) else spaced


def _is_total(last: list[str], rows: Callable[[], _Rows]) -> bool:
    """Whether the last row says 'Total', and has the sum of a column."""
    if not any(cell.lower().rstrip(":") in ("total", "totals", "sum") for cell in last):
        return False
    for at, cell in enumerate(last):
        if _NUMBER.fullmatch(cell):
            column = (one for _, cells in rows() for one in cells[at : at + 1])
            numbers = [float(one) for one in column if _NUMBER.fullmatch(one)]
            if len(numbers) > 2 and math.isclose(sum(numbers[:-1]), numbers[-1]):
                return True
    return False
