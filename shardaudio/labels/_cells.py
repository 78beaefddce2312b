"""Splits a table's lines into cells, and fits each row to the table's columns."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from .._wording import spell
from ..storage._redact import without_queries
from ._columns import is_audio_file
from ._text import at_line

Cells: TypeAlias = Iterator[tuple[int, list[str]]]
"""Each row's cells, with the number of its first line."""

_LINES_AHEAD = 1000
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')


def split_quoted(lines: Iterator[str], line: int, separator: str) -> Cells:
    reader = csv.reader(
        (text.rstrip(" ") + "\n" for text in lines),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
    )
    start = line
    try:
        for cells in reader:
            if line + reader.line_num > start + 1 and _swallows_rows(cells, separator):
                raise csv.Error("the quoted cell takes in the rows below it")
            yield start, cells
            start = line + reader.line_num
    except csv.Error as error:
        raise at_line(
            start,
            f"has a quote that does not close where its cell ends ({error}). Put that cell in "
            'quotes, and write each quote inside it as "".',
        ) from None


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Two stray quotes make one well-formed cell of all that lies between them."""
    further = (line for cell in cells for line in cell.split("\n")[1:] if separator in line)
    return any(is_audio_file(cell) for line in further for cell in line.split(separator))


def split_plain(lines: Iterator[str], line: int, separator: str) -> Cells:
    return ((number, text.split(separator)) for number, text in enumerate(lines, line))


def split_words(lines: Iterator[str], line: int, width: int) -> Cells:
    """At any run of spaces. The last column takes the rest of the line."""
    return ((number, text.split(None, width - 1)) for number, text in enumerate(lines, line))


def split_either(lines: Iterator[str], line: int, separator: str, width: int) -> Cells:
    """For tabs and bars, which some writers quote and most do not. The first quotes decide."""
    for number, text in enumerate(lines, line):
        if '"' in text:
            ahead = [text, *itertools.islice(lines, _LINES_AHEAD)]
            split = split_quoted if _needs_quoting(ahead, separator, width) else split_plain
            yield from split(itertools.chain(ahead, lines), number, separator)
            return
        yield number, text.split(separator)


def _needs_quoting(lines: list[str], separator: str, width: int) -> bool:
    def is_whole(cells: list[str]) -> bool:
        return len(cells) >= width and not "".join(cells[width:]).strip()

    rows = [line.split(separator) for line in lines if line.strip()]
    if not all(map(is_whole, rows)):  # A quoted cell may hold a line break or a separator.
        reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, strict=True)
        rows = []
        try:
            for cells in reader:
                if any(cells):
                    rows.append(cells)
        except csv.Error:
            if reader.line_num <= _LINES_AHEAD or not rows:  # or else the look-ahead has cut it
                return False
        further = (cell.partition("\n")[2] for cells in rows for cell in cells)
        has_rows_inside = separator == "\t" and any(separator in text for text in further)
        return all(map(is_whole, rows)) and not has_rows_inside
    quoted = [cell.strip() for cells in rows for cell in cells if '"' in cell]
    has_escapes = any('""' in cell[1:-1] for cell in quoted)
    return has_escapes and all(_QUOTED_CELL.fullmatch(cell) for cell in quoted)


def is_like_name(cell: str, example: str) -> bool:
    """Whether a cell could stand in the column of the example, unlike the rest of a sentence."""
    if is_audio_file(example):
        return is_audio_file(cell)
    signs = r"\s", r"[.!?,;:]$", r"^\D*$", r"^\d+$"
    return all(re.search(sign, example) or not re.search(sign, cell) for sign in signs)


class Widths:
    """Fits rows with more or fewer cells than their table has columns.

    Such a row may have spare or trimmed empty cells at its end. But a separator inside a sentence
    also makes a row longer, and a line break makes two short ones. Taking those would cut it.
    """

    def __init__(
        self, width: int, stated: int, sample: Sequence[list[str]], separator: str
    ) -> None:
        """`stated` is the header's width, with any empty cells that it has at its end."""
        self._width, self._separator = width, separator
        self._example = next((cells for cells in sample if len(cells) >= width), sample[0])
        self._key = next((n for n, cell in enumerate(self._example) if is_audio_file(cell)), 0)
        self._padded = {stated}
        if len(sample) > 1 and len({len(cells) for cells in sample}) == 1:
            self._padded.add(len(sample[0]))

    def fit(self, line: int, cells: list[str]) -> list[str]:
        width, separator = self._width, self._separator
        if len(cells) > width:
            # Of two columns, the second may hold a sentence, but has no third to spill into.
            is_padded = len(cells) in self._padded or (width <= 2 and not self._key)
            if is_padded and not any(cells[width:]):
                return cells[:width]
            fix = (
                f"If a text, or a number with a decimal comma, holds {separator!r}, take that out "
                "or put the cell in quotes"
            )
        elif separator == "\t" and self._is_trimmed(cells):
            return cells + [""] * (width - len(cells))
        else:
            fix = (
                "If a text holds a line break, join its lines. Check that the file is not truncated"
            )
        raise at_line(
            line,
            f"has {len(cells)} cell{'s' * (len(cells) > 1)} where the table has {width} columns: "
            f"{without_queries(separator.join(cells))[:80]!r}. {fix}. If the table is laid out "
            f"otherwise, pass {spell('delimiter= and columns=', '--delimiter and --columns')}.",
        )

    def _is_trimmed(self, cells: list[str]) -> bool:
        if len(cells) <= self._key or (len(cells) == 1 and not is_audio_file(cells[0])):
            return False
        if self._key:
            return is_audio_file(cells[self._key])
        return is_like_name(cells[0], self._example[0])
