"""The container of indexes and label tables: verified at each read.

A file can rot long after it was opened, so one check at the start would not do. Little-endian:

    header    "shardaudio\\n\\0", u32 version, u64 size of the payload, its 16-byte BLAKE2b
    payload
    table     a u32 CRC-32 for each 1,024 bytes of the payload, seeded with the header's CRC-32
"""

from __future__ import annotations

import hashlib
import io
import mmap
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from ._local import Descriptor

_MAGIC = b"shardaudio\n\0"
_VERSION = 1
_HEADER = struct.Struct("<12sIQ16s")
HEADER_BYTES = _HEADER.size
_BLOCK = 1024
_STEP = 1024 * _BLOCK


class BadCopyError(Exception):
    """A stored file is missing, damaged, or of a version that we do not know. Make it again."""


def _crcs(data: bytes, seed: int) -> bytes:
    view = memoryview(data)
    crcs = [zlib.crc32(view[at : at + _BLOCK], seed) for at in range(0, len(view), _BLOCK)]
    return struct.pack(f"<{len(crcs)}I", *crcs)


def seal(file: BinaryIO) -> None:
    """Finish a file whose payload was written after HEADER_BYTES of room."""
    size = file.seek(0, os.SEEK_END) - HEADER_BYTES

    def steps() -> Iterator[bytes]:
        for offset in range(0, size, _STEP):
            file.seek(HEADER_BYTES + offset)
            yield file.read(min(_STEP, size - offset))

    digest = hashlib.blake2b(digest_size=16)
    for data in steps():
        digest.update(data)
    header = _HEADER.pack(_MAGIC, _VERSION, size, digest.digest())
    for data in steps():
        file.seek(0, os.SEEK_END)
        file.write(_crcs(data, zlib.crc32(header)))
    file.seek(0)
    file.write(header)
    file.flush()


def pack(*payload: bytes | bytearray | memoryview) -> bytes:
    file = io.BytesIO()
    file.writelines([bytes(HEADER_BYTES), *payload])
    seal(file)
    return file.getvalue()


def _open(source: str | bytes, mapped: bool) -> tuple[Callable[[int, int], bytes], int]:
    """A function of offset and count, and the size."""
    if isinstance(source, bytes):
        return lambda offset, count: source[offset : offset + count], len(source)
    if not mapped:
        descriptor = Descriptor(io.FileIO(source))
        return descriptor.read_at, descriptor.stat().st_size
    with io.FileIO(source) as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def read_at(offset: int, count: int) -> bytes:
        # Touching a mapped page that the file has lost would kill the process.
        return data[offset : offset + count] if data.size() >= len(data) else b""

    return read_at, len(data)


class CheckedFile:
    def __init__(self, source: str | bytes, mapped: bool = True) -> None:
        """`source` is a path, or the content. The pages of a `mapped` file count as resident."""
        try:
            self._read_at, length = _open(source, mapped)
            header = self._read_at(0, HEADER_BYTES)
            magic, version, size, digest = _HEADER.unpack(header)
        except (OSError, ValueError, struct.error) as error:
            raise BadCopyError from error
        self.size: int = size
        self.digest: bytes = digest
        self._seed = zlib.crc32(header)
        whole = HEADER_BYTES + size + 4 * -(-size // _BLOCK)
        if (magic, version, length) != (_MAGIC, _VERSION, whole):
            raise BadCopyError

    def read(self, offset: int, count: int) -> bytes:
        if not 0 <= offset <= offset + count <= self.size:
            raise BadCopyError
        first, stop = offset // _BLOCK, -(-(offset + count) // _BLOCK)
        start = first * _BLOCK
        length = min(stop * _BLOCK, self.size) - start
        try:
            data = self._read_at(HEADER_BYTES + start, length)
            crcs = self._read_at(HEADER_BYTES + self.size + 4 * first, 4 * (stop - first))
        except OSError as error:  # A bad sector, or a file that another machine has replaced.
            raise BadCopyError from error
        if len(data) != length or _crcs(data, self._seed) != crcs:
            raise BadCopyError
        return data[offset - start : offset - start + count]

    def verify(self) -> None:
        for offset in range(0, self.size, _STEP):
            self.read(offset, min(_STEP, self.size - offset))
