"""Whether an index without `listing` in its header is wrong about its shard's members.

Such an index was made without regard to a zip's Unicode Path fields, and without a tar's members
of unknown type. Nearly all are right, so they are checked with a few reads, and not built again.
"""

from __future__ import annotations

import contextlib

from ..errors import ShardError
from ..formats._keys import Naming
from ..formats.tar._archive import NO_PLAIN_FILES
from ..formats.tar._header import BLOCK, checksum_holds, parse_number
from ..formats.zip._archive import ZipArchive
from ..storage._ranges import Ranges, Window, buffered
from ._format import ShardIndex

_GAP_BUFFER_BYTES = 1 << 14
_KNOWN_KINDS = NO_PLAIN_FILES + b"0\x007"


def lacks_members(index: ShardIndex, ranges: Ranges, is_remote: bool) -> bool:
    if index.guard_bytes == BLOCK:
        return any(_holds_unknown_kind(ranges, *gap) for gap in _gaps(index, is_remote))
    naming = Naming("last-dot" if index.origin.keys == "last-dot" else "first-dot")
    indexed = {(key, member.field) for key, members in index.entries() for member in members}
    with contextlib.suppress(ShardError):  # Reading reports damage, for the samples that it hits.
        archive = ZipArchive(buffered(Window(ranges, 0, index.origin.size)))
        names = map(naming.parse, archive.names(lambda paths: [list(range(len(paths)))]))
        return indexed != {(name.key, name.field) for name in names if name}
    return False


def _gaps(index: ShardIndex, is_remote: bool) -> list[tuple[int, int]]:
    """The stretches of a tar that hold neither an indexed member's data nor its last header."""
    extents = {member.extent[:2] for entry in index.entries() for member in entry.members}
    gaps, start = [], 0
    for offset, size in [*sorted(extents), (index.origin.size + BLOCK, 0)]:
        if start < offset - BLOCK:
            gaps.append((start, offset - BLOCK))
        start = offset + size + -size % BLOCK
    if is_remote:  # Each takes a request, and a pax header before every member makes many.
        return list({stop - start: (start, stop) for start, stop in gaps}.values())
    return gaps


def _holds_unknown_kind(ranges: Ranges, start: int, stop: int) -> bool:
    gap = buffered(Window(ranges, start, stop - start), _GAP_BUFFER_BYTES)
    while len(block := gap.read(BLOCK)) == BLOCK:
        if checksum_holds(block):
            if block[156] not in _KNOWN_KINDS:
                return True
            with contextlib.suppress(ValueError):
                size = parse_number(block[124:136])
                gap.seek(min(size + -size % BLOCK, stop - start), 1)
    return False
