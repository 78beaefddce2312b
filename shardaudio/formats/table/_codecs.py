"""Unpacks a Parquet page a piece at a time.

Writers put up to 1,024 clips in a page, and pyarrow would hold that several times over.
"""

from __future__ import annotations

import functools
import re
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from ...errors import StorageError
from ._table import Read, ReadStream, damaged
from ._thrift import read_varint

CODECS = {0: "UNCOMPRESSED", 1: "SNAPPY", 2: "GZIP", 4: "BROTLI", 6: "ZSTD", 7: "LZ4"}
PIECE_BYTES = 1 << 18
"""A multiple of the 64 KiB that Snappy's writers compress apart from each other."""
_HELD_BYTES = 16 << 20
_WINDOW_BYTES = 1 << 16
_MANY_TAGS = 1000
_SNAPPY = pa.Codec("snappy")
_LONG_COPIES = re.compile(rb"(?:\xfe..)+", re.DOTALL)  # of 64 bytes each, as in FLAC's padding
_LZ4_END = b"\xc0" + bytes(12)  # A block has to end in literals.

Piece = tuple[bytes | pa.Buffer, int | None]
"""Unpacked bytes, and the offset of the stored ones if unpacking can begin there."""


def hold(pieces: Iterable[bytes | pa.Buffer]) -> Read:
    """Keep these bytes: in memory if they are few, and otherwise in a temporary file."""
    file = tempfile.SpooledTemporaryFile(_HELD_BYTES)  # noqa: SIM115

    def read(offset: int, count: int) -> bytes:
        file.seek(offset)
        return file.read(count)

    weakref.finalize(read, file.close)
    for piece in pieces:
        try:
            file.write(piece)
        except OSError as error:
            raise StorageError(
                f"a large page cannot be kept in the temporary folder ({error}). Name a writable "
                "folder with room for it in TMPDIR."
            ) from None
    return read


class Unpacked:
    """Reads forward through a page. Only once a reader turns back is the whole page kept."""

    def __init__(self, codec: str, read: Read, stored_size: int, size: int) -> None:
        self._unpack = functools.partial(_pieces_of, codec, read, stored_size, size)
        self._pieces = self._unpack()
        self._piece, self._start = memoryview(b""), 0
        self._stored_at: int | None = None
        self._held: Read | None = None
        self.origin: tuple[int, int] | None = None
        """Of the last read: the offset of its first piece, and the bytes before it in there."""

    def read_at(self, offset: int, count: int) -> bytes:
        if offset < self._start and self._held is None:
            self._held = hold(piece for piece, _ in self._unpack())
        self.origin = None
        if self._held is not None:
            return self._held(offset, count)
        if (skip := offset - self._start) + count <= len(self._piece):
            self.origin = None if self._stored_at is None else (self._stored_at, skip)
            return self._piece[skip : skip + count].tobytes()
        parts: list[memoryview] = []
        while count:
            if (skip := offset - self._start) >= len(self._piece):
                self._next_piece()
                continue
            if not parts and self._stored_at is not None:
                self.origin = self._stored_at, skip
            parts.append(self._piece[skip : skip + count])
            offset, count = offset + len(parts[-1]), count - len(parts[-1])
        return b"".join(parts)

    def _next_piece(self) -> None:
        piece, self._stored_at = next(self._pieces, (None, None))
        if piece is None:
            raise damaged("its page does not unpack")
        self._start += len(self._piece)
        self._piece = memoryview(piece)


def _pieces_of(codec: str, read: Read, stored_size: int, size: int) -> Iterator[Piece]:
    """The last piece is given only once the codec has had its say on the end of the page."""
    pieces = _UNPACKERS[codec](codec, read, stored_size, size)
    for piece in pieces:
        size -= len(piece[0])
        if size < 0 or (not size and next(pieces, None)):
            break
        yield piece
    else:
        if not size:
            return
    raise damaged("a page does not unpack to the size that it states")


def _streamed(codec: str, read: Read, stored_size: int, size: int) -> Iterator[Piece]:
    stream = pa.CompressedInputStream(ReadStream(read, stored_size), codec.lower())
    while piece := stream.read(PIECE_BYTES):
        yield piece, None


def unsnap(read: Read, at: int, stop: int, wanted: int) -> tuple[pa.Buffer, int, int]:
    """Unpack Snappy's tags from `at` until they give `wanted` bytes or more.

    Returns those, where the next tag starts, and the number of tags.
    """
    data = read(at, min(wanted + 64, stop - at))
    used = size = tags = 0
    last = len(data) - 5
    while size < wanted:
        if used > last:
            more = min(used + wanted - size + 64, stop - at) - len(data)
            data += read(at + len(data), max(more, 0))
            last = len(data) - 5
        tag = data[used]
        tags += 1
        if tag == 0xFE and (run := _LONG_COPIES.match(data, used)):
            count = min((run.end() - used) // 3, -((size - wanted) // 64))
            used, size = used + 3 * count, size + 64 * count
        elif tag & 3 == 1:
            used, size = used + 2, size + (tag >> 2 & 7) + 4
        elif tag & 3:
            used, size = used + (3 if tag & 3 == 2 else 5), size + (tag >> 2) + 1
        elif tag < 0xF0:  # a literal
            used, size = used + (tag >> 2) + 2, size + (tag >> 2) + 1
        else:  # one whose length follows the tag
            start = used + (tag >> 2) - 58
            length = int.from_bytes(data[used + 1 : start], "little") + 1
            used, size = start + length, size + length
    rest = read(at + len(data), used - len(data)) if used > len(data) else b""
    block = b"".join([_varint(size), memoryview(data)[:used], rest])
    return _SNAPPY.decompress(block, size), at + used, tags


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )


def _snappy(codec: str, read: Read, stored_size: int, size: int) -> Iterator[Piece]:
    """Snappy has no streams, but a run of its tags is valid alone if none refers further back."""
    stated, at = read_varint(read(0, min(5, stored_size)), 0)
    done = 0
    while done < stated == size:
        try:
            piece, end, tags = unsnap(read, at, stored_size, min(PIECE_BYTES, size - done))
        except OSError as error:
            if type(error) is not OSError:  # It is not pyarrow's.
                raise
            whole = pa.decompress(read(0, stored_size), size, "snappy")
            yield whole[done:], None
            return
        yield piece, at
        at, done = end, done + len(piece)
        if tags > _MANY_TAGS and 0 < size - done <= 2 * _HELD_BYTES and not done % _WINDOW_BYTES:
            # As in WAV. To count them would take many times as long as to unpack them.
            with_rest = _varint(size - done) + read(at, stored_size - at)
            try:
                yield pa.decompress(with_rest, size - done, "snappy"), None
                return
            except OSError:
                continue


def _lz4(codec: str, read: Read, stored_size: int, size: int) -> Iterator[Piece]:
    """LZ4 has no streams here either. Each run of its sequences is made a block of its own, with
    the 64 KiB that it may refer to put in front as literals."""
    if size <= _HELD_BYTES:
        yield pa.decompress(read(0, stored_size), size, "lz4_raw"), None
        return
    at, window = 0, b""
    while at < stored_size:
        literals, match, at = _lz4_token(read, at, stored_size)
        while literals > PIECE_BYTES or (literals and at + literals >= stored_size):
            piece = read(at, min(literals, PIECE_BYTES))
            yield piece, None
            at, literals = at + len(piece), literals - len(piece)
            window = (window + piece)[-_WINDOW_BYTES:]
        if at >= stored_size:
            return
        data = read(at, min(literals + PIECE_BYTES, stored_size - at))
        used, length = _lz4_run(data, literals, match)
        more, last = divmod(len(window) + literals - 15, 255)
        token = bytes([min(len(window) + literals, 15) << 4 | match])
        token += b"\xff" * more + bytes([last]) if more >= 0 else b""
        block = b"".join([token, window, data[:used], _LZ4_END])
        if len(window) + length > size:
            raise damaged("a page does not unpack to the size that it states")
        unpacked = pa.decompress(block, len(window) + length + 12, "lz4_raw", asbytes=True)[:-12]
        yield unpacked[len(window) :], None
        at, window = at + used, unpacked[-_WINDOW_BYTES:]


def _lz4_token(read: Read, at: int, stop: int) -> tuple[int, int, int]:
    """The number of literals, the match's half of the token, and where the literals start."""
    literals, match = divmod(read(at, 1)[0], 16)
    byte = 255 if literals == 15 else 0
    while byte == 255:
        data = read(at + 1, min(1024, stop - at - 1))
        count = len(data[:-1]) - len(data[:-1].lstrip(b"\xff"))
        byte = data[count]
        at, literals = at + count + 1, literals + 255 * count + byte
    return literals, match, at + 1


def _lz4_run(data: bytes, literals: int, match: int) -> tuple[int, int]:
    """The stored and the unpacked size of the whole sequences in `data`, which lacks a token."""
    at = size = 0
    whole = 0, 0
    try:
        while size < PIECE_BYTES:
            at, size = at + literals + 2, size + literals + match + 4
            byte = 255 if match == 15 else 0
            while byte == 255:
                at, size = at + 1, size + (byte := data[at])
            literals, match = divmod(data[at], 16)
            whole, at = (at, size), at + 1
            byte = 255 if literals == 15 else 0
            while byte == 255:
                at, literals = at + 1, literals + (byte := data[at])
    except IndexError:
        if not whole[0]:
            raise
    return whole


_UNPACKERS: dict[str, Callable[[str, Read, int, int], Iterator[Piece]]] = {
    "SNAPPY": _snappy,
    "LZ4": _lz4,
    **dict.fromkeys(("GZIP", "ZSTD", "BROTLI"), _streamed),
}
