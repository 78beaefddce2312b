"""Reads at explicit offsets. With no shared position, a file opened before a fork stays safe."""

from __future__ import annotations

import io
import os
import stat
from typing import Any, NamedTuple, Protocol

from ._local import Descriptor, require_unchanged
from ._stream import BUFFER_BYTES, PositionedStream, adapt, can_seek


class Version(NamedTuple):
    size: int
    stamp: str
    """A modification time or an ETag."""


class Ranges(Protocol):
    def read_at(self, offset: int, count: int) -> bytes:
        """Return `count` bytes, or fewer at the end of the file."""


class _UsersFile(Descriptor):
    """A read fails once the file is no longer as `status` says."""

    def __init__(self, file: io.FileIO, status: os.stat_result) -> None:
        super().__init__(file)
        self._status = status

    def read_at(self, offset: int, count: int) -> bytes:
        data = super().read_at(offset, count)
        require_unchanged(self._status, self.stat())
        return data

    def __del__(self) -> None:
        """It is not ours to close."""


class Window(PositionedStream):
    """A seekable stream of `size` bytes from `start`, with a position of its own."""

    def __init__(self, ranges: Ranges, start: int, size: int, name: str | None = None) -> None:
        self._ranges = ranges
        self._start = start
        self._size = size
        self.name = name

    def _end(self) -> int:
        return self._size

    def read(self, size: int | None = -1) -> bytes:
        if self.closed:
            raise ValueError("read of closed file")
        left = max(self._size - self._position, 0)
        count = left if size is None or size < 0 else min(size, left)
        data = self._ranges.read_at(self._start + self._position, count) if count else b""
        self._position += len(data)
        return data

    def read_at(self, offset: int, count: int) -> bytes:
        return self._ranges.read_at(self._start + offset, count)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)


def window_on(stream: Any) -> Window | None:
    """A view of a user's open file that leaves its position alone, if it is a plain file."""
    stream = getattr(stream, "file_obj", stream)  # torch's StreamWrapper
    raw = stream.raw if type(stream) is io.BufferedReader else stream
    if type(raw) is not io.FileIO or not hasattr(os, "pread") or raw.closed:
        return None
    status = os.fstat(raw.fileno())
    is_regular = stat.S_ISREG(status.st_mode)
    return Window(_UsersFile(raw, status), 0, status.st_size) if is_regular else None


def buffered(window: Window, buffer_bytes: int = BUFFER_BYTES) -> io.BufferedReader:
    return io.BufferedReader(window, buffer_bytes)


def from_here(stream: Any) -> io.BufferedReader:
    """A user's stream from its position on. It can seek only if that position is its start."""
    window = window_on(stream)
    if window is not None and stream.tell() == 0:
        return buffered(window)
    return adapt(stream, seekable=can_seek(stream) and stream.tell() == 0)
