"""Takes rows from a table by their numbers, as dicts. Going forward is cheap."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Any

from ..._limits import DECOMPRESSED_BYTES
from .._archive import MemberError
from ._table import Projection, RowBlock, StoredTable, as_damage, as_end_of_shard, damaged

_ROWS_AT_ONCE = 256


class GroupError(MemberError):
    """The rest of a row group cannot be read. `stop` is the first row after it."""

    stop = 0


def has_row(table: StoredTable, row: int) -> bool:
    if row >= table.starts[-1]:
        with as_end_of_shard():
            while row >= table.starts[-1] and table.find_more():
                pass
    return row < table.starts[-1]


class RowCursor:
    """`stop` is the row before which the caller means to end, or 0 for random access."""

    def __init__(self, table: StoredTable, columns: Projection, stop: int) -> None:
        self._table, self._columns, self._stop = table, columns, stop
        self._blocks: Iterator[RowBlock] = iter(())
        self._block: RowBlock | None = None
        self._group = -1
        self._converted: dict[int, dict[str, Any]] = {}

    def values(self, row: int) -> dict[str, Any]:
        """All but the blobs and the paths."""
        if row not in self._converted:
            block = self._block_of(row)
            # Any row may repeat the largest value of a dictionary.
            fitting = DECOMPRESSED_BYTES.value // (block.values.get_total_buffer_size() + 1)
            count = max(min(fitting, _ROWS_AT_ONCE), 1) if self._stop else 1
            some = block.values.slice(row - block.rows.start, count)
            try:
                rows = some.to_pylist() if some.num_columns else [{} for _ in range(len(some))]
            except Exception:  # One row's bad text or date need not cost the others.
                with as_damage():
                    rows = some.slice(0, 1).to_pylist()
            self._converted = dict(enumerate(rows, row))
        return self._converted.pop(row)

    def cell(self, row: int, column: str) -> Any:
        block = self._block_of(row)
        try:
            return block.cells[column](row - block.rows.start)
        except Exception:
            with as_damage():
                raise

    def _block_of(self, row: int) -> RowBlock:
        if self._block is not None and row in self._block.rows:
            return self._block
        table = self._table
        group = bisect.bisect_right(table.starts, row) - 1
        if group != self._group or self._block is None or row < self._block.rows.start:
            self._group = group
            self._blocks = table.blocks(group, self._stop, self._columns)
        self._block, stop = None, table.starts[group + 1]
        try:
            with as_damage():
                self._block = next((it for it in self._blocks if row in it.rows), None)
            if self._block is None or self._block.rows.stop > stop:
                self._block = None
                raise damaged("a row group holds another number of rows than it states")
        except MemberError as error:
            lost = GroupError(f"{error} Its rows {row:,} to {stop - 1:,} cannot be read.")
            lost.stop = stop
            raise lost from None
        return self._block
