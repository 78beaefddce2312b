"""Works out from a table's first lines how it is laid out. Nothing here reads a file.

A header is believed only where a row could not pass for it: a sentence may hold any separator, and
any word that also names a column.
"""

from __future__ import annotations

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ._columns import NAMING, WORDING, is_audio_file, is_time, plain
from ._options import Reading

_SEPARATORS = "\t;|,"
_MOST_TITLE_LINES = 50
_COLUMN_NAME = re.compile(r"[^\W\d][\w ./()\[\]-]{0,40}")
has_digit = re.compile(r"\d").search


class Layout(NamedTuple):
    separator: str
    start: int
    """The index of the first line that holds data."""
    header: list[str] | None
    is_quoted: bool = False
    """Its header has quotes, or, without one, all texts of its first row."""


class _HeaderGuess(NamedTuple):
    merit: tuple[int, bool]
    """How many of its names are known, and whether it has several. Of equals, the first wins."""
    layout: Layout


def find_layout(lines: Sequence[str], is_named_table: bool, reading: Reading) -> Layout | None:
    """None for lines of an id, a space and a text. `is_named_table`: the name ends like .csv."""
    is_table = is_named_table or reading.delimiter not in (None, " ")
    separator = reading.delimiter or _separator_of(lines, is_table)
    if reading.columns:
        spaces = "\t" if all("\t" in line for line in lines if line.strip()) else " "
        is_pairs = not separator and len(reading.columns) == 2
        return None if is_pairs else Layout(separator or spaces, 0, list(reading.columns))
    headers = [
        header
        for candidate in reading.delimiter or _SEPARATORS
        for header in _headers(lines, candidate, is_table, reading.on)
        if len(header.layout.header or ()) > 1 or (is_table and separator in (None, candidate))
    ]
    if headers:
        return max(headers, key=lambda header: header.merit).layout
    if separator in (None, " "):
        return None
    rows = _rows(lines, separator)
    first = _below_title(rows)
    if is_table and rows and _are_names(rows[first]):
        return Layout(separator, first + 1, rows[first], '"' in lines[first])
    texts = [cell for cell in lines[first].split(separator) if re.search(r"[^\d.\s-]", cell)]
    is_quoted = len(texts) > 1 and all(re.fullmatch('".*"', cell) for cell in texts)
    return Layout(separator, first, None, is_quoted)


def _rows(lines: Sequence[str], separator: str) -> dict[int, list[str]]:
    """The cells of each line that has any, by its index."""
    rows = {}
    for index, line in enumerate(lines):
        cells = line.split(None if separator == " " else separator)
        if '"' in line:
            with contextlib.suppress(csv.Error):
                (cells,) = csv.reader(
                    [line], delimiter=separator, skipinitialspace=True, strict=True
                )
        if any(cells := [cell.strip() for cell in cells]):
            rows[index] = cells
    return rows


def usual_width(rows: Iterable[Sequence[str]]) -> int:
    """Where two are as common, the rows with more cells have a separator in their text."""
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(widths, key=lambda width: (widths[width], -width), default=1)


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def differ_in_digits(one: str, other: str) -> bool:
    """As the ids of two rows do."""
    return one != other and re.sub(r"\d+", "0", one) == re.sub(r"\d+", "0", other)


def _separator_of(lines: Sequence[str], is_table: bool) -> str | None:
    """The one that most lines hold, going by their data alone."""
    merits = {}
    for separator in _SEPARATORS:
        all_rows = _rows(lines, separator).values()
        rows = [cells for cells in all_rows if len(cells) > 1]
        width = usual_width(rows)
        if not is_table:  # In a line of an id and a text, a separator must end the id.
            rows = [cells for cells in rows if _may_be_id(cells[0], separator, width)]
        if rows and 2 * len(rows) >= len(all_rows) + (not is_table):
            rests = [line.partition(separator)[2] for line in lines if separator in line]
            merits[separator] = (
                any(is_audio_file(cell) for cells in rows for cell in cells),
                # In a sentence, a space follows it.
                separator == "\t" or not all(rest.startswith(" ") for rest in rests),
                sum(len(cells) == width for cells in rows),
                separator == "\t",
                sum(map(len, rests)),  # It comes early, where the id ends.
            )
    return max(merits, key=merits.__getitem__, default=None)


def _may_be_id(cell: str, separator: str, width: int) -> bool:
    return width > 2 if separator == "\t" else len(cell.split()) == 1 or is_audio_file(cell)


def _headers(
    lines: Sequence[str], separator: str, is_table: bool, on: str | None
) -> Iterator[_HeaderGuess]:
    """The lines that may be the header, if this is the separator."""
    rows = _rows(lines, separator)
    all_cells = list(rows.values())
    for place, index in enumerate(list(rows)[:_MOST_TITLE_LINES]):
        cells, above, below = all_cells[place], all_cells[:place], all_cells[place + 1 :]
        known = {plain(cell) for cell in cells if _is_known(cell, on)}
        if not known:
            continue
        rows_above = [row for row in above if len(row) == len(cells) and _filled(row) > 1]
        if _is_row(cells, rows_above, below[:1]):
            continue
        names_clips = any(_is_naming(name, on) for name in known)
        heads_files = (
            not rows_above
            and _filled(cells) > 1
            and any(is_audio_file(cell) for row in below[:1] for cell in row)
        )
        is_certain = heads_files or (names_clips and len(known) > 1)
        is_likely = not rows_above and (names_clips or _filled(cells) > 1)
        if is_table:
            may_be_id = len(known) == 1 and has_digit(cells[0]) and cells[0] != on
            is_header = is_certain or (is_likely and not may_be_id)
        else:  # It might as well be an id, a space and a text.
            is_even = 2 * sum(len(row) == len(cells) for row in below) >= len(below)
            starts_with_name = _is_known(cells[0], on) or (is_certain and " " not in cells[0])
            is_header = is_even and starts_with_name and (is_certain or is_likely)
        if is_header:
            layout = Layout(separator, index + 1, cells, '"' in lines[index])
            yield _HeaderGuess((len(known), _filled(cells) > 1), layout)


def _is_row(cells: list[str], above: list[list[str]], below: list[list[str]]) -> bool:
    """Whether a line is data, whatever words it holds, or stands below data."""
    return (
        any("\t" in cell or is_audio_file(cell) for row in (cells, *above) for cell in row)
        or bool(re.search(r"^[\d.,]+$|[|;]", cells[0]))
        or any(differ_in_digits(cells[0], row[0]) for row in (*above, *below))
        or (len(above) > 1 and differ_in_digits(above[-1][0], above[-2][0]))
    )


def _is_naming(cell: str, on: str | None) -> bool:
    return plain(cell) in NAMING or plain(cell) == plain(on or "")


def _is_known(cell: str, on: str | None) -> bool:
    """Neither the sentence "Stop." nor the spelling "s t o p" is the name of a column."""
    name = plain(cell)
    if not name or (cell != on and re.search(r"[.!?]$|^\w \w( \w)*$", cell)):
        return False
    return name in WORDING or is_time(name) or _is_naming(cell, on)


def _below_title(rows: dict[int, list[str]]) -> int:
    """The index of the first row. A title has one cell, though a spreadsheet pads it."""
    top = list(rows.items())[:_MOST_TITLE_LINES]
    for (index, cells), (_, following) in zip(top, [*top[1:], (0, [""])], strict=True):
        if (
            _filled(cells) > 1
            or is_audio_file(cells[0])
            or differ_in_digits(cells[0], following[0])
        ):
            return index
    return min(rows, default=0)


def _are_names(cells: list[str]) -> bool:
    """A header with no name that we know. To take a row for one ends in an error, not a loss."""
    names = [cell for cell in cells if cell]
    return not has_digit(names[0]) and all(
        _COLUMN_NAME.fullmatch(name) and not name.endswith(".") and not is_audio_file(name)
        for name in names
    )


def name_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """For a table without a header: `id`, `text`, and `column3` and the like by position."""
    width = usual_width(rows)
    cells = [[row[n] for row in rows if n < len(row)] for n in range(width)]
    key = next((n for n in range(width) if is_audio_file(cells[n][0])), 0)
    others = [n for n in range(width) if n != key]
    worded = (n for n in others if any(re.search(r"[^\W\d]", cell) for cell in cells[n]))
    spaced = (n for n in others if any(" " in cell for cell in cells[n]))
    text = next(spaced, next(worded, others[0] if others else None))
    return ["id" if n == key else "text" if n == text else f"column{n + 1}" for n in range(width)]
