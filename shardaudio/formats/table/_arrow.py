"""Reads Arrow's stream form, which `save_to_disk` writes, and its file form, which adds a footer.

A stream is a series of *messages*: the schema, then dictionaries and record batches. Each has a
header in FlatBuffers and a body. pyarrow would read a body whole, so it gets one that is still
blank. Its arrays then show where each column lies, and only what is needed is filled in.
"""

from __future__ import annotations

import bisect
import functools
import mmap
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa

from ..._limits import HEADER_BYTES, check_ratio, check_unpacked
from ...errors import ShardError, TruncatedShardError
from .._archive import MemberError
from ._table import (
    SMALL_GROUP_BYTES,
    Cells,
    Projection,
    Read,
    RowBlock,
    StoredTable,
    TableFile,
    cells_of,
    damaged,
    from_memory,
    in_steps,
    is_most,
    within,
    without_extension_types,
)

_MAGIC, _CONTINUES = b"ARROW1", b"\xff\xff\xff\xff"
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3


class _FlatTable(NamedTuple):
    """A table of FlatBuffers. Its fields go by their numbers in Arrow's Message.fbs."""

    data: bytes
    at: int

    def _read(self, form: str, at: int) -> int:
        if at < 0:
            raise damaged("a message's header makes no sense")
        return int(struct.unpack_from(f"<{form}", self.data, at)[0])

    def find(self, field: int) -> int | None:
        fields = self.at - self._read("i", self.at)
        is_listed = 4 + 2 * field < self._read("H", fields)
        offset = self._read("H", fields + 4 + 2 * field) if is_listed else 0
        return self.at + offset if offset else None

    def number(self, field: int, form: str = "q") -> int:
        return 0 if (at := self.find(field)) is None else self._read(form, at)

    def child(self, field: int) -> _FlatTable:
        at = self.find(field) or -1
        return _FlatTable(self.data, at + self._read("I", at))

    def structs(self, field: int, form: str = "<qq") -> list[tuple[int, ...]]:
        if self.find(field) is None:
            return []
        at = self.child(field).at
        size = struct.calcsize(form) * self._read("I", at)
        return list(struct.iter_unpack(form, self.data[at + 4 : at + 4 + size]))


class _Message(NamedTuple):
    start: int
    header: bytes
    kind: int
    content: _FlatTable
    body_size: int

    @property
    def body(self) -> int:
        return self.start + len(self.header)

    @property
    def stop(self) -> int:
        return self.body + self.body_size

    @property
    def batch(self) -> _FlatTable:
        return self.content.child(1) if self.kind == _DICTIONARY else self.content

    @property
    def is_compressed(self) -> bool:
        return self.batch.find(3) is not None


class ArrowTable(StoredTable):
    def __init__(self, file: TableFile) -> None:
        super().__init__(file)
        self._listed: list[int] | None = None
        """In the file form: where the messages start that are still to come, the next one last."""
        self._next: int | None = 0
        if file.read_at(0, min(len(_MAGIC), file.size)) == _MAGIC:
            header = self._read_footer()
        elif (schema := self._message_at(0)) and schema.kind == _SCHEMA:
            header, self._next = schema.header, schema.stop
        else:
            raise damaged("it does not start with a schema")
        self._schema = without_extension_types(header)
        self.schema = pa.ipc.open_stream(self._schema).schema
        self._dictionaries: list[_Message] = []
        self._batches: list[tuple[_Message, list[_Message]]] = []

    def _cut(self) -> TruncatedShardError:
        return TruncatedShardError(
            f"it is truncated: it ends at byte {self.file.size:,}, without the mark that closes an "
            "Arrow file. Copy it again."
        )

    def _read_footer(self) -> bytes:
        """Returns its schema as a message. Polars writes none at the start of the file."""
        size = self.file.size
        tail = self.file.read_at(size - 10, 10) if size >= 18 else b""
        if not tail.endswith(_MAGIC):
            raise self._cut()
        length = int.from_bytes(tail[:4], "little")
        data = self.file.read_at(size - 10 - length, min(length, HEADER_BYTES.value))
        HEADER_BYTES.check(length, "its footer has {} bytes", ShardError)
        footer = _FlatTable(data, int.from_bytes(data[:4], "little"))
        blocks = footer.structs(2, "<q16x") + footer.structs(3, "<q16x")
        self._listed = [start for (start,) in reversed(blocks)]
        # A root, a list of three fields, and the table: where the schema is, the version, the kind.
        fields = 16, 10, 12, 8, 10, 4, 12, 12 + footer.child(1).at, footer.number(0, "H"), _SCHEMA
        message = struct.pack("<I5H2xiIHB5x", *fields) + data + bytes(-length % 8)
        return _CONTINUES + len(message).to_bytes(4, "little") + message

    def _message_at(self, start: int) -> _Message | None:
        """None for the mark at the end."""
        if start + 8 > self.file.size:
            raise self._cut()
        mark, length = struct.unpack("<4sI", self.file.read_at(start, 8))
        if mark != _CONTINUES:
            raise damaged(f"no message starts at byte {start:,}")
        if not length:
            return None
        if start + 8 + length > self.file.size:
            raise self._cut()
        HEADER_BYTES.check(length, "a message has a header of {} bytes", ShardError)
        header = self.file.read_at(start, 8 + length)
        root = _FlatTable(header, 8 + int.from_bytes(header[8:12], "little"))
        message = _Message(start, header, root.number(1, "B"), root.child(2), root.number(3, "Q"))
        if message.stop > self.file.size:
            raise self._cut()
        return message

    def find_more(self) -> bool:
        while self._next is not None and self._listed != []:
            start = self._listed[-1] if self._listed else self._next
            if (message := self._message_at(start)) is None:
                if self._listed or start + 8 < self.file.size:
                    raise damaged("more follows the mark of its end; were two files joined?")
                break
            if message.kind not in (_DICTIONARY, _BATCH):
                raise damaged(f"the message at byte {message.start:,} holds no rows")
            values = sum(max(length, 0) for length, _ in message.batch.structs(1))
            rows = message.batch.number(0, "Q")
            size = 8 * max(rows, values)  # Even a null, which is stored in no bytes, takes memory.
            check_ratio("a record batch", size, message.stop - message.start, ShardError)
            self._next = message.stop
            if self._listed:
                self._listed.pop()
            if message.kind == _BATCH:
                self._batches.append((message, self._dictionaries))
                self.starts.append(self.starts[-1] + rows)
                return True
            name, is_addition = message.content.number(0), message.content.number(2, "B")
            kept = [it for it in self._dictionaries if is_addition or it.content.number(0) != name]
            self._dictionaries = [*kept, message]
        self._next = None
        return False

    def _whole(self, message: _Message) -> bytes:
        data = self.file.read_at(message.start, message.stop - message.start)
        if message.is_compressed:  # Each buffer starts with the size that it unpacks to.
            places = [len(message.header) + at for at, size in message.batch.structs(2) if size]
            size = sum(max(struct.unpack_from("<q", data, at)[0], 0) for at in places)
            check_unpacked(size, message.body_size, MemberError)
        return data

    def blocks(self, group: int, stop: int, columns: Projection) -> Iterator[RowBlock]:
        message, dictionaries = self._batches[group]
        rows = range(*self.starts[group : group + 2])
        before = b"".join([self._schema, *map(self._whole, dictionaries)])
        last = bisect.bisect_left(self.starts, stop) - 1
        until = self._batches[last][0].stop if last < len(self._batches) else None
        is_small = message.body_size <= SMALL_GROUP_BYTES and stop >= rows.stop
        if message.is_compressed or (is_small and columns.blobs):
            if stop:
                self.file.read_ahead(message.start, until)
            batch = _parse(before + self._whole(message), columns)
            cells = _cells(batch, columns, from_memory)
        else:
            batch, cells, largest = self._hollow(before, message, columns, bool(stop))
            if stop:  # One request follows the largest blobs, and runs on if little else is there.
                runs_on = is_most(len(largest), message.body_size)
                self.file.read_ahead(largest.start, until if runs_on else largest.stop)
        batch.validate(full=True)
        yield RowBlock(rows, batch.select(columns.values), cells)

    def _hollow(
        self, before: bytes, message: _Message, columns: Projection, is_in_order: bool
    ) -> tuple[pa.RecordBatch, dict[str, Cells], range]:
        """A batch whose blobs stay in the file, and where the largest column of them lies.

        Memory that is never touched costs nothing.
        """
        headers = before + message.header
        memory = mmap.mmap(-1, len(headers) + message.body_size, access=mmap.ACCESS_COPY)
        memory[: len(headers)] = headers
        buffer = pa.py_buffer(memory)
        body, batch = buffer.address + len(headers), _parse(buffer, columns)
        read_body = within(self.file.read_at, message.body, message.body_size)
        left_in_file: dict[int, range] = {}

        def open_buffer(part: pa.Buffer | None) -> Read:
            if not part:
                return from_memory(b"")
            start = message.body + part.address - body
            left_in_file[part.address] = extent = range(start, start + part.size)
            read = within(read_body, part.address - body, part.size)
            stepwise = in_steps(read, 0, part.size) if is_in_order else read
            return lambda at, count: (read if extent is largest else stepwise)(at, count)

        cells = _cells(batch, columns, open_buffer)
        largest = max(left_in_file.values(), key=len, default=range(0))
        for column in batch.columns:
            for part in column.buffers():
                if part and part.address not in left_in_file:
                    at = part.address - buffer.address
                    memory[at : at + part.size] = read_body(part.address - body, part.size)
        return batch, cells, largest


def _parse(stream: bytes | pa.Buffer, columns: Projection) -> pa.RecordBatch:
    """The one record batch of a stream, with the wanted columns and paths."""
    reader = pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
    whole = reader.read_next_batch()
    whole.validate()  # Without this, taking a field from a damaged struct aborts the process.
    batch = whole.select(columns.values + columns.blobs)
    for name in columns.paths:
        batch = batch.append_column(name, whole[name].field("path"))
    return batch


def _cells(
    batch: pa.RecordBatch, columns: Projection, open_buffer: Callable[[pa.Buffer], Read]
) -> dict[str, Cells]:
    cells = {name: cells_of(batch[name], open_buffer) for name in columns.blobs}
    for name in columns.paths:
        cells[name] = functools.partial(_path_in, batch[name])
    return cells


def _path_in(paths: pa.Array, row: int) -> dict[str, str | None]:
    return {"path": paths[row].as_py()}
