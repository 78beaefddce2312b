"""Writes the table that `_table` describes, in a bounded amount of memory."""

from __future__ import annotations

import bisect
import contextlib
import hashlib
import itertools
import json
import secrets
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .._wording import spell
from ..errors import LabelError
from ..storage._access import Access
from ..storage._redact import redact, without_queries
from ._columns import AnyCase, Columns, Unheaded, columns_of, name_in
from ._match import RowName, cut_columns_of, is_plain, names_of
from ._options import Reading
from ._read import Row, read_rows
from ._table import LAST_NAME, ROW_NUMBER, SCHEMA, VERSION, Facts, connect, name_crc, row_crc

_NAMES_AT_ONCE = 2000
_TWO_ENDS = [(LAST_NAME, 0, -1), (LAST_NAME * 2, 0, -1)]  # The second only lets the first out.
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Builder:
    def __init__(self, database: sqlite3.Connection, reading: Reading) -> None:
        self._database, self._reading = database, reading
        self._seed = secrets.randbits(32)
        self._count, self._starts = 0, [0]
        self._names: list[tuple[bytearray, int, int]] = []
        # Saved states hold this digest, so what goes into it must never change.
        self._content = hashlib.blake2b(repr(reading.on).encode(), digest_size=16)
        self._holds_archive = self._names_repeat = self._has_plain_rows = False
        self.example = ""
        database.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {SCHEMA}"
            "CREATE TEMPORARY TABLE unsorted (name BLOB, row INTEGER, plain INTEGER);"
        )

    def add_file(self, rows: Iterator[Row]) -> None:
        self._database.executemany("INSERT INTO rows VALUES (?, ?, ?)", self._lines(rows))
        self._set_names_aside()
        self._starts.append(self._count)
        self._content.update(b"\n")

    def _lines(self, rows: Iterator[Row]) -> Iterator[tuple[int, bytearray, int]]:
        nameless, file = None, len(self._starts) - 1
        for row in rows:
            columns = columns_of(row.values, self._reading.on)
            if not (names := names_of(row.values, columns)):
                nameless = nameless or row
                self._check_nameless(row, columns)
                continue
            text = _to_json(row.values).encode()
            self._content.update(text)
            if isinstance(row.values, Unheaded) and len(row.values) > 2:
                text = _to_json(row.values.with_positions()).encode()
            self._holds_archive |= row.member is not None
            self.example = self.example or _example(row, columns)
            plain = self._count if is_plain(row.values, columns, names, self._reading) else -1
            for spelling in _spellings(names, columns):  # sqlite3 is slow to bind bytes.
                self._names.append((bytearray(spelling), self._count, plain))
            data = b"[%d,%d,%d,%b]" % (file, row.line, isinstance(row.values, AnyCase), text)
            yield self._count, bytearray(data), row_crc(self._seed, self._count, data)
            self._count += 1
            if len(self._names) >= _NAMES_AT_ONCE:
                self._set_names_aside()
        if nameless and self._count == self._starts[-1]:
            raise LabelError(_no_column(nameless, self._reading.on), member=nameless.member)

    def _check_nameless(self, row: Row, columns: Columns) -> None:
        cut = cut_columns_of(row.values, columns, self._reading.segments).cut(row.values)
        # A row with a fault may hold units, and one without a start the sum of the durations.
        if columns.names and cut and (cut.is_sure or cut.end) and not cut.fault:
            raise LabelError(
                f"line {row.line:,} has an offset, but its {columns.names[0]} is empty. Name the "
                "recording in every row.",
                member=row.member,
            )

    def _set_names_aside(self) -> None:
        self._database.executemany("INSERT INTO unsorted VALUES (?, ?, ?)", self._names)
        self._names = []

    def _sorted_names(self) -> Iterator[tuple[bytearray, bytearray, bytearray, int, int]]:
        """The lines of `names`. Each is known when the next name has come."""
        found = self._database.execute("SELECT name, row, plain FROM unsorted ORDER BY name")
        name = previous = base = b""
        rows, plain, file = bytearray(), -1, 0
        for following, number, its_plain in itertools.chain(found, _TWO_ENDS):
            its_base, its_file = following.partition(b"/")[0], bisect.bisect(self._starts, number)
            if name and its_base == base:
                plain = its_plain = -1
                self._names_repeat |= its_file != file
            if following != name:
                if name:
                    crc = name_crc(self._seed, name, previous, rows, plain)
                    yield bytearray(name), bytearray(previous), rows, plain, crc
                    self._has_plain_rows |= plain >= 0
                previous, name, rows = name, following, bytearray()
            rows += ROW_NUMBER.pack(number)
            base, file, plain = its_base, its_file, its_plain

    def finish(self, sources: list[Any]) -> None:
        self._database.executemany("INSERT INTO names VALUES (?, ?, ?, ?, ?)", self._sorted_names())
        facts = Facts(
            VERSION,
            self._seed,
            self._starts,
            self._names_repeat,
            self._holds_archive,
            self._has_plain_rows,
            self.example,
            self._content.hexdigest(),
            sources,
        )
        data = _to_json(facts).encode()
        self._database.execute("INSERT INTO facts VALUES (?, ?)", (data, zlib.crc32(data)))
        self._database.commit()


def _spellings(names: list[RowName], columns: Columns) -> Iterable[bytes]:
    """An id that is just the base name of the row's file finds nothing that the file does not."""
    if len(names) == 1:
        return (names[0][1].folded(),)
    files = {name.parts[:1] for column, name, _ in names if column in columns.files}
    return {
        name.folded()
        for column, name, _ in names
        if column in columns.files or name.parts not in files
    }


def _example(row: Row, columns: Columns) -> str:
    named = ((column, name_in(row.values[column])) for column in columns.names)
    return ", ".join(f"{column} {without_queries(redact(name))!r}" for column, name in named)


def _no_column(row: Row, on: str | None) -> str:
    columns = without_queries(", ".join(map(repr, list(row.values)[:30])))
    option = spell("on=", "--on")
    if on is not None:
        return (
            f"no row has a name in a column {on!r}. Pass one of its columns as {option}: {columns}."
        )
    return (
        f"it is not evident which column names the clips. Line {row.line:,} has the columns "
        f"{columns}: pass one as {option}. If those are not its columns, name them with "
        f"{spell('columns=', '--columns')}."
    )


def write_table(
    path: str, urls: Sequence[str], access: Access, reading: Reading, sources: list[Any]
) -> None:
    with contextlib.closing(connect(path, "nolock=1")) as database:
        builder = _Builder(database, reading)
        for url in urls:
            try:
                builder.add_file(read_rows(url, access.storage_options, reading, access.timeout))
            except LabelError as error:
                error.url = redact(url)
                raise
        if not builder.example:
            raise LabelError(
                "the label file is empty: it holds no rows. Check its name, or export it again.",
                url=redact(urls[0]),
            )
        builder.finish(sources)
