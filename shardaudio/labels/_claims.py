"""Notices a row that two different keys claim."""

from __future__ import annotations

import zlib

import numpy as np

from ._names import ClipName

MOST_SLOTS = 1 << 20
_RECENT_KEYS = 2000


class Claims:
    """Remembers a hash of the key that each row was given to, in four bytes.

    Past `slots` rows, several rows share a slot, and it remembers the latest.
    """

    def __init__(self, slots: int) -> None:
        self._slots = np.zeros(slots, np.uint32).data
        self._recent: dict[int, ClipName] = {}

    def rival(self, row: int, key: ClipName) -> str | None:
        """Give the row to `key`. If another key has it, describe that one for a message instead."""
        turn, slot = divmod(row, len(self._slots))
        # The high byte tells the rows of one slot apart, and is never 0. The rest is the key's.
        tag = turn % 255 + 1
        claim = tag << 24 | zlib.crc32("/".join(key.parts).encode("utf-8", "surrogatepass")) >> 8
        earlier = self._slots[slot]
        if earlier != claim and earlier >> 24 == tag:
            other = self._recent.get(row)
            return f"the key {'/'.join(other.parts[::-1])!r}" if other else "another key"
        self._slots[slot] = claim
        if len(self._recent) >= _RECENT_KEYS:
            self._recent.clear()
        self._recent[row] = key
        return None
