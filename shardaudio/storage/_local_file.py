"""A local shard as a stream that gives one version of the file, or an error."""

from __future__ import annotations

import functools
import io
import os
import stat
from typing import Any

from ._budget import Share
from ._descriptors import PooledFile
from ._local import changed_while_read, open_file, require_unchanged
from ._stream import BUFFER_BYTES, PositionedStream

_COMPARED_BYTES = 4096


def open_local(path: str, share: Share | None = None) -> io.BufferedReader:
    file = open_file(path)
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # Such as a named pipe.
        return io.BufferedReader(file, BUFFER_BYTES)
    raw = LocalFile(file, share)
    return io.BufferedReader(raw, raw.buffer_bytes(BUFFER_BYTES))


def local_file_of(stream: Any) -> LocalFile | None:
    """A file on a disk is cheap to pass over twice. A cached shard is not one."""
    raw = getattr(stream, "raw", None)
    return raw if isinstance(raw, LocalFile) else None


def _open_again(path: str, first: os.stat_result) -> io.FileIO:
    file = open_file(path)
    if not os.path.samestat(os.fstat(file.fileno()), first):
        file.close()
        raise changed_while_read()
    return file


class LocalFile(PositionedStream):
    """A read from the stream is followed by a look at the file's size and time."""

    def __init__(self, file: io.FileIO, share: Share | None = None) -> None:
        self.name, self._share = file.name, share
        self.status = os.fstat(file.fileno())
        reopen = functools.partial(_open_again, os.path.abspath(str(file.name)), self.status)
        self._file = PooledFile(file, reopen)
        self._last_read = 0, b""

    def buffer_bytes(self, wanted: int) -> int:
        return self._share.buffer_bytes(wanted) if self._share else wanted

    def _end(self) -> int:
        return self.status.st_size

    def readinto(self, buffer: Any) -> int:
        if self.closed:
            raise ValueError("read of closed file")
        descriptor, position = self._file.descriptor(), self._position
        count = descriptor.read_into(position, buffer) if position < self.status.st_size else 0
        self.require_same(position, memoryview(buffer)[:count])
        self._position = position + count
        return count

    def peek_at(self, offset: int, count: int) -> bytes:
        """Unchecked: call `require_same` before the bytes are given out. It moves no position."""
        return self._file.descriptor().read(offset, count)

    def require_same(self, offset: int, data: bytes | memoryview) -> None:
        """Raise unless all reads so far saw one version. `data` is from one of the latest."""
        now, before = self._file.descriptor().stat(), self.status
        require_unchanged(before, now)
        # A new name or mode changes this time alone, but so may a copy that keeps its time.
        if now.st_ctime_ns != before.st_ctime_ns:
            earlier_offset, earlier = self._last_read
            if self.peek_at(earlier_offset, len(earlier)) != earlier:
                raise changed_while_read()
        if data:
            self._last_read = offset, bytes(data[:_COMPARED_BYTES])

    def close(self) -> None:
        self._file.close()
        super().close()
