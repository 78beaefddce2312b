"""Where a member's data lies, and reading it from there."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._limits import MEMBER_BYTES, check_ratio
from ..errors import ShardError, TruncatedShardError
from ..storage._ranges import Ranges, Window
from ..storage._urls import INDEX_SUFFIX
from ._compression import unzip


class Extent(NamedTuple):
    offset: int
    size: int
    stored_size: int
    method: int = zipfile.ZIP_STORED
    crc: int | None = None
    """The CRC-32 of the data, where the archive or its index has one."""

    @property
    def is_located(self) -> bool:
        return self.method < UNLOCATED


UNLOCATED = 1 << 16
"""The least `method` of a member that only its format can read. The rest of that number is the
offset of its mark, and its `offset` is its number in the shard. Lower methods are zip's."""

CRC_MISMATCH = (
    "it is damaged: its CRC checksum does not match. Copy the shard again. If a tar was changed "
    f"on purpose, delete the {INDEX_SUFFIX} file beside it."
)
_TRUNCATED = "the shard is truncated: it ends inside this member. Copy it again."
_UNREAD_TAIL_BYTES = 1 << 16
_CLOSE_BYTES = 1 << 20  # A request's latency costs more than so many bytes.


def read_member(ranges: Ranges, extent: Extent) -> bytes:
    """A member's whole data, unpacked and checked."""
    MEMBER_BYTES.check(extent.stored_size, "it has {} bytes", ShardError)
    data = ranges.read_at(extent.offset, extent.stored_size)
    if len(data) < extent.stored_size:
        raise TruncatedShardError(_TRUNCATED)
    if extent.method != zipfile.ZIP_STORED and extent.is_located:
        data = unzip(data, extent.method, extent.size)
    if len(data) != extent.size or (extent.crc is not None and zlib.crc32(data) != extent.crc):
        raise ShardError(CRC_MISMATCH)
    return data


def check_together(extents: Sequence[Extent]) -> None:
    """For the members of one sample, which are held at once. Links share their stored bytes."""
    stored_size = sum(extent.stored_size for extent in set(extents))
    check_ratio("its sample", sum(extent.size for extent in extents), stored_size, ShardError)


def open_member(ranges: Ranges, extent: Extent, name: str | None = None) -> Window:
    """A compressed member is unpacked whole. Of any other, only what is asked for is read."""
    if extent.method == zipfile.ZIP_STORED:
        return Window(_Stored(ranges, extent), 0, extent.size, name)
    return open_bytes(read_member(ranges, extent), name)


def open_bytes(data: bytes, name: str | None = None) -> Window:
    return Window(_InMemory(data), 0, len(data), name)


class _InMemory(NamedTuple):
    data: bytes

    def read_at(self, offset: int, count: int) -> bytes:
        return self.data[offset : offset + count]


class Prefetched:
    """Fetches (start, stop) spans at once, in one request where they lie close, and serves them."""

    def __init__(self, ranges: Ranges, spans: Iterable[tuple[int, int]]) -> None:
        merged: list[list[int]] = []
        for start, stop in sorted(spans):
            if merged and start - merged[-1][1] <= _CLOSE_BYTES:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        self._ranges = ranges
        self._parts = [(start, ranges.read_at(start, stop - start)) for start, stop in merged]

    def read_at(self, offset: int, count: int) -> bytes:
        for start, data in self._parts:
            if start <= offset and offset + count <= start + len(data):
                return data[offset - start : offset - start + count]
        return self._ranges.read_at(offset, count)


class _Stored:
    """An uncompressed member. Its CRC is checked once the reads have run from start to end."""

    def __init__(self, ranges: Ranges, extent: Extent) -> None:
        self._ranges = ranges
        self._extent = extent
        self._summed = self._crc = 0

    def read_at(self, offset: int, count: int) -> bytes:
        data = self._fetch(offset, count)
        size, expected = self._extent.size, self._extent.crc
        if expected is not None and offset <= self._summed < offset + count:
            self._crc = zlib.crc32(memoryview(data)[self._summed - offset :], self._crc)
            self._summed = offset + count
            if 0 < size - self._summed <= _UNREAD_TAIL_BYTES:  # A decoder leaves tags unread.
                self._crc = zlib.crc32(self._fetch(self._summed, size - self._summed), self._crc)
                self._summed = size
        if self._summed == size and self._crc != expected:
            raise ShardError(CRC_MISMATCH)
        return data

    def _fetch(self, offset: int, count: int) -> bytes:
        data = self._ranges.read_at(self._extent.offset + offset, count)
        if len(data) < count:
            raise TruncatedShardError(_TRUNCATED)
        return data
