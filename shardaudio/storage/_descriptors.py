"""Files that stay open for long, as shards do, share a few descriptors.

A blend of hundreds of corpora would otherwise pass the process's limit on open files.
"""

from __future__ import annotations

import io
import os
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

MOST_OPEN = 64
_HAS_PREAD = hasattr(os, "pread")


class Descriptor:
    """Closed with its last reference, so that the pool takes none from a thread in mid-read."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self.fileno = file.fileno

    def read_into(self, offset: int, buffer: Any) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.fileno(), [buffer], offset)
        self._file.seek(offset)
        return self._file.readinto(buffer) or 0

    def read(self, offset: int, count: int) -> bytes:
        if _HAS_PREAD:
            return os.pread(self.fileno(), count, offset)
        self._file.seek(offset)
        return self._file.read(count) or b""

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
