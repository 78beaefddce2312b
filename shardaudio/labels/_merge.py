"""Adds the row of a second label file to that of the first."""

from __future__ import annotations

import math
from typing import Any

from ..errors import LabelError
from ..formats._text import to_json
from ..storage._redact import without_queries
from ._columns import columns_of, name_in, plain
from ._match import Match


def merge(earlier: dict[str, Any], match: Match) -> dict[str, Any]:
    """Only a recording's id and duration give way, to those of its segment."""
    row = match.row.values
    merged = (type(row) if type(earlier) is dict else type(earlier))(earlier)
    for column, value in row.items():
        old = dict.get(earlier, column)
        if old is None or (_is_empty(old) and not _is_empty(value)):
            merged[column] = value
        elif column == match.column or _is_empty(value) or _are_same(old, value):
            continue  # A recording's id, say, must not replace its segment's.
        elif to_json(old) == to_json(value):
            continue  # Labels hold as text what Parquet shards give as bytes or dates.
        elif (
            column in match.columns.ids
            and match.has_span
            and name_in(old) == name_in(row[match.column])
        ):
            merged[column] = value  # The recording's id lives on in the column that it matched.
        elif (
            match.has_span
            and plain(column) == "duration"
            and columns_of(earlier).times == (column,)
        ):
            merged[column] = value  # That was the recording's.
        else:
            raise LabelError(
                f"its {column} is {_shown(value)}, but its shard or an earlier join() gave "
                f"{_shown(old)}. Give this file's column another name, as with "
                f"columns={{{column!r}: 'other'}}."
            )
    return merged


def merge_if_equal(earlier: dict[str, Any], row: dict[str, Any]) -> dict[str, Any] | None:
    """As `merge`, where the columns that both rows have hold equal values. Otherwise None."""
    if any(earlier[column] != row[column] for column in earlier.keys() & row.keys()):
        return None
    return type(row)(earlier | row | earlier)  # The earlier order, and its 1 rather than a 1.0.


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _are_same(one: Any, other: Any) -> bool:
    """A table holds as text what JSON holds as a number. The texts 7 and 007 differ."""
    if type(one) is type(other) and type(one) is not float:
        return bool(one == other)
    try:
        one, other = float(one), float(other)
    except (TypeError, ValueError, OverflowError):
        return str(one).lower() == str(other).lower()
    return abs(one - other) <= 1e-6 or (math.isnan(one) and math.isnan(other))


def _shown(value: object) -> str:
    return without_queries(repr(value))[:60]
