"""Reads loose files. Manifests name them, so no hook or rewriting of `gopen` applies."""

from __future__ import annotations

import contextlib
import io
import os
import stat
from typing import TYPE_CHECKING

from .._limits import MEMBER_BYTES
from ..audio._source import MemorySource, Source
from ..corpus._blocks import is_read_in_part
from ..errors import ShardNotFoundError, StorageError
from ..storage._access import READ_AHEAD_BYTES, Access, ReadPlan
from ..storage._local import LocalFile, open_file
from ..storage._open import is_remote
from ._opener import ShardOpener

if TYPE_CHECKING:
    from ..storage.remote._stream import ObjectStream

_MOST_AT_ONCE = 16
_BYTES_PER_TRANSFER = 2 << 20
_STEP_BYTES = 1 << 20


class LooseFileOpener(ShardOpener):
    """Fetches up to `at_once` remote files ahead, as many as its part of the budget allows."""

    def __init__(self, access: Access, weight: float) -> None:
        budget = READ_AHEAD_BYTES if access.read_ahead_bytes is None else access.read_ahead_bytes
        self.memory = int(budget * weight)
        self.at_once = min(max(self.memory // _BYTES_PER_TRANSFER, 2), _MOST_AT_ONCE)
        super().__init__(access, self.at_once - 1, weight)
        self._coming: dict[str, ObjectStream] = {}

    def looks_ahead(self, url: str, waiting: int) -> bool:
        return 0 < len(self._coming) < self.at_once and waiting < self.at_once

    def expect(self, url: str) -> None:
        if self.memory and len(self._coming) < self.at_once and url not in self._coming:
            with contextlib.suppress(Exception):  # A failure shows when the file is read.
                self._coming[url] = self._start(url, ReadPlan.WHOLE)

    def forget(self, url: str) -> None:
        """End the transfer of a file that was expected, if it has not been read."""
        if stream := self._coming.pop(url, None):
            stream.close()

    def read(self, url: str) -> bytes:
        if not is_remote(url):
            _check_local(url)
            with open_file(url) as file:
                return file.read()
        with self._coming.pop(url, None) or self._start(url, ReadPlan.WHOLE) as stream:
            data = io.BytesIO()
            while data.write(stream.read(_STEP_BYTES) or b""):
                MEMBER_BYTES.check(data.tell(), "it has {} bytes or more", StorageError)
            return data.getvalue()

    def source(self, url: str, field: str) -> Source:
        """For a recording, of which only parts may be needed."""
        if not is_read_in_part(url, field):
            return MemorySource(self.read(url))
        _check_local(url)
        return _LocalSource(url)


def _check_local(path: str) -> None:
    """Opening a named pipe would wait for ever, and reading a device might never end."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise ShardNotFoundError("there is no such file.") from None
    if not stat.S_ISREG(status.st_mode):
        raise StorageError("it is no regular file. Copy its content to one.")
    MEMBER_BYTES.check(status.st_size, "it has {} bytes", StorageError)


class _LocalSource:
    """Each read goes to the disk, and sees the file as it first was, or fails.

    Any number may wait in a buffer: they share the few descriptors that shards do.
    """

    def __init__(self, path: str) -> None:
        self._file = LocalFile(open_file(path))
        self.size = self._file.status.st_size

    def read(self, offset: int, count: int) -> bytes:
        parts, stop = [], min(offset + count, self.size)
        while offset < stop and (part := self._file.peek_at(offset, stop - offset)):
            parts.append(part)
            offset += len(part)
        self._file.require_same(offset, b"")
        return b"".join(parts)

    view = read
