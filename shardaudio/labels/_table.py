"""The rows of some label files, in a SQLite database that finds them by name.

    facts   one line: the JSON of `TableFacts`
    rows    by number: the JSON of [file, line, whether its header had capitals, values]
    names   sorted: each name that rows answer to, the name before it, and those rows' numbers

SQLite notices little damage to its file, so every line has a CRC-32. A look-up that finds nothing
must be sure of that too: it follows `previous` from the last name below those that it wants to the
first above them. A last line in `names` lies above all.

Most base names have one row, for which no rule of matching or cutting has anything to decide. Such
a name has that row's number as `plain`, and one query finds the row.

A name is spelled as `ClipName.folded` does, so the names that end in one path are neighbours.
"""

from __future__ import annotations

import json
import pathlib
import sqlite3
import struct
import threading
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..storage._checked import BadCopyError
from ._columns import AnyCase

VERSION = 2
"""It also rises when the rules for reading or naming change."""
SCHEMA = """
    CREATE TABLE facts (data BLOB, crc INTEGER);
    CREATE TABLE rows (number INTEGER PRIMARY KEY, data BLOB, crc INTEGER);
    CREATE TABLE names (
        name BLOB PRIMARY KEY, previous BLOB, rows BLOB, plain INTEGER, crc INTEGER
    ) WITHOUT ROWID;
"""
LAST_NAME = b"\xff"  # No UTF-8 holds this byte.
ROW_NUMBER = struct.Struct("<I")
# Damage can turn a value into one of another type.
_DAMAGE = (sqlite3.Error, TypeError, ValueError, MemoryError)
_decode = json.JSONDecoder().raw_decode


class TableFacts(NamedTuple):
    version: int
    seed: int
    """Of the CRCs. It is drawn anew for each build."""
    starts: list[int]
    """The number of each file's first row, and then the number of all rows."""
    names_repeat: bool
    """Some base name stands in several of the files."""
    holds_archive: bool
    has_plain_rows: bool
    example: str
    """What names the first row, for messages."""
    content: str
    """A digest of the rows, which does not depend on where the files lie."""
    sources: list[Any]
    """The files' versions."""


class StoredRow(NamedTuple):
    number: int
    file: int
    line: int
    values: dict[str, Any]


def connect(path: str, options: str) -> sqlite3.Connection:
    uri = f"{pathlib.Path(path).absolute().as_uri()}?{options}"
    return sqlite3.connect(uri, uri=True, check_same_thread=False)


def row_crc(seed: int, number: int, data: bytes) -> int:
    return zlib.crc32(data, seed ^ number)


def name_crc(seed: int, name: bytes, previous: bytes, rows: bytes | bytearray, plain: int) -> int:
    """`plain` is -1 where the name has no plain row."""
    return zlib.crc32(LAST_NAME.join((name, previous, rows)), seed ^ plain)


class Table:
    """Each method raises BadCopyError where it meets damage."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._lock = threading.Lock()  # From Python 3.12 on, threads must take turns.
        try:
            database.execute("PRAGMA cache_size = -500")  # in KiB
            ((data, crc),) = database.execute("SELECT data, crc FROM facts")
            if zlib.crc32(data) != crc or (facts := json.loads(data))[0] != VERSION:
                raise BadCopyError
        except _DAMAGE as error:
            database.close()
            raise BadCopyError from error
        self.facts = TableFacts(*facts)

    def __del__(self) -> None:
        self._database.close()

    def row(self, number: int) -> StoredRow:
        try:
            with self._lock:
                query = "SELECT data, crc FROM rows WHERE number = ?"
                data, crc = self._database.execute(query, (number,)).fetchone()
            return StoredRow(number, *self._unpack(number, data, crc))
        except _DAMAGE as error:
            raise BadCopyError from error

    def _unpack(self, number: int, data: bytes, crc: int) -> tuple[int, int, dict[str, Any]]:
        if row_crc(self.facts.seed, number, data) != crc:
            raise BadCopyError
        file, line, is_any_case, values = _decode(data.decode())[0]
        return file, line, AnyCase(values) if is_any_case else values

    def plain_row(self, key: bytes) -> tuple[int, dict[str, Any]] | None:
        """The number and the values of the plain row that fits this key. None proves nothing."""
        query = """
            SELECT name, previous, rows, plain, names.crc, data, rows.crc
            FROM names LEFT JOIN rows ON number = plain WHERE name >= ? ORDER BY name LIMIT 1
        """
        base = bytearray(key[: key.index(b"/") + 1])  # sqlite3 binds it faster than bytes.
        try:
            with self._lock:
                line = self._database.execute(query, (base,)).fetchone()
            name, previous, rows, plain, crc, data, data_crc = line
            if name_crc(self.facts.seed, name, previous, rows, plain) != crc:
                raise BadCopyError
            if plain < 0 or not (name.startswith(key) or key.startswith(name)):
                return None
            return plain, self._unpack(plain, data, data_crc)[2]
        except _DAMAGE as error:
            raise BadCopyError from error

    def starting_with(
        self, prefix: bytes, file: int | None, most: int | None = None
    ) -> list[tuple[bytes, list[int]]]:
        """The first `most` of these names, each with the numbers of its rows in that file."""
        starts, found = self.facts.starts, []
        first, stop = (0, starts[-1]) if file is None else starts[file : file + 2]
        try:
            with self._lock:
                for name, rows in self._names(prefix):
                    if numbers := [n for (n,) in ROW_NUMBER.iter_unpack(rows) if first <= n < stop]:
                        found.append((name, numbers))
                        if len(found) == most:
                            break
        except _DAMAGE as error:
            raise BadCopyError from error
        return found

    def _names(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        query = "SELECT name, previous, rows, plain, crc FROM names WHERE name >= ? ORDER BY name"
        last = None
        for name, previous, rows, plain, crc in self._database.execute(query, (bytearray(prefix),)):
            is_next = previous < prefix <= name if last is None else previous == last
            if not is_next or name_crc(self.facts.seed, name, previous, rows, plain) != crc:
                break
            if not name.startswith(prefix):
                return
            yield name, rows
            last = name
        raise BadCopyError
