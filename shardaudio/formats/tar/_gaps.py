"""Looks between the members that an index lists, for one that it left out."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable
from typing import IO

from .._extent import Extent
from ._header import BLOCK, NO_PLAIN_FILES, checksum_holds, parse_number

_KNOWN_TYPES = NO_PLAIN_FILES + b"0\x007"


def holds_unknown_type(stream: IO[bytes], extents: Iterable[Extent], is_remote: bool) -> bool:
    """Whether a header outside these members has a type flag that no standard defines."""
    gaps = _gaps(extents, stream.seek(0, io.SEEK_END))
    if is_remote:  # Each takes a request, and pax headers make many. One of each length is read.
        gaps = list({len(gap): gap for gap in gaps}.values())
    for gap in gaps:
        stream.seek(gap.start)
        while stream.tell() + BLOCK <= gap.stop and len(block := stream.read(BLOCK)) == BLOCK:
            if not checksum_holds(block):
                continue
            if block[156] not in _KNOWN_TYPES:
                return True
            with contextlib.suppress(ValueError):
                size = parse_number(block[124:136])
                stream.seek(min(size + -size % BLOCK, len(gap)), io.SEEK_CUR)
    return False


def _gaps(extents: Iterable[Extent], file_size: int) -> list[range]:
    """The stretches of a tar that hold neither a listed member's data nor its last header."""
    gaps, start = [], 0
    for offset, size in sorted({(extent.offset, extent.size) for extent in extents}):
        gaps.append(range(start, offset - BLOCK))
        start = offset + size + -size % BLOCK
    gaps.append(range(start, file_size))
    return [gap for gap in gaps if gap]
