"""The tar format: it chooses how to get whole samples. Every way gives them the same places.

a stream, compressed or remote     in order; a key that returns is an error
a local file that is sorted        in order, by the fast scan for as long as that can go on
a local file that is not           member by member, from wherever each lies
"""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...errors import ShardError, TruncatedShardError
from ...storage._local import LocalFile, local_file_of
from .._archive import Archive
from .._compression import Decompressed, compression_of
from .._extent import Extent
from .._groups import Group
from .._impostors import describe_impostor
from .._keys import Naming
from .._samples import (
    IsWanted,
    Mark,
    Results,
    picked_samples,
    returning_key_error,
    wanted_from,
)
from ._gaps import holds_unknown_type
from ._header import BLOCK, checksum_holds, offset_of
from ._reader import TarReader
from ._sorted import count_if_sorted, sorted_samples
from ._unsorted import MemberTable

_SHORT_BUFFER_BYTES = 1 << 13
_LONG_BUFFER_BYTES = 1 << 18
_LARGE_SAMPLE_BYTES = 1 << 16


class TarArchive(TarReader):
    def __init__(self, stream: Any, head: bytes = b"") -> None:
        super().__init__(stream, head)
        self._file = local_file_of(stream)
        self._has_checked_order = False
        self.regroups = self._file is not None
        self.uses_index = not self.is_compressed

    @staticmethod
    def recognizes(head: bytes) -> bool:
        return len(head) == BLOCK and checksum_holds(head)

    @classmethod
    @contextlib.contextmanager
    def open(cls, stream: io.BufferedReader, head: bytes) -> Iterator[Archive]:
        """A tar is read as it arrives, so a one-way stream is not copied."""
        source: io.BufferedReader | Decompressed = stream
        if not cls.recognizes(head) and (compression := compression_of(head)):
            source = Decompressed(compression, head, stream)
            head = source.read(BLOCK)
        _refuse_other_files(head)
        yield cls(source, head)

    def read_span(
        self, naming: Naming, origin: Mapping[str, str], start: Mark, is_wanted: IsWanted
    ) -> Results:
        if self._file is None or not naming.is_plain:
            return super().read_span(naming, origin, start, is_wanted)
        return self._scan_then_read(self._file, naming, origin, start, is_wanted)

    def pick(self, naming: Naming, origin: Mapping[str, str], marks: Sequence[Mark]) -> Results:
        if not self.can_seek or not all(offset for _, offset in marks):
            return super().pick(naming, origin, marks)
        groups = itertools.chain.from_iterable(
            itertools.islice(self._in_order(naming, mark, lambda place: True), 1) for mark in marks
        )
        return picked_samples(groups, marks, origin)

    def groups(self, naming: Naming, start: Mark, is_wanted: IsWanted) -> Iterator[Group]:
        is_wanted = wanted_from(start, is_wanted)
        if self._file is None:
            return self._in_order(naming, start, is_wanted)
        return self._local_groups(self._file, naming, start, is_wanted)

    def differs_from(
        self, listed: Sequence[tuple[str, Extent]], naming: Naming, is_remote: bool
    ) -> bool:
        """Only members of an unknown type were ever left out, so only the gaps are read."""
        return holds_unknown_type(self.stream, [extent for _, extent in listed], is_remote)

    def _scan_then_read(
        self,
        file: LocalFile,
        naming: Naming,
        origin: Mapping[str, str],
        start: Mark,
        is_wanted: IsWanted,
    ) -> Results:
        place, offset = start
        # A mark with an offset comes from reading in order. So a resumed run goes on in order at
        # once, and the order is checked when the fast scan stops, at the last sample or before.
        is_resuming = offset > 0
        if is_resuming or (place == 0 and self._is_sorted(file, naming)):
            start = yield from sorted_samples(
                self, file, naming, origin, start, is_wanted, needs_equal_fields=is_resuming
            )
        yield from super().read_span(naming, origin, start, is_wanted)

    def _in_order(self, naming: Naming, start: Mark, is_wanted: IsWanted) -> Iterator[Group]:
        """From `start` if it can be jumped to, and else from the first member."""
        if not self.can_seek:
            return self.neighbours(naming, is_wanted)
        place, offset = start
        self.jump(offset_of(offset))
        return self.neighbours(naming, is_wanted, place if offset else 0)

    def _local_groups(
        self, file: LocalFile, naming: Naming, start: Mark, is_wanted: IsWanted
    ) -> Iterator[Group]:
        if self._is_sorted(file, naming):
            # Large members are read past a small buffer, with one copy less.
            are_large = file.status.st_size >= _LARGE_SAMPLE_BYTES * (self.sorted_samples or 1)
            buffer_bytes = _SHORT_BUFFER_BYTES if are_large else _LONG_BUFFER_BYTES
            with self.buffering(file.buffer_bytes(buffer_bytes)):
                yield from self._in_order(naming, start, is_wanted)
            return
        with self.buffering(_SHORT_BUFFER_BYTES):
            table, (place, offset) = MemberTable(self, naming), start
            if table.first_scattered is None:  # Keys repeat, but each time as a new sample.
                yield from self._in_order(naming, start, is_wanted)
            elif offset and table.first_scattered < place:  # That one was given in parts.
                scattered = next(table.groups(table.first_scattered.__eq__))
                raise returning_key_error(scattered.names[-1])
            else:
                yield from table.groups(is_wanted)

    def _is_sorted(self, file: LocalFile, naming: Naming) -> bool:
        if self.sorted_samples is None and not self._has_checked_order:
            self.sorted_samples = count_if_sorted(self, file, naming)
            self._has_checked_order = True
        return self.sorted_samples is not None


def _refuse_other_files(head: bytes) -> None:
    """A first header that is merely cut or damaged is left to the reader."""
    if not head:
        raise TruncatedShardError("the shard is empty, as if truncated to nothing. Copy it again.")
    if len(head) == BLOCK and (checksum_holds(head) or b"ustar" in head[257:263]):
        return
    if description := describe_impostor(head):
        raise ShardError(f"it is no tar or zip archive but {description}.")
    if len(head) < BLOCK and b"\0" not in head:
        raise TruncatedShardError(
            f"it holds only {len(head)} bytes, which start with {head[:24]!r}. The shard is "
            "truncated, or this is a server's error reply. Download it again."
        )
    if len(head) == BLOCK and any(head):
        raise ShardError(
            f"it is no tar or zip archive, or its first header has a wrong checksum: it "
            f"starts with {head[:16]!r}. Check the URL, or copy the shard again."
        )
