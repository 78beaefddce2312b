"""Reads Parquet. pyarrow reads the footer and most columns, and `_pages.py` those of bytes."""

from __future__ import annotations

import base64
import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..._limits import DECOMPRESSED_BYTES, HEADER_BYTES, check_ratio
from ...errors import ShardError, TruncatedShardError
from ._pages import ByteColumn, Chunk, ChunkFacts, value_at
from ._table import (
    SMALL_GROUP_BYTES,
    Cells,
    Projection,
    Read,
    ReadStream,
    RowBlock,
    StoredTable,
    TableFile,
    cells_of,
    damaged,
    field_type,
    from_memory,
    in_steps,
    is_binary,
    is_most,
    without_extension_types,
)
from ._thrift import read_struct, read_varint

_MAGIC = b"PAR1"
_SCHEMA_KEY = b"\x0cARROW:schema\x18"  # with its length, and the start of the value
_BUFFER_BYTES = 1 << 16
_BLOCK_ROWS, _BLOCK_BYTES = 256, 2 << 20


def _read_footer(file: TableFile) -> bytes:
    tail = file.read_at(file.size - 8, 8) if file.size >= 12 else b""
    if tail.endswith(b"PARE"):
        raise ShardError("it is an encrypted Parquet file. Write it again without encryption.")
    if not tail.endswith(_MAGIC):
        raise TruncatedShardError(
            f"it is truncated: it ends at byte {file.size:,}, without the footer that closes a "
            "Parquet file. Copy it again."
        )
    length = int.from_bytes(tail[:4], "little")
    if length > file.size - 12:
        raise damaged("its footer states a length beyond the file's")
    HEADER_BYTES.check(length, "its footer has {} bytes", ShardError)
    start, *others = file.read_at(file.size - 8 - length, length).split(_SCHEMA_KEY)
    parts = [start, *map(_with_plain_schema, others)]
    # Thrift has other ways to spell that key, which no writer uses.
    return _SCHEMA_KEY.join(part.replace(b"ARROW:schema", b"ARROW:unread") for part in parts)


def _with_plain_schema(data: bytes) -> bytes:
    length, at = read_varint(data, 0)
    schema = without_extension_types(base64.b64decode(data[at : at + length], validate=True))
    return data[:at] + base64.b64encode(schema) + data[at + length :]


def _open(file: pa.NativeFile, footer: pq.FileMetaData | None) -> pq.ParquetReader:
    """`ParquetFile` takes columns by names, in which a dot may or may not lead into a struct."""
    reader = pq.ParquetReader()
    reader.open(
        file,
        metadata=footer,
        buffer_size=_BUFFER_BYTES,
        pre_buffer=False,  # That would take threads, and the whole row group.
        page_checksum_verification=True,
        arrow_extensions_enabled=False,
    )
    return reader


def _leaves_in(kind: pa.DataType) -> int:
    """Parquet stores a column for each field that has no fields itself."""
    return sum(_leaves_in(kind.field(n).type) for n in range(kind.num_fields)) or 1


def _least_bytes(kind: pa.DataType) -> int:
    """What pyarrow allocates for a value of this type, even for a null."""
    if isinstance(kind, pa.FixedSizeBinaryType):
        return int(kind.byte_width)
    inner = sum(_least_bytes(kind.field(n).type) for n in range(kind.num_fields)) or 8
    return int(inner * getattr(kind, "list_size", 1))


class _CheckedChunks:
    """Serves pyarrow the chunks of a row group, each page only after a look at its header."""

    def __init__(self, reads: dict[Chunk, Read]) -> None:
        self._chunks = sorted(reads, key=lambda chunk: chunk.start)
        self._starts = [chunk.start for chunk in self._chunks]
        self._reads: list[Read] = []
        room = SMALL_GROUP_BYTES
        for chunk in self._chunks:
            read, is_held = reads[chunk], chunk.size <= room
            room -= chunk.size * is_held
            held = from_memory(read(chunk.start, chunk.size), chunk.start) if is_held else None
            self._reads.append(held or read)
            self.read_at(chunk.start, min(chunk.size, 1))

    def read_at(self, offset: int, count: int) -> bytes:
        index = bisect.bisect_right(self._starts, offset, hi=len(self._reads)) - 1
        chunk, read = self._chunks[index], self._reads[index]
        while chunk.known < min(offset + count, chunk.stop):
            chunk.find_page(read)
        return read(offset, count)

    def rows_at_once(self, rows: int, least_bytes: int) -> int:
        """Any row may repeat the largest value of a dictionary."""
        size = sum(chunk.unpacked_size for chunk in self._chunks)
        largest = sum(chunk.dictionary.size for chunk in self._chunks if chunk.dictionary)
        by_size = _BLOCK_BYTES * rows // (size + 1)
        return max(
            min(_BLOCK_ROWS, by_size, DECOMPRESSED_BYTES.value // (largest + least_bytes)), 1
        )


class ParquetTable(StoredTable):
    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        data = _read_footer(file)
        whole = _MAGIC + data + len(data).to_bytes(4, "little") + _MAGIC
        parsed = _open(pa.BufferReader(whole), None)
        self._footer = footer = parsed.metadata
        self.schema = parsed.schema_arrow
        # To ask pyarrow about a damaged chunk would abort the process.
        groups = read_struct(data, {4: {1: {3: {2: {}}}}})[0][4]
        self._facts = [[ChunkFacts.of(chunk[3]) for chunk in group[1]] for group in groups]
        counts = [group[3] for group in groups]
        if min(counts, default=0) < 0 or sum(counts) != footer.num_rows:
            raise damaged("its footer's counts of rows disagree")
        check_ratio("its list of rows", 8 * footer.num_rows, file.size, ShardError)
        self._least_bytes = _least_bytes(pa.struct(self.schema))
        check_ratio("one row", self._least_bytes, file.size, ShardError)
        self.starts += itertools.accumulate(counts)
        ends = [0, *itertools.accumulate(_leaves_in(field.type) for field in self.schema)]
        self._leaves = dict(zip(self.schema.names, map(range, ends, ends[1:]), strict=True))

    def _leaf_of(self, name: str, part: str) -> int | None:
        """The stored column of this field of a struct."""
        kind = self.schema.field(name).type
        if field_type(kind, part) is None:
            return None
        before = list(kind)[: kind.get_field_index(part)]
        return self._leaves[name][sum(_leaves_in(field.type) for field in before)]

    def _bytes_leaf(self, name: str) -> int | None:
        kind = self.schema.field(name).type
        if is_binary(kind):
            return self._leaves[name][0]
        inner = field_type(kind, "bytes")
        return self._leaf_of(name, "bytes") if inner is not None and is_binary(inner) else None

    def _chunks(self, group: int, leaves: list[int]) -> dict[int, Chunk]:
        return {leaf: Chunk(self._facts[group][leaf], self.file.size) for leaf in leaves}

    def blocks(self, group: int, stop: int, columns: Projection) -> Iterator[RowBlock]:
        leaves = [leaf for name in columns.values + columns.blobs for leaf in self._leaves[name]]
        leaves += [leaf for it in columns.paths if (leaf := self._leaf_of(it, "path")) is not None]
        chunks = self._chunks(group, sorted(leaves))
        own = {name: self._bytes_leaf(name) for name in columns.blobs}
        paged = {name: it for name, it in own.items() if it is not None and chunks[it].is_plain}
        others = [leaf for leaf in chunks if leaf not in paged.values()]
        reads: dict[int, Read] = dict.fromkeys(chunks, self.file.read_at)
        if chunks and stop:
            reads = self._plan_reading(group, stop, chunks)

        largest = max(paged.values(), key=lambda leaf: chunks[leaf].size, default=None)
        values = {
            name: self._bytes_of(leaf, chunks[leaf], reads[leaf], leaf == largest)
            for name, leaf in paged.items()
        }
        first = self.starts[group]
        for batch in self._batches(group, {leaf: chunks[leaf] for leaf in others}, reads):
            rows, names = range(first, first + len(batch)), batch.schema.names
            cells = {it: cells_of(batch[it]) for it in columns.blobs + columns.paths if it in names}
            for name, value in values.items():
                is_struct = not is_binary(self.schema.field(name).type)
                cells[name] = _joined(value, first - self.starts[group], cells.get(name), is_struct)
            yield RowBlock(rows, batch.select(columns.values), cells)
            first = rows.stop

    def _plan_reading(self, group: int, stop: int, chunks: dict[int, Chunk]) -> dict[int, Read]:
        """Have storage fetch ahead what this lane will read, and nothing else.

        One request follows the largest column. Where the others are small and lie between, it
        runs on through the lane's later row groups.
        """
        start, end = min(it.start for it in chunks.values()), max(it.stop for it in chunks.values())
        wanted = sum(chunk.size for chunk in chunks.values())
        whole = max(sum(facts.size for facts in self._facts[group]), end - start)
        largest = max(chunks.values(), key=lambda chunk: chunk.size)
        first, after = self.starts[group : group + 2]
        is_small = whole <= SMALL_GROUP_BYTES and is_most(wanted, whole)
        if stop < after:
            share = largest.size * (stop - first) // (after - first)
            self.file.read_ahead(largest.start, largest.start + share)
        elif is_small or is_most(largest.size, whole):
            last = self._chunks(bisect.bisect_right(self.starts, stop) - 2, list(chunks))
            until = max(end, *(chunk.stop for chunk in last.values()))
            begin = start if is_small or largest.start - start < 1 << 20 else largest.start
            self.file.read_ahead(begin, until if stop < self.starts[-1] else None)
            if is_small:
                return dict.fromkeys(
                    chunks, from_memory(self.file.read_at(start, end - start), start)
                )
        else:
            self.file.read_ahead(largest.start, largest.stop)
        read = self.file.read_at
        return {
            leaf: read if chunk is largest else in_steps(read, chunk.start, chunk.stop)
            for leaf, chunk in chunks.items()
        }

    def _bytes_of(self, leaf: int, chunk: Chunk, read: Read, has_shortcuts: bool) -> Cells:
        column = ByteColumn(chunk, self._footer.schema.column(leaf).max_definition_level, read)

        def value(row: int) -> bytes | None:
            if self.shortcut:
                return value_at(chunk, read, self.shortcut)
            data = column.value(row)
            self.find_shortcut = int if data is None else column.shortcut
            return data

        return value if has_shortcuts else column.value

    def _batches(
        self, group: int, chunks: dict[int, Chunk], reads: dict[int, Read]
    ) -> Iterator[Any]:
        rows = self.starts[group + 1] - self.starts[group]
        if not chunks:
            yield pa.RecordBatch.from_arrays([pa.nulls(rows)], ["-"]).select([])
            return
        checked = _CheckedChunks({chunk: reads[leaf] for leaf, chunk in chunks.items()})
        reader = _open(
            pa.PythonFile(ReadStream(checked.read_at, self.file.size), "r"), self._footer
        )
        yield from reader.iter_batches(
            checked.rows_at_once(rows, self._least_bytes), [group], list(chunks), use_threads=False
        )


def _joined(value: Cells, first: int, others: Cells | None, is_struct: bool) -> Cells:
    """A column's cells, from its bytes and the rest of its struct."""
    if not is_struct:
        return lambda row: value(first + row)

    def cell(row: int) -> dict[str, Any] | None:
        rest = others(row) if others else {}
        return None if rest is None else {"bytes": value(first + row), **rest}

    return cell
