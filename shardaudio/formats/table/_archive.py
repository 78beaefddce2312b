"""Parquet and Arrow as shards. A row is a sample, and its number is its place.

Its members are its clips and `meta`, which is a dict in a sample and JSON where bytes are needed.
This module alone can be imported without pyarrow.
"""

from __future__ import annotations

import itertools
import json
import re
import sys
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any

from ..._importing import importing
from ...errors import ShardError
from ...storage._stream import positioned
from .._archive import Archive, Arrange, MemberError
from .._groups import Group
from .._keys import ColumnChoice, MemberName, Naming, PlacedName, readable_key
from .._samples import IsWanted, LanePart, Mark, Results, samples_of
from .._text import to_json

if TYPE_CHECKING:
    from ._rows import TableRow, TableRows
    from ._table import StoredTable

_COLUMN_BITS = 20


def _after_hooks(name: MemberName, naming: Naming) -> MemberName | None:
    """Only a name that `rename_files` has changed is split as a file's would be."""
    if naming.rename_files and naming.rename_files(name.path) != name.path:
        renamed = naming.parse(name.path)
        return renamed._replace(field="meta") if renamed and name.field == "meta" else renamed
    return name if not naming.select_files or naming.select_files(name.path) else None


class _TableArchive(Archive):
    regroups = True

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        try:
            with importing:
                from ._rows import TableRows
                from ._table import TableFile, as_end_of_shard

                table_class = self._table_class()
        except ModuleNotFoundError:
            raise ShardError(
                "it is Parquet or Arrow, which needs pyarrow: pip install 'shardaudio[parquet]'"
            ) from None
        with as_end_of_shard():
            self._table = table_class(TableFile(stream))
        self._rows_class = TableRows
        self._rows: dict[ColumnChoice, TableRows] = {}
        self._lane: LanePart | None = None
        self._value: Any = None
        self._column, self._choice = "", ColumnChoice()

    @staticmethod
    @abstractmethod
    def _table_class() -> type[StoredTable]: ...

    def _rows_for(self, choice: ColumnChoice) -> TableRows:
        if choice not in self._rows:
            self._rows[choice] = self._rows_class(self._table, choice, self.url)
        return self._rows[choice]

    def move_to(self, stream: IO[bytes]) -> bool:
        self.stream = stream
        self._table.file.move_to(stream)
        self._value, self._table.find_shortcut = None, int
        return True

    def drop_buffers(self) -> None:
        for rows in list(self._rows.values()):
            rows.kept_cursor = None

    def take_part(self, lane: LanePart) -> None:
        self._lane = lane

    def rows(self) -> Iterator[dict[str, Any]]:
        return (json.loads(to_json(row)) for row in self._rows_for(ColumnChoice()).labels())

    def names(self, arrange: Arrange) -> Iterator[str]:
        return (name.path for name in self.members(Naming(keep_keyless=True)))

    def members(self, naming: Naming) -> Iterator[MemberName]:
        for row in self._rows_for(naming.choice).read(itertools.count(), sys.maxsize):
            yield from self._members_of(row, naming)

    def read(self) -> bytes:
        if isinstance(self._value, MemberError):
            raise MemberError(*self._value.args, member=self.member_path)
        return self._value if isinstance(self._value, bytes) else to_json(self._value)

    def member_identity(self) -> tuple[int, bytes]:
        """A clip is the same member whatever `key_column` and `columns` say, and `meta` is not."""
        label = self._column or self._choice.describe()
        return self.member_number, f"{label} {len(self.read())}".encode()

    def mark_offset(self) -> int:
        return self._table.find_shortcut()

    def _members_of(self, row: TableRow, naming: Naming) -> Iterator[MemberName]:
        """Those who keep keyless files want files, whose names must give their keys back."""
        as_files, self._choice = naming.keep_keyless, naming.choice
        key = readable_key(row.key, naming.keys) if as_files else row.key
        meta = ("json" if as_files else "meta", row.meta, "")
        for number, (field, self._value, self._column) in enumerate([*row.clips, meta]):
            field = field.lower().replace("/", "_") if as_files else field
            self.member_path = f"{key}.{'json' if field == 'meta' else field}"
            self.member_number = row.place << _COLUMN_BITS | number
            name = MemberName(self.member_path, key, field)
            chosen = name if isinstance(row.meta, MemberError) else _after_hooks(name, naming)
            if chosen:
                yield PlacedName.of(chosen, row.place)

    def _groups_of(self, rows: Iterable[TableRow], naming: Naming) -> Iterator[Group]:
        is_plain = naming.is_plain and self.is_damaged is None
        for row in rows:
            group = Group(row.place, row.key)
            if is_plain and isinstance(row.meta, dict):  # The usual case, at a third of the cost.
                for field, value, _ in (*row.clips, ("meta", row.meta, "")):
                    group.names.append(MemberName(row.key, row.key, field))
                    group.data.append(value)
                yield group
                continue
            for name in self._members_of(row, naming):
                group.key = name.key if not group.names else group.key
                group.names.append(name)
                try:
                    group.data.append(self._checked_value(naming.keep_keyless))
                except MemberError as error:
                    group.error = ShardError(*error.args, member=name.path)
            yield group

    def _checked_value(self, as_bytes: bool) -> Any:
        if as_bytes or self.is_damaged or isinstance(self._value, MemberError):
            data = self.read_checked()
        return data if as_bytes else self._value

    def groups(self, naming: Naming, start: Mark, is_wanted: IsWanted) -> Iterator[Group]:
        rows = self._rows_for(naming.choice)
        if self._lane is None:
            found = rows.read(filter(is_wanted, rows.places(start[0])), sys.maxsize)
        else:
            divisions, after = self._lane
            own = rows.of_lane(divisions)
            found = rows.read(range(max(own.start, start[0]), own.stop), own.stop)
            if after is not None and after < own.start:
                found = itertools.chain(rows.read([after], after + 1), found)
        yield from self._groups_of(found, naming)
        rows.finish()
        if raw := positioned(self.stream):
            raw.finish()

    def pick(self, naming: Naming, origin: Mapping[str, str], marks: Sequence[Mark]) -> Results:
        places = [place for place, _ in marks]
        rows = self._rows_for(naming.choice)
        rows.require(places[-1])
        return samples_of(self._groups_of(rows.read(places, places[-1] + 1), naming), origin)

    def pick_indexed(self, naming: Naming, mark: Mark) -> Results:
        rows = self._rows_for(naming.choice)
        rows.require(mark[0])
        return samples_of(self._groups_of([rows.pick(*mark)], naming), {})


class ParquetArchive(_TableArchive):
    @staticmethod
    def recognizes(head: bytes) -> bool:
        return bool(re.match(rb"PAR1([^ -~\t\r\n]|\Z)|PARE..\x00\x00", head, re.DOTALL))

    @staticmethod
    def _table_class() -> type[StoredTable]:
        from ._parquet import ParquetTable

        return ParquetTable


class ArrowArchive(_TableArchive):
    @staticmethod
    def recognizes(head: bytes) -> bool:
        return bool(re.match(rb"ARROW1(\x00|\Z)|\xff{4}(...\x00|.{0,3}\Z)", head, re.DOTALL))

    @staticmethod
    def _table_class() -> type[StoredTable]:
        from ._arrow import ArrowTable

        return ArrowTable
