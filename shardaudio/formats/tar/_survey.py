"""Finds out, before a local tar is read, whether any key in it returns after other keys.

Only a pass over all headers can be sure. That takes a few microseconds a member in memory, but a
round trip for each on a network mount. So a pass that proves slow is put off for as long as the
tar looks regular: its first samples, its last members and each sample read have the same fields.
"""

from __future__ import annotations

import itertools
import time
from array import array
from collections.abc import Iterator

import numpy as np

from ..._limits import HEADER_BYTES
from ...storage._local_file import LocalFile
from .._keys import MemberName, Naming
from ._header import (
    BLOCK,
    checksum_holds,
    parse_name,
    parse_number,
    parse_pax,
    parse_text,
    unpack_main_fields,
)

_BATCH_NAMES = 32
_TAIL_BYTES = (1 << 16, 1 << 20)
_SHORT_READ, _LONG_READ = 8 * BLOCK, 1 << 17
_SMALL_MEMBER_BYTES = 1 << 13
# A read is slow if it takes longer than memory would, with room to spare.
_QUICK_SECONDS, _QUICK_BYTES_PER_SECOND = 50e-6, 2e9
_BEARABLE_SLOW_READS, _BEARABLE_SLOW_SHARE = 12, 1 / 8
_MOST_ZERO_BLOCKS = 1 << 15
_ZEROS = bytes(BLOCK)
_SETTLED_NANOSECONDS = 2e9  # A file that is written again sooner may keep its time.
_MOST_REMEMBERED = 1 << 16

_sorted_files: dict[tuple[object, ...], int] = {}
"""Those that this process has passed over before, with their counts of samples."""


class Survey:
    """It checks nothing. Where it cannot follow the headers, it says that a key may return."""

    def __init__(self, file: LocalFile, naming: Naming) -> None:
        self._file = file
        self._naming = naming
        status = file.status
        self._size = status.st_size
        self._identity = status.st_dev, status.st_ino, self._size, status.st_ctime_ns, naming.keys
        is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS
        self._may_remember = is_settled and naming.rename_files is None
        self._samples = _sorted_files.get(self._identity, 0) if self._may_remember else 0
        self._batches = iter(()) if self._samples else self._walk(0)
        self._head: list[str] = []
        self._hashes = array("q")  # of each member's key
        self._reads = self._slow_reads = 0
        self._is_lost = False
        self._is_judged = False
        self._regular_fields: set[str] | None = None

    def regular_fields(self, is_resuming: bool) -> set[str] | None:
        """The fields of every sample, if the pass is better put off. Else None."""
        while not self._is_judged and self._advance():
            bearable = max(_BEARABLE_SLOW_READS, self._reads * _BEARABLE_SLOW_SHARE)
            if is_resuming or self._slow_reads > bearable:
                runs = itertools.groupby(self._parse(self._head), lambda name: name.key)
                samples = [{name.field for name in run} for _, run in runs][:-1]
                is_regular = len(samples) > 1 and all(fields == samples[0] for fields in samples)
                tail = self._fields_at_end() if is_regular else None
                self._regular_fields = samples[0] if tail and tail <= samples[0] else None
                self._is_judged = True
        return self._regular_fields

    def may_key_return(self) -> bool:
        while self._advance():
            pass
        hashes = np.frombuffer(self._hashes, np.int64)
        runs = np.append(hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]])
        runs.sort()
        self._samples = self._samples or len(runs)
        if self._is_lost or (runs[1:] == runs[:-1]).any():
            return True
        if self._may_remember and len(_sorted_files) < _MOST_REMEMBERED:
            _sorted_files[self._identity] = self._samples
        return False

    def bytes_per_sample(self) -> float:
        """Known after `may_key_return`."""
        return self._size / max(self._samples, 1)

    def _advance(self) -> bool:
        try:
            paths = next(self._batches, None)
        except ValueError:
            paths, self._is_lost = None, True
        if paths is None:
            return False
        self._head = self._head or paths
        self._hashes.fromlist(self._naming.key_hashes(paths))
        return True

    def _parse(self, paths: list[str]) -> list[MemberName]:
        return [name for name in map(self._naming.parse, paths) if name and name.key is not None]

    def _fields_at_end(self) -> set[str] | None:
        for count in _TAIL_BYTES:
            start = max(self._size - count, 0) // BLOCK * BLOCK
            tail = self._read(start, self._size - start)
            for at in range(0, len(tail) - BLOCK, BLOCK):
                if tail.startswith(b"ustar", at + 257) and checksum_holds(tail[at : at + BLOCK]):
                    try:
                        paths = list(itertools.chain.from_iterable(self._walk(start + at)))
                    except ValueError:
                        return None
                    # The first may have lost its long name.
                    if names := self._parse(paths[1:] or paths):
                        return {name.field for name in names}
                    break
        return None

    def _read(self, offset: int, count: int) -> bytes:
        began = time.perf_counter()
        data = self._file.peek_at(offset, count)
        self._reads += 1
        if time.perf_counter() - began > _QUICK_SECONDS + count / _QUICK_BYTES_PER_SECOND:
            self._slow_reads += 1
        return data

    def _walk(self, offset: int) -> Iterator[list[str]]:
        """The members' names, a few dozen at a time."""
        extended: dict[bytes, bytes] = {}
        paths: list[str] = []
        zero_blocks, count, is_dense = 0, _SHORT_READ, False
        while offset < self._size and (last := len(data := self._read(offset, count)) - BLOCK) >= 0:
            before, at = len(paths), 0
            while at <= last:
                name, digits, after_size, _, kind, prefix = unpack_main_fields(data, at)
                end = at + BLOCK
                if kind == 48 and after_size <= 32 and not (extended or prefix):
                    size = int(digits, 8)
                    paths.append(name.partition(b"\0")[0].decode("utf-8", "surrogateescape"))
                elif data.startswith(_ZEROS, at):
                    size, zero_blocks = 0, zero_blocks + 1
                    if zero_blocks > _MOST_ZERO_BLOCKS:
                        raise ValueError("more zeros than any padding")
                else:
                    size = parse_number(data[at + 124 : at + 136])
                    if kind in b"xXL":
                        if size > HEADER_BYTES.value:
                            raise ValueError("oversized header")
                        body = data[end : end + size]
                        if len(body) < size:
                            body = self._read(offset + end, size)
                        if kind == ord("L"):
                            extended = {b"path": body}
                        elif b"path=" in body or b"size=" in body:
                            extended |= parse_pax(body)
                    elif kind == ord("S") or b"GNU.sparse.realsize" in extended:
                        raise ValueError("sparse file")
                    elif kind != ord("K"):
                        size = 0 if kind in b"123456" else int(extended.get(b"size", size))
                        long_name = parse_text(extended.get(b"path", b""))
                        paths.append(long_name or parse_name(data[at:end]))
                        extended = {}
                if size < 0:
                    raise ValueError("negative size")
                at = end + size + -size % BLOCK
            offset += at
            # One read of small members may be just the labels between two large ones.
            was_dense, is_dense = is_dense, at < _SMALL_MEMBER_BYTES * (len(paths) - before)
            count = _LONG_READ if was_dense and is_dense else _SHORT_READ
            if len(paths) >= _BATCH_NAMES:
                yield paths
                paths = []
        yield paths
