"""The pages of one Parquet column in one row group, which is called a *chunk*.

A data page has a *level* for each row, which says whether it is null, and then the values. Bytes
are stored each after its length, or else as numbers of entries in the chunk's dictionary page.
"""

from __future__ import annotations

import bisect
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._limits import HEADER_BYTES, check_ratio, check_unpacked
from .._archive import MemberError
from ._codecs import CODECS, PIECE_BYTES, Unpacked, hold, unsnap
from ._table import Read, damaged, within
from ._thrift import read_struct, read_varint

_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_DETAILS = {_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}
_PLAIN, _RLE, _BIT_PACKED, _FROM_DICTIONARY = 0, 3, 4, (2, 8)
_ENCODINGS = {_PLAIN, _RLE, _BIT_PACKED, *_FROM_DICTIONARY}
_SKIP_BITS, _SPARE_BYTES = 20, 66 << 10


class ChunkPage(NamedTuple):
    kind: int
    start: int
    """Where its header ends."""
    stored_size: int
    size: int
    crc: int | None
    details: dict[int, int]
    """The fields of its kind's header. The first is the number of values."""


class ChunkFacts(NamedTuple):
    """What the footer says of a chunk."""

    start: int
    size: int
    unpacked_size: int
    codec: str
    is_plain: bool
    """Whether `ByteColumn` knows its codec and encodings."""

    @classmethod
    def of(cls, fields: dict[int, Any]) -> ChunkFacts:
        """From the fields of a ColumnMetaData, by their numbers in parquet.thrift."""
        start = min(filter(None, (fields[9], fields.get(11))), default=0)
        codec = CODECS.get(fields[4], "")
        is_plain = bool(codec) and _ENCODINGS.issuperset(fields[2])
        return cls(start, fields[7], max(fields[6], 8 * fields[5]), codec, is_plain)


class Chunk:
    """It learns its pages as they are needed, and holds each against our limits."""

    def __init__(self, facts: ChunkFacts, file_size: int) -> None:
        self.start, self.size, self.unpacked_size, self.codec, self.is_plain = facts
        self.stop = self.start + self.size
        if not 0 < self.start <= self.stop <= file_size:
            raise damaged("its footer puts a column outside the file")
        self.dictionary: ChunkPage | None = None
        self.pages: list[ChunkPage] = []
        self.ends: list[int] = []
        """For each data page, the number of values up to its end."""
        self.known = self.start
        """Where the first header lies that has not been read."""

    def find_page(self, read: Read) -> None:
        page = _read_header(read, self.known, self.stop)
        count = page.details.get(1, 0)
        check_unpacked(page.size, page.stored_size, MemberError)
        check_ratio("a page", 8 * count, page.stored_size, MemberError)
        if page.kind == _DICTIONARY:
            self.dictionary = page
        elif page.kind in _DETAILS:
            self.pages.append(page)
            self.ends.append(count + (self.ends[-1] if self.ends else 0))
        self.known = page.start + page.stored_size


def _read_header(read: Read, at: int, stop: int) -> ChunkPage:
    count = 256
    while True:  # Some writers put a page's least and greatest value into its header.
        try:
            fields, length = read_struct(read(at, min(count, stop - at)), {5: {}, 7: {}, 8: {}})
            break
        except IndexError:
            if count >= stop - at:
                raise damaged("a column has fewer pages than its rows need") from None
            HEADER_BYTES.check(count + 1, "a page has a header of {} bytes or more", MemberError)
            count *= 16
    kind, size, stored_size = (fields.get(number, -1) for number in (1, 2, 3))
    details = fields.get(_DETAILS[kind], {}) if kind in _DETAILS else {1: 0}
    if min(kind, size, stored_size, details.get(1, -1)) < 0 or at + length + stored_size > stop:
        raise damaged("a page header makes no sense")
    return ChunkPage(kind, at + length, stored_size, size, fields.get(4), details)


def _read_runs(data: bytes, bits: int, count: int) -> NDArray[np.int64]:
    """`count` numbers from Parquet's mix of repeated and of bit-packed runs."""
    if bits > 32:
        raise damaged("a page's numbers are too wide")
    numbers, at, done = np.empty(count, np.int64), 0, 0
    while done < count:
        header, at = read_varint(data, at)
        if header & 1:
            length, size = min(8 * (header >> 1), count - done), (header >> 1) * bits
            packed = np.unpackbits(np.frombuffer(data[at : at + size], np.uint8), bitorder="little")
            run = packed[: length * bits].reshape(length, bits) @ (1 << np.arange(bits))
        else:
            length, size = min(header >> 1, count - done), (bits + 7) // 8
            run = np.array(int.from_bytes(data[at : at + size], "little"))
        numbers[done : done + length] = run
        at, done = at + size, done + length
    return numbers


class _OpenPage:
    """A page whose checksum has held. Of its values, only those asked for are read."""

    def __init__(self, page: ChunkPage, codec: str, read: Read) -> None:
        self._page, self._codec = page, codec
        stored = within(read, page.start, page.stored_size)
        if page.crc is not None:
            stored = within(hold(_checked(stored, page)), 0, page.stored_size)
        # Version 2 leaves the levels as they are, and may leave the values so too.
        self._levels_size = page.details[5] + page.details[6] if page.kind == _DATA_V2 else 0
        self._stored, stored_size = stored, page.stored_size - self._levels_size
        self._size = page.size - self._levels_size
        self._read, self._unpacked = within(stored, self._levels_size, stored_size), None
        if codec != "UNCOMPRESSED" and page.details.get(7, True):
            self._unpacked = Unpacked(codec, self._read, stored_size, self._size)
            self._read = within(self._unpacked.read_at, 0, self._size)
        elif stored_size != self._size:
            raise damaged("a page states two sizes")
        self._starts = [0]
        self._origin: tuple[int, int] | None = None

    def numbers(self, deepest_level: int) -> tuple[list[int], bool]:
        """Each row's number among the values, or -1 for a null; and whether of the dictionary."""
        details, levels = self._page.details, b""
        if self._page.kind == _DATA_V2:
            levels, encoding = self._stored(details[6], details[5]), details[4]
        else:
            encoding = details[2]
            if deepest_level and details[3] != _RLE:
                raise damaged("a page's levels have an encoding that was given up in 2013")
            if deepest_level:
                levels = self.value(0)
                self._starts = self._starts[1:]
        is_there = np.ones(details[1], np.bool_)
        if deepest_level:
            is_there = _read_runs(levels, deepest_level.bit_length(), details[1]) == deepest_level
        numbers, count = np.full(details[1], -1), int(is_there.sum())
        if encoding in _FROM_DICTIONARY and count:
            data = self._read(self._starts[0], self._size - self._starts[0])
            numbers[is_there] = _read_runs(data[1:], data[0], count)
        elif encoding == _PLAIN or not count:
            numbers[is_there] = np.arange(count)
        else:
            raise damaged("a page has another encoding than its column")
        return numbers.tolist(), encoding != _PLAIN

    def value(self, number: int) -> bytes:
        starts, read, self._origin = self._starts, self._read, None
        while len(starts) <= number + 1:
            starts.append(starts[-1] + 4 + int.from_bytes(read(starts[-1], 4), "little"))
            self._origin = self._unpacked.origin if self._unpacked else (starts[-2], 0)
        return read(starts[number] + 4, starts[number + 1] - starts[number] - 4)

    def shortcut(self) -> int:
        """To the last value: where to start unpacking in the file, and how much to pass over."""
        origin = self._origin
        is_as_column = (self._unpacked is None) == (self._codec == "UNCOMPRESSED")
        if not (origin and is_as_column and self._page.crc is None) or origin[1] >> _SKIP_BITS:
            return 0
        return (self._page.start + self._levels_size + origin[0]) << _SKIP_BITS | origin[1]


def _checked(stored: Read, page: ChunkPage) -> Iterator[bytes]:
    crc = 0
    for offset in range(0, page.stored_size, PIECE_BYTES):
        yield (data := stored(offset, min(PIECE_BYTES, page.stored_size - offset)))
        crc = zlib.crc32(data, crc)
    if crc != (page.crc or 0) & 0xFFFFFFFF:
        raise damaged("the CRC checksum of its page does not match")


def value_at(chunk: Chunk, read: Read, shortcut: int) -> bytes:
    """The value for which `ByteColumn` gave this shortcut, without a look at any page."""
    at, skip = divmod(shortcut, 1 << _SKIP_BITS)
    size, held = chunk.stop - at, bytearray()

    def fetch(offset: int, count: int) -> bytes:
        """Each read may be a request, so it takes enough for Snappy's last tag too."""
        if offset + count > len(held):
            held.extend(read(at + len(held), min(offset + count + _SPARE_BYTES, size) - len(held)))
        return bytes(memoryview(held)[offset : offset + count])

    def unpacked(offset: int, count: int) -> bytes:
        if chunk.codec == "UNCOMPRESSED":
            return within(fetch, 0, size)(offset, count)
        piece = unsnap(within(fetch, 0, size), 0, size, offset + count)[0]
        return bytes(piece[offset : offset + count])

    return unpacked(skip + 4, int.from_bytes(unpacked(skip, 4), "little"))


class ByteColumn:
    """The values of a chunk of bytes that is in no list. A bad page costs only its own rows."""

    def __init__(self, chunk: Chunk, deepest_level: int, read: Read) -> None:
        self._chunk, self._deepest_level, self._read = chunk, deepest_level, read
        self._rows, self._numbers = range(0), list[int]()
        self._page: _OpenPage | MemberError | None = None
        self._dictionary: _OpenPage | None = None

    def value(self, row: int) -> bytes | None:
        if row not in self._rows:
            self._turn_to(row)
        if not isinstance(self._page, _OpenPage):
            raise MemberError(str(self._page))
        if (number := self._numbers[row - self._rows.start]) < 0:
            return None
        return self._page.value(number)

    def shortcut(self) -> int:
        return self._page.shortcut() if isinstance(self._page, _OpenPage) else 0

    def _turn_to(self, row: int) -> None:
        chunk = self._chunk
        while not chunk.ends or chunk.ends[-1] <= row:
            chunk.find_page(self._read)
        index = bisect.bisect_right(chunk.ends, row)
        rows = range(chunk.ends[index - 1] if index else 0, chunk.ends[index])
        self._rows, self._page = range(0), None
        try:
            self._page = self._open(chunk.pages[index])
        except MemberError as error:
            self._page = MemberError(*error.args)
        self._rows = rows

    def _open(self, page: ChunkPage) -> _OpenPage:
        opened = _OpenPage(page, self._chunk.codec, self._read)
        self._numbers, uses_dictionary = opened.numbers(self._deepest_level)
        if not uses_dictionary:
            self._dictionary = None
            return opened
        dictionary = self._chunk.dictionary
        if dictionary is None or max(self._numbers) >= dictionary.details[1]:
            raise damaged("a page refers to a value that its dictionary lacks")
        self._dictionary = self._dictionary or _OpenPage(dictionary, self._chunk.codec, self._read)
        return self._dictionary
