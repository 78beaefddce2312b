"""A manifest: one or more label files, asked for the rows of one name at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from ..errors import LabelError
from ..storage._access import Access
from ..storage._checked import BadCopyError
from ..storage._redact import redact, without_queries
from ..storage._urls import Urls, expand_urls
from ._columns import columns_of, name_in
from ._match import Match, find_matches
from ._names import ClipName
from ._options import Reading
from ._store import TableStore
from ._table import StoredRow, Table

Result = TypeVar("Result")


class Manifest:
    def __init__(
        self,
        urls: Urls,
        reading: Reading = Reading(),  # noqa: B008
        access: Access | None = None,
        match: Literal["path", "name"] = "path",
    ) -> None:
        if match not in ("path", "name"):
            raise ValueError(f"match must be 'path' or 'name', not {match!r}")
        access = access or Access()
        files = expand_urls(urls, access.storage_options)
        if not files:
            raise LabelError("The list of label files is empty. Name at least one.")
        self.files = [redact(url) for url in files]
        self.reading, self._any_folder = reading, match == "name"
        self._store = TableStore(files, access, reading)
        self.facts = self._store.facts

    def _ask(self, question: Callable[[Table], Result]) -> Result:
        """Repair a damaged table, and ask again."""
        for _ in range(2):  # A first repair may only find another process's table, damaged too.
            try:
                return question(self._store.table)
            except BadCopyError:
                self._store.repair()
        return question(self._store.table)

    def find(self, name: ClipName, shard: str = "", file: int | None = None) -> list[Match]:
        """`shard` is a base name, and `file` the number of the one label file to look in."""
        reading, any_folder = self.reading, self._any_folder
        return self._ask(lambda table: find_matches(table, name, shard, file, reading, any_folder))

    def plain_row(self, name: ClipName) -> tuple[int, dict[str, Any]] | None:
        try:
            return self._store.table.plain_row(name.folded())
        except BadCopyError:
            return None  # `find` comes next, and repairs the table if it must.

    def row(self, number: int) -> StoredRow:
        return self._ask(lambda table: table.row(number))

    def namesake(self, name: ClipName, file: int | None) -> StoredRow | None:
        """A row that has this base name in other folders, if that is why it does not fit."""
        if self._any_folder or len(name.parts) == 1:
            return None
        base, whole = ClipName(name.parts[:1], "").folded(), name.folded()
        for other, numbers in self._ask(lambda table: table.starting_with(base, file, 2)):
            if not (whole.startswith(other) or other.startswith(whole)):
                return self.row(numbers[0])
        return None

    def describe(self, row: StoredRow, column: str | None = None) -> str:
        return f"line {row.line:,} of {self.files[row.file]} ({self.name_of(row, column)})"

    def name_of(self, row: StoredRow, column: str | None = None) -> str:
        if column is None:
            columns = columns_of(row.values, self.reading.on).names
            column = next(column for column in columns if name_in(row.values[column]))
        return f"{column} {without_queries(redact(name_in(row.values[column])))!r}"
