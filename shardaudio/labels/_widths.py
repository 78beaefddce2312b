"""Rows with more or fewer cells than their table has columns.

Such a row may have spare or trimmed empty cells at its end. But a separator inside a sentence also
makes a row longer, and a line break makes two short ones. Taking those would cut the sentence.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from .._wording import spell
from ..storage._redact import without_queries
from ._columns import is_audio_file
from ._text import at_line


def is_like_name(cell: str, example: str) -> bool:
    """Whether a cell could stand in the column of the example, unlike the rest of a sentence."""
    if is_audio_file(example):
        return is_audio_file(cell)
    signs = r"\s", r"[.!?,;:]$", r"^\D*$", r"^\d+$"
    return all(re.search(sign, example) or not re.search(sign, cell) for sign in signs)


class Widths:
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
