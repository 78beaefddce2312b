"""Rows from lines of text: CSV, TSV and their kin, and Kaldi's `id text`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

from .._wording import spell
from ._cells import (
    Cells,
    Widths,
    is_like_name,
    split_either,
    split_plain,
    split_quoted,
    split_words,
)
from ._columns import AnyCase, Unheaded, columns_of, is_audio_file, plain
from ._json import Rows
from ._layout import Layout, differ_in_digits, find_layout, has_digit, name_columns
from ._numbers import Numbers
from ._options import Reading
from ._text import at_line

_LINES_AHEAD = 200


def read_lines(lines: Iterator[str], name: str, reading: Reading) -> Rows:
    """`name` is the file's base name, in lower case and without a suffix for compression."""
    blank = 0
    for first in lines:
        if first.strip():
            break
        blank += 1
    else:
        return iter(())
    ahead = [first, *itertools.islice(lines, _LINES_AHEAD)]
    if name == "segments" and not reading.columns and reading.delimiter in (None, " "):
        return _read_segments(itertools.chain(ahead, lines), blank + 1)
    is_kaldi = name.endswith((".trans.txt", ".scp")) and not (reading.delimiter or reading.columns)
    is_named_table = name.endswith((".csv", ".tsv", ".psv"))
    layout = None if is_kaldi else find_layout(ahead, is_named_table, reading)
    if layout is None:
        tabbed = [line for line in ahead if "\t" in line and reading.delimiter is None]
        example = tabbed[0].split("\t")[0] if 2 * len(tabbed) > sum(map(bool, ahead)) else None
        columns = reading.columns or ("id", _kaldi_column(name))
        rows = _read_pairs(itertools.chain(ahead, lines), blank + 1, columns, example)
    else:
        data = itertools.chain(ahead[layout.start :], lines)
        cells = _split(data, blank + layout.start + 1, layout, ahead[layout.start :])
        rows = _read_table(cells, layout, blank, reading.columns)
    if reading.delimiter:
        return rows
    return _refusing_broken_lines(rows, reading.on, is_table=layout is not None)


def _refusing_broken_lines(rows: Rows, on: str | None, is_table: bool) -> Rows:
    """The rest of a sentence can pass for a row, but hardly between two rows of one series."""
    last_id, stray = "", None
    for line, values in rows:
        column = next(iter(values))
        name = str(values[column])
        if has_digit(name) or is_audio_file(name):
            if stray and differ_in_digits(last_id, name) and column in columns_of(values, on).names:
                raise at_line(
                    stray,
                    f"has no id like those of the rows {last_id!r} and {name!r} around it. If "
                    "a text holds a line break, join its lines. If it is a row, pass the "
                    f"file's {spell('delimiter=', '--delimiter')}.",
                )
            last_id, stray = name, None
        elif " " in name or not is_table:
            stray = stray or line
        yield line, values


def _kaldi_column(name: str) -> str:
    if match := re.fullmatch(r"(?:utt|reco)2(\w+)", name):
        return match[1]
    return "source" if name == "wav.scp" else "text"


def _read_pairs(
    lines: Iterator[str], first: int, columns: tuple[str, ...], example: str | None
) -> Rows:
    """If a tab ends the ids, and not any space, `example` is one of them."""
    for line, text in enumerate(lines, first):
        if not text.strip():
            continue
        has_tab = example is not None and "\t" in text
        key, *rest = text.strip().split("\t" if has_tab else None, 1)
        if example is not None and not has_tab:
            is_id = has_digit(key) if rest else is_like_name(key, example)
            if not is_id:
                raise at_line(
                    line,
                    "has no tab after an id, as the other lines have. If a text holds a line "
                    "break, join its lines. If any space ends an id, pass "
                    + spell("delimiter=' '.", "--delimiter ' '."),
                )
        yield line, {columns[0]: key.strip(), columns[1]: "".join(rest).strip()}


def _read_segments(lines: Iterator[str], first: int) -> Rows:
    for line, text in enumerate(lines, first):
        if not (cells := text.split()):
            continue
        try:
            start, end = map(float, cells[2:4])
            (channel,) = map(int, cells[4:]) if len(cells) > 4 else (None,)
        except ValueError:
            raise at_line(
                line,
                "is no segment. Write an id, a recording's id, a start and an end in seconds, and "
                "perhaps a channel, counted from 0.",
            ) from None
        duration = None if end == -1 else round(end - start, 9)
        row = {"id": cells[0], "recording_id": cells[1], "offset": start, "duration": duration}
        yield line, row if channel is None else {**row, "channel": channel}


def _split(lines: Iterator[str], line: int, layout: Layout, ahead: list[str]) -> Cells:
    separator, header = layout.separator, layout.header
    if separator in ",;" or layout.is_quoted:
        return split_quoted(lines, line, separator)
    width = len(header or ahead[0].split(separator))
    if separator == " ":
        return split_words(lines, line, width)
    if header and {"clientid", "sentence"} <= set(map(plain, header)):  # Common Voice never quotes.
        return split_plain(lines, line, separator)
    return split_either(lines, line, separator, width)


def _read_table(rows: Cells, layout: Layout, blank: int, given: tuple[str, ...]) -> Rows:
    stripped = ((line, [cell.strip() for cell in cells]) for line, cells in rows)
    rows = ((line, cells) for line, cells in stripped if any(cells) and cells != layout.header)
    ahead = list(itertools.islice(rows, _LINES_AHEAD))
    if not ahead:
        return
    sample = [cells for _, cells in ahead]
    header = list(given) or [name.lower() for name in layout.header or name_columns(sample)]
    stated = len(header)
    whole = [cells for cells in sample if len(cells) <= stated]
    while not header[-1] and not any(any(cells[len(header) - 1 :]) for cells in whole):
        header.pop()
    header = [name or f"column{n}" for n, name in enumerate(header, 1)]
    if twice := [name for name in header if header.count(name) > 1]:
        raise at_line(
            blank + layout.start,
            f"names two columns {twice[0]!r}. Rename one, or, if it is no header, pass "
            f"{spell('columns=', '--columns')}.",
        )
    widths = Widths(len(header), stated, sample, layout.separator)
    numbers = Numbers(header, sample, layout.separator)
    kind: type[dict[str, Any]] = Unheaded
    if layout.header:
        kind = dict if re.fullmatch("[a-z0-9_]*", "".join(layout.header)) else AnyCase
    for line, cells in itertools.chain(ahead, rows):
        if len(cells) != len(header):
            cells = widths.fit(line, cells)
        values: dict[str, Any] = kind(zip(header, cells, strict=True))
        numbers.convert(line, values)
        yield line, values
