"""One cached shard. It can be read while it is being written. Little-endian:

    header   "shardaudio cache", u32 version, u64 size of the shard, the 32 bytes of its key
    blocks   65,536 bytes of the shard (the last may have fewer), then their u32 CRC-32

A block's CRC is seeded with that of the header and the block's u64 number, so a block holds only
in its own place in its own file.
"""

from __future__ import annotations

import io
import struct
import zlib
from typing import NamedTuple

from .._local import PooledFile

BLOCK_BYTES = 1 << 16
_MAGIC, _VERSION = b"shardaudio cache", 1
_HEADER = struct.Struct("<16sIQ32s")
_CRC_BYTES = 4
_RECORD_BYTES = BLOCK_BYTES + _CRC_BYTES


class DamagedCopyError(Exception):
    pass


def file_bytes(size: int) -> int:
    """What a shard of this size takes in the cache."""
    return _HEADER.size + size + _CRC_BYTES * -(-size // BLOCK_BYTES)


class Identity(NamedTuple):
    url_digest: bytes
    version_digest: bytes
    size: int

    def header(self) -> bytes:
        return _HEADER.pack(_MAGIC, _VERSION, self.size, self.url_digest + self.version_digest)


def _crc(header: bytes, number: int, block: bytes | memoryview) -> bytes:
    seed = zlib.crc32(header + number.to_bytes(8, "little"))
    return zlib.crc32(block, seed).to_bytes(_CRC_BYTES, "little")


class CopyReader:
    def __init__(self, file: PooledFile, identity: Identity) -> None:
        self.file = file
        self._header, self._size = identity.header(), identity.size
        self._number, self._block = -1, memoryview(b"")

    def is_sound(self) -> bool:
        """Whether it has a finished copy's header and length."""
        descriptor = self.file.descriptor()
        is_whole = descriptor.stat().st_size == file_bytes(self._size)
        return is_whole and descriptor.read(0, _HEADER.size) == self._header

    def filled(self) -> int:
        """About how many of the shard's bytes are there."""
        return self.file.descriptor().stat().st_size // _RECORD_BYTES * BLOCK_BYTES

    def read(self, position: int) -> memoryview | None:
        """From there to the end of its block, verified. None if the file does not reach so far."""
        number, skip = divmod(position, BLOCK_BYTES)
        if number != self._number:
            count = min(BLOCK_BYTES, self._size - number * BLOCK_BYTES)
            offset = _HEADER.size + number * _RECORD_BYTES
            try:
                record = self.file.descriptor().read(offset, count + _CRC_BYTES)
            except OSError:
                raise DamagedCopyError from None
            if len(record) < count + _CRC_BYTES:
                return None
            block = memoryview(record)[:count]
            if _crc(self._header, number, block) != record[count:]:
                raise DamagedCopyError
            self._number, self._block = number, block
        return self._block[skip:]


class CopyWriter:
    def __init__(self, file: io.FileIO, identity: Identity) -> None:
        self.file = file
        self._header, self._size = identity.header(), identity.size
        self._number, self._rest = 0, b""

    def write(self, data: bytes) -> None:
        view = memoryview(self._rest + data)
        parts: list[bytes | memoryview] = []
        while 0 < (count := min(BLOCK_BYTES, self._size - self._number * BLOCK_BYTES)) <= len(view):
            parts += [] if self._number else [self._header]
            parts += [view[:count], _crc(self._header, self._number, view[:count])]
            view, self._number = view[count:], self._number + 1
        self._rest = bytes(view)
        records = memoryview(b"".join(parts))
        while records:
            records = records[self.file.write(records) :]
