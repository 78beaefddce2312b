"""A table's rows as samples or as labels, and which rows are a lane's."""

from __future__ import annotations

import bisect
import contextlib
import functools
import hashlib
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...errors import ShardError
from .._archive import MemberError
from .._keys import ColumnChoice
from .._samples import Division, missing_sample_error
from ._columns import ColumnRoles
from ._cursor import GroupError, RowCursor, has_row
from ._table import Projection, StoredTable, as_end_of_shard

_FINGERPRINT_BYTES = 4096


class TableRow(NamedTuple):
    place: int
    key: str
    clips: list[tuple[str, bytes, str]]
    """Each one's field and data, and its column."""
    meta: dict[str, Any] | MemberError
    """Or why the row cannot be read."""


def _cuts(starts: Sequence[int], rows: range, parts: int) -> list[int]:
    """Where each of so many parts starts, and the last ends: between row groups, if enough."""
    even = [rows.start + len(rows) * number // parts for number in range(parts + 1)]
    between = sorted({start for start in starts if rows.start < start < rows.stop})
    if len(between) < parts - 1:
        return even
    cuts, lowest = [rows.start], 0
    for number, ideal in enumerate(even[1:-1], 1):
        highest = len(between) - (parts - number)  # Each later part needs a row group too.
        after = bisect.bisect_left(between, ideal, lowest, highest)
        index = min({max(after - 1, lowest), after}, key=lambda n: (abs(between[n] - ideal), n))
        cuts.append(between[index])
        lowest = index + 1
    return [*cuts, rows.stop]


def rows_of_lane(starts: Sequence[int], divisions: Sequence[Division]) -> range:
    """Saved states hold the divisions, so what this gives for them must never change."""
    rows = range(starts[-1])
    for first, number, parts in divisions:
        unread = range(min(max(first, rows.start), rows.stop), rows.stop)
        rows = range(*_cuts(starts, unread, parts)[number : number + 2])
    return rows


class TableRows:
    def __init__(self, table: StoredTable, choice: ColumnChoice, shard: str) -> None:
        self._table, self._shard = table, shard
        with as_end_of_shard():
            self._roles = ColumnRoles(table, choice)
        self.kept_cursor: RowCursor | None = None
        """That of `pick`. It holds the pages of the last row, whose neighbours then cost little."""

    @functools.cached_property
    def _name(self) -> str:
        """Shards in different folders often have one name, so their content is part of it."""
        file = self._table.file
        count = min(file.size, _FINGERPRINT_BYTES)
        ends = b"%d" % file.size + file.read_at(0, count) + file.read_at(file.size - count, count)
        base = "pipe" if self._shard.startswith("pipe:") else re.split(r"[/\\]", self._shard)[-1]
        stem = (base.rpartition(".")[0] or base).replace(".", "_")
        return f"{stem}-{hashlib.blake2b(ends, digest_size=4).hexdigest()}"

    def of_lane(self, divisions: Sequence[Division]) -> range:
        with contextlib.suppress(ShardError):  # `finish` raises it, after the whole rows.
            self.finish()
        return rows_of_lane(self._table.starts, divisions)

    def finish(self) -> None:
        """Raise any fault of the file's end."""
        has_row(self._table, sys.maxsize)

    def places(self, first: int) -> Iterator[int]:
        return itertools.takewhile(functools.partial(has_row, self._table), itertools.count(first))

    def require(self, place: int) -> None:
        if not has_row(self._table, place):
            raise missing_sample_error(place)

    def pick(self, place: int, shortcut: int) -> TableRow:
        cursor = self.kept_cursor or RowCursor(self._table, self._roles.projection, 0)
        self.kept_cursor = None
        row = self._row(cursor, place, shortcut)
        self.kept_cursor = cursor if isinstance(row.meta, dict) else None
        return row

    def read(self, places: Iterable[int], stop: int) -> Iterator[TableRow]:
        """The rows with these rising numbers, all below `stop`, as far as the table has them."""
        cursor, lost_until = RowCursor(self._table, self._roles.projection, stop), 0
        for place in places:
            if not has_row(self._table, place):
                return
            if place >= lost_until:
                row = self._row(cursor, place)
                lost_until = row.meta.stop if isinstance(row.meta, GroupError) else 0
                yield row

    def _row(self, cursor: RowCursor, place: int, shortcut: int = 0) -> TableRow:
        roles, columns, row = self._roles, self._roles.projection, {}
        self._table.shortcut, self._table.find_shortcut = shortcut, int
        try:
            row = cursor.values(place)
            for name in columns.paths + columns.blobs:
                row[name] = cursor.cell(place, name)
            key = roles.key_of(row) or f"{self._name}-{place}"
            clips = [(*clip, name) for name in roles.audio for clip in roles.clips_of(row, name)]
            return TableRow(place, key, clips, roles.meta_of(row))
        except MemberError as error:
            key = ""
            with contextlib.suppress(MemberError):
                key = roles.key_of(row)
            return TableRow(place, key or f"{self._name}-{place}", [], error)

    def labels(self) -> Iterator[dict[str, Any]]:
        """Of a clip, only the path is read."""
        roles = self._roles
        paths = [name for name in roles.audio if name in roles.has_path]
        values = [name for name in roles.chosen if name not in roles.audio]
        cursor, place = RowCursor(self._table, Projection(values, [], paths), sys.maxsize), 0
        while has_row(self._table, place):
            yield cursor.values(place) | {name: cursor.cell(place, name) for name in paths}
            place += 1
