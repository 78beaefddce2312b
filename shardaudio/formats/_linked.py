"""The data that an archive's links lead to. All links to one member share one copy of it."""

from __future__ import annotations

import sys
from collections.abc import Callable

_ENTRY_BYTES = 256


class LinkedData:
    """Data is kept while a sample holds it. Bytes allow no weak reference, so those are counted."""

    def __init__(self) -> None:
        self._by_offset: dict[int, bytes] = {}
        self._size = self._size_to_prune = 0

    def get(self, offset: int, read: Callable[[], bytes]) -> bytes:
        if offset not in self._by_offset:
            if self._size > self._size_to_prune:
                self._prune()
            self._by_offset[offset] = data = read()
            self._size += _ENTRY_BYTES + len(data)
        return self._by_offset[offset]

    def _prune(self) -> None:
        for offset in list(self._by_offset):
            if sys.getrefcount(self._by_offset[offset]) <= 2:  # the dict's, and the argument
                self._size -= _ENTRY_BYTES + len(self._by_offset.pop(offset))
        self._size_to_prune = 2 * self._size
