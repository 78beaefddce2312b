"""Files on this machine. A shard is read as a stream that gives one version of it, or an error.

Files that stay open for long, as shards do, share a few descriptors. A blend of hundreds of corpora
would otherwise pass the process's limit on open files.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import io
import os
import re
import stat
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from ..errors import ShardNotFoundError, StorageError
from ._access import Share
from ._stream import BUFFER_BYTES, PositionedStream

HAS_LOCKS = sys.platform != "win32"
"""The locks of Windows would keep readers out of a file, so they do not count."""
_NOT_A_PATH = re.compile(r"-$|pipe:|[A-Za-z][\w+.-]+(://|::)")
_FILE_SCHEME = re.compile(r"file:(//(localhost(?=/))?)?")

MOST_OPEN = 64

_COMPARED_BYTES = 4096


def local_path(url: str) -> str | None:
    """A path that exists is a path, so that no file's name is ever run as a command."""
    scheme = _FILE_SCHEME.match(url)
    if not (scheme or _NOT_A_PATH.match(url) or url.startswith("~")) or os.path.lexists(url):
        return url
    if scheme:
        path = url[scheme.end() :]
        return path if os.path.exists(path) else unquote(path)
    return os.path.expanduser(url) if url.startswith("~") else None


def open_path(path: str) -> io.BufferedReader:
    return io.BufferedReader(open_file(path), BUFFER_BYTES)


def open_file(path: str) -> io.FileIO:
    try:
        return io.FileIO(path)
    except FileNotFoundError:
        raise ShardNotFoundError(
            "no such file. Check its spelling and the working directory."
        ) from None
    except IsADirectoryError:
        raise StorageError(
            f"it is a folder. Name the files in it, as in {os.path.join(path, '*.tar')!r}, "
            "or '*.parquet' or '*.arrow'."
        ) from None
    except OSError as error:
        raise StorageError(f"it cannot be opened ({error.strerror}). Check the path.") from None


def changed_while_read() -> StorageError:
    return StorageError(
        "the file was changed or replaced while it was being read, and two versions are never "
        "mixed. Read it again, and give changed shards new names."
    )


def require_unchanged(before: os.stat_result, now: os.stat_result) -> None:
    if now.st_mtime_ns != before.st_mtime_ns or now.st_size != before.st_size:
        raise changed_while_read()


@contextlib.contextmanager
def replacing(path: str) -> Iterator[io.BufferedRandom]:
    """A new file that takes the place of `path` when it is whole. It writes through no link."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = f"{_hidden(path)}.{os.urandom(8).hex()}.tmp"
    try:
        with open(temporary, "x+b") as file:
            yield file
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(temporary)


def leftovers_of(path: str) -> list[str]:
    """What `replacing` is writing, or was when its process was killed."""
    return glob.glob(f"{glob.escape(_hidden(path))}.*.tmp")


def _hidden(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:48]}")  # A name may have 255 bytes at most.


class Descriptor:
    """A file that is read at explicit offsets, and so stays safe in threads and after a fork.

    It closes with its last reference, so that the pool takes none from a thread in mid-read.
    """

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._lock = threading.Lock()  # For Windows, which has to seek.
        self.fileno = file.fileno

    def read_into(self, offset: int, buffer: Any) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.fileno(), [buffer], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer) or 0

    def read(self, offset: int, count: int) -> bytes:
        """One call of the system's, which may give fewer bytes than there are."""
        try:
            return os.pread(self.fileno(), count, offset)
        except AttributeError:  # To ask first would cost time with every sample.
            with self._lock:
                self._file.seek(offset)
                return self._file.read(count) or b""

    def read_at(self, offset: int, count: int) -> bytes:
        parts = []
        while count > 0 and (part := self.read(offset, min(count, 1 << 30))):
            parts.append(part)
            offset, count = offset + len(part), count - len(part)
        return b"".join(parts)

    def stat(self) -> os.stat_result:
        return os.fstat(self.fileno())

    def __del__(self) -> None:
        self._file.close()


_open: OrderedDict[object, Descriptor] = OrderedDict()


class PooledFile:
    """Takes over `file`. When the pool has closed that, `reopen` is called for another."""

    def __init__(self, file: io.FileIO, reopen: Callable[[], io.FileIO]) -> None:
        self._key, self._reopen = object(), reopen
        self._add(file)

    def descriptor(self) -> Descriptor:
        return _open.get(self._key) or self._add(self._reopen())

    def _add(self, file: io.FileIO) -> Descriptor:
        _open[self._key] = descriptor = Descriptor(file)
        while len(_open) > MOST_OPEN:
            _open.popitem(last=False)
        return descriptor

    def close(self, pool: OrderedDict[object, Descriptor] = _open) -> None:
        pool.pop(self._key, None)  # At exit, the module's own name for the pool may be gone.

    __del__ = close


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
