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
from typing import Any, TypeVar

from .._wording import spell
from ..errors import LabelError
from ..storage._access import Access
from ..storage._redact import redact, without_queries
from ._columns import AnyCase, Columns, Unheaded, columns_of, name_in
from ._match import RowName, cut_columns_of, is_plain, names_of
from ._options import Reading
from ._read import FileRow, read_rows
from ._table import LAST_NAME, ROW_NUMBER, SCHEMA, VERSION, TableFacts, connect, name_crc, row_crc

Item = TypeVar("Item")

_BATCH_SIZE = 32
"""Rows are parsed, named and inserted in batches: a quarter faster than one row after another."""
# The table's last line, and a name after it, which only makes that line complete.
_CLOSING_NAMES = [(LAST_NAME, 0, -1), (LAST_NAME * 2, 0, -1)]
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class _Builder:
    def __init__(self, database: sqlite3.Connection, reading: Reading) -> None:
        self._database, self._reading = database, reading
        self._seed = secrets.randbits(32)
        self._count, self._starts = 0, [0]
        self._rows: list[tuple[int, bytearray, int]] = []
        self._names: list[tuple[bytearray, int, int]] = []
        # Saved states hold this digest, so what goes into it must never change.
        self._content = hashlib.blake2b(repr(reading.on).encode(), digest_size=16)
        self._holds_archive = self._names_repeat = self._has_plain_rows = False
        self.example = ""
        database.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {SCHEMA}"
            "CREATE TEMPORARY TABLE unsorted (name BLOB, row INTEGER, plain INTEGER);"
        )

    def add_file(self, rows: Iterator[FileRow]) -> None:
        nameless = None
        for batch in _batches(rows):
            for row in batch:
                columns = columns_of(row.values, self._reading.on)
                if names := names_of(row.values, columns):
                    self._add_row(row, columns, names)
                else:
                    nameless = nameless or row
                    self._check_nameless(row, columns)
            _insert(self._database, "rows", self._rows)
            _insert(self._database, "unsorted", self._names)
            self._rows, self._names = [], []
        if nameless and self._count == self._starts[-1]:
            raise LabelError(_no_column(nameless, self._reading.on), member=nameless.member)
        self._starts.append(self._count)
        self._content.update(b"\n")

    def _add_row(self, row: FileRow, columns: Columns, names: list[RowName]) -> None:
        number, file, values = self._count, len(self._starts) - 1, row.values
        text = _to_json(values).encode()
        self._content.update(text)
        if isinstance(values, Unheaded) and len(values) > 2:
            text = _to_json(values.with_positions()).encode()
        self._holds_archive |= row.member is not None
        self.example = self.example or _example(row, columns)
        plain = number if is_plain(values, columns, names, self._reading) else -1
        for spelling in _spellings(names, columns):  # sqlite3 is slow to bind bytes.
            self._names.append((bytearray(spelling), number, plain))
        data = b"[%d,%d,%d,%b]" % (file, row.line, isinstance(values, AnyCase), text)
        self._rows.append((number, bytearray(data), row_crc(self._seed, number, data)))
        self._count += 1

    def _check_nameless(self, row: FileRow, columns: Columns) -> None:
        cut = cut_columns_of(row.values, columns, self._reading.segments).cut(row.values)
        # A row with a fault may hold units, and one without a start the sum of the durations.
        if columns.names and cut and (cut.is_sure or cut.end) and not cut.fault:
            raise LabelError(
                f"line {row.line:,} has an offset, but its {columns.names[0]} is empty. Name the "
                "recording in every row.",
                member=row.member,
            )

    def _sorted_names(self) -> Iterator[tuple[bytearray, bytearray, bytearray, int, int]]:
        """The lines of the table `names`. Each is complete only once the next name has come."""
        found = self._database.execute("SELECT name, row, plain FROM unsorted ORDER BY name")
        name = previous = base = b""
        rows, plain, last_number = bytearray(), -1, 0
        for following, number, its_plain in itertools.chain(found, _CLOSING_NAMES):
            its_base = following.partition(b"/")[0]
            if name and its_base == base:
                plain = its_plain = -1
                self._names_repeat |= self._file_of(number) != self._file_of(last_number)
            if following != name:
                if name:
                    crc = name_crc(self._seed, name, previous, rows, plain)
                    yield bytearray(name), bytearray(previous), rows, plain, crc
                    self._has_plain_rows |= plain >= 0
                previous, name, rows = name, following, bytearray()
            rows += ROW_NUMBER.pack(number)
            base, last_number, plain = its_base, number, its_plain

    def _file_of(self, row_number: int) -> int:
        return bisect.bisect(self._starts, row_number) - 1

    def finish(self, sources: list[Any]) -> None:
        _insert(self._database, "names", self._sorted_names())
        facts = TableFacts(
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


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, _BATCH_SIZE)):
        yield batch


def _insert(database: sqlite3.Connection, table: str, lines: Iterable[Sequence[Any]]) -> None:
    """Many lines to a statement, which takes half the time of `executemany`."""
    for batch in _batches(lines):
        marks = ",".join([f"({','.join('?' * len(batch[0]))})"] * len(batch))
        database.execute(f"INSERT INTO {table} VALUES {marks}", list(itertools.chain(*batch)))


def _spellings(names: list[RowName], columns: Columns) -> Iterable[bytes]:
    """The names to file a row under. An id that is only its file's base name adds nothing."""
    if len(names) == 1:
        return (names[0][1].folded(),)
    files = {name.parts[:1] for column, name, _ in names if column in columns.files}
    return {
        name.folded()
        for column, name, _ in names
        if column in columns.files or name.parts not in files
    }


def _example(row: FileRow, columns: Columns) -> str:
    named = ((column, name_in(row.values[column])) for column in columns.names)
    return ", ".join(f"{column} {without_queries(redact(name))!r}" for column, name in named)


def _no_column(row: FileRow, on: str | None) -> str:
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
