"""Finds a key among all shards of a corpus, as the payload of a checked file.

After 8 bytes of name and version, and the 16-byte digest of the corpus's indexes, come sorted u64:
a key's CRC-32 above its sample's position.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..storage._checked import BadCopyError, CheckedFile, pack
from ._format import hash_key

SUFFIX = ".sakeys"
MAX_SAMPLES = 1 << 32
_HEADER = b"keys\x01\0\0\0"


def encode_key_table(hashes_by_shard: Iterable[NDArray[Any]], count: int, corpus: bytes) -> bytes:
    table, start = np.arange(count, dtype="<u8"), 0
    for hashes in hashes_by_shard:
        table[start : start + len(hashes)] |= hashes.astype("<u8") << np.uint64(32)
        start += len(hashes)
    table.sort()
    return pack(_HEADER, corpus, table.data)


class KeyTable:
    def __init__(self, source: str | bytes, count: int, corpus: bytes) -> None:
        self._file = CheckedFile(source)
        self._count = count
        self._rows = len(_HEADER + corpus)
        header = self._file.read(0, self._rows)
        if (header, self._file.size) != (_HEADER + corpus, self._rows + 8 * count):
            raise BadCopyError

    def _row(self, number: int) -> int:
        return int.from_bytes(self._file.read(self._rows + 8 * number, 8), "little")

    def candidates(self, key: str) -> Iterator[int]:
        """The positions of the samples whose key has this one's hash."""
        wanted, rows = hash_key(key), range(self._count)
        for number in rows[bisect.bisect_left(rows, wanted << 32, key=self._row) :]:
            found, position = divmod(self._row(number), 1 << 32)
            if found != wanted:
                return
            if position >= self._count:
                raise BadCopyError
            yield position
