"""What Parquet and Arrow have in common: rows, stored column by column in *row groups*.

Arrow calls a row group a record batch. A *blob* column holds values that may be large, such as
clips. They are taken from the file one at a time, so the size of a row group does not matter.
"""

from __future__ import annotations

import contextlib
import functools
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..._limits import MEMBER_BYTES
from ...errors import ShardAudioError, ShardError
from ...storage._local import local_file_of
from ...storage._ranges import Window
from ...storage._stream import BUFFER_BYTES, PositionedStream, positioned
from .._archive import NO_MEMORY, MemberError

SMALL_GROUP_BYTES = 4 << 20
"""A row group up to this size is read in one piece."""
_STEP_BYTES, _LENGTH_BYTES = 2 << 20, 4

Cells = Callable[[int], Any]
"""A column's value in a row."""
Read = Callable[[int, int], bytes]
"""So many bytes from an offset."""


def damaged(detail: object) -> MemberError:
    return MemberError(f"it is damaged ({str(detail).strip()[:200]}). Copy the shard again.")


@contextlib.contextmanager
def as_damage() -> Iterator[None]:
    """pyarrow reports bad input with many classes, OSError among them."""
    try:
        yield
    except ShardAudioError:
        raise
    except MemoryError:
        raise MemberError(NO_MEMORY) from None
    except Exception as error:
        raise damaged(error) from None


@contextlib.contextmanager
def as_end_of_shard() -> Iterator[None]:
    """As `as_damage`, where more than some rows is lost."""
    try:
        with as_damage():
            yield
    except MemberError as error:
        raise ShardError(*error.args) from None


def without_extension_types(schema: bytes) -> bytes:
    """An encoded Arrow schema, in which each column has just the type that it is stored as.

    pyarrow would hand an extension type's metadata to whatever class was registered for its name.
    """
    return schema.replace(b"ARROW:extension:name", b"ARROW:extension:none")


class TableFile:
    """The shard's bytes. They can be read in any order, and storage is told what comes next."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.move_to(stream)
        self.size = stream.seek(0, io.SEEK_END)
        self.read_ahead(0, 0)

    def move_to(self, stream: IO[bytes]) -> None:
        self._stream, self._raw, self._local = stream, positioned(stream), local_file_of(stream)

    def read_at(self, offset: int, count: int) -> bytes:
        """The stream's buffer would split a large read in two, so that passes it by."""
        if not 0 <= offset <= offset + count <= self.size:
            raise damaged("it refers to bytes outside the file")
        if self._local is not None:
            data = self._local.peek_at(offset, count)
            if count != _LENGTH_BYTES or len(data) < count:  # A length is followed by its value.
                self._local.require_same(offset, data)
            if len(data) == count:
                return data
        elif count >= BUFFER_BYTES and isinstance(self._raw, Window):
            return self._raw.read_at(offset, count)
        self._stream.seek(offset)
        return self._stream.read(count)

    def read_ahead(self, start: int, stop: int | None) -> None:
        if self._raw is not None:
            self._raw.read_ahead(start, stop)


class ReadStream(PositionedStream):
    """`size` bytes as a file, for pyarrow."""

    def __init__(self, read: Read, size: int) -> None:
        self._read, self._size = read, size

    def _end(self) -> int:
        return self._size

    def read(self, size: int = -1) -> bytes:
        left = max(self._size - self._position, 0)
        data = self._read(self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data


def within(read: Read, start: int, size: int) -> Read:
    """So many of `read`'s bytes, counted from `start`."""

    def read_part(offset: int, count: int) -> bytes:
        if not 0 <= offset <= offset + count <= size:
            raise damaged("a value runs past the end of its page")
        if count > MEMBER_BYTES.value:
            MEMBER_BYTES.check(count, "it has {} bytes", MemberError)
        return read(start + offset, count)

    return read_part


def in_steps(read: Read, start: int, stop: int) -> Read:
    """For a column that storage does not fetch ahead: it is read in few and large requests."""

    @functools.lru_cache(maxsize=2)
    def step(at: int) -> memoryview:
        return memoryview(read(at, min(_STEP_BYTES, stop - at)))

    def read_part(offset: int, count: int) -> bytes:
        if count > _STEP_BYTES or not start <= offset <= offset + count <= stop:
            return read(offset, count)
        starts = range(offset - (offset - start) % _STEP_BYTES, offset + count, _STEP_BYTES)
        return b"".join([step(at)[max(offset - at, 0) : offset + count - at] for at in starts])

    return read_part


def from_memory(data: Any, start: int = 0) -> Read:
    """Reads a buffer whose first byte has the offset `start`."""
    view = memoryview(data or b"")
    return lambda offset, count: view[offset - start : offset - start + count].tobytes()


class Projection(NamedTuple):
    """The columns to read."""

    values: list[str]
    blobs: list[str]
    paths: list[str]
    """Structs of which only the field `path` is needed."""


class RowBlock(NamedTuple):
    """Some rows of a row group. `cells` count from the first of them."""

    rows: range
    values: pa.RecordBatch
    cells: dict[str, Cells]
    """For the blobs and the paths."""


class StoredTable(ABC):
    schema: pa.Schema
    shortcut = 0
    """Set by whoever reads a row: a number that leads straight to its largest blob, or 0."""
    find_shortcut: Callable[[], int] = int
    """Gives that number for the last row that was read without one."""

    def __init__(self, file: TableFile) -> None:
        self.file = file
        self.starts = [0]
        """The first row of each row group that is known so far, and the row after the last."""

    def find_more(self) -> bool:
        """Add to `starts`, if there is another row group."""
        return False

    @abstractmethod
    def blocks(self, group: int, stop: int, columns: Projection) -> Iterator[RowBlock]:
        """All rows of a row group.

        The reader means to go on until the row `stop` of the file. 0 means random access.
        """


def is_most(part: int, whole: int) -> bool:
    """Whether it pays to fetch so many bytes for the sake of a part of them."""
    return 10 * part >= 9 * whole


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def field_type(kind: pa.DataType, name: str) -> pa.DataType | None:
    is_there = isinstance(kind, pa.StructType) and kind.get_field_index(name) >= 0
    return kind.field(name).type if is_there else None


def cells_of(array: pa.Array, open_buffer: Callable[[pa.Buffer], Read] = from_memory) -> Cells:
    """As `to_pylist`, but lists of floats are arrays. They and bytes come through `open_buffer`."""
    cells = _valid_cells(array, open_buffer)
    if (bitmap := array.buffers()[0]) is None or not array.null_count:
        return cells
    bits, first = np.frombuffer(bitmap, np.uint8), array.offset
    return lambda row: cells(row) if bits[(first + row) >> 3] >> ((first + row) & 7) & 1 else None


def _valid_cells(array: pa.Array, open_buffer: Callable[[pa.Buffer], Read]) -> Cells:
    kind = array.type
    if isinstance(kind, pa.StructType):
        fields = {it.name: cells_of(array.field(n), open_buffer) for n, it in enumerate(kind)}
        return lambda row: {name: cells(row) for name, cells in fields.items()}
    if not len(array) or not (is_list(kind) or kind in (pa.binary(), pa.large_binary())):
        return lambda row: array[row].as_py()
    if isinstance(kind, pa.FixedSizeListType):
        ends = kind.list_size * np.arange(array.offset, array.offset + len(array) + 1)
    else:
        width = 8 if isinstance(kind, pa.LargeListType) or kind == pa.large_binary() else 4
        ends = np.frombuffer(array.buffers()[1], f"<i{width}", len(array) + 1, width * array.offset)

    def span(row: int, unit: int = 1) -> tuple[int, int]:
        start, stop = ends[row : row + 2].tolist()
        return start * unit, (stop - start) * unit

    if not is_list(kind):
        read = open_buffer(array.buffers()[2])
        return lambda row: read(*span(row))
    items = array.values
    if pa.types.is_floating(items.type) and not items.null_count and not items.offset:
        read, size = open_buffer(items.buffers()[1]), items.type.byte_width
        return lambda row: np.frombuffer(read(*span(row, size)), f"<f{size}")
    cells = cells_of(items, open_buffer)
    return lambda row: [cells(item) for item in range(*ends[row : row + 2].tolist())]
