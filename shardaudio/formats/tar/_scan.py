"""The fast scan: it finds a local tar's members in whole chunks, while their headers are ordinary.

It knows files, folders, and one short pax or GNU header before each. It reports nothing: at a link,
at damage or at the end it just stops, and `TarReader` goes on from there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..._limits import HEADER_BYTES, NAME_LENGTH
from ._header import BLOCK, parse_pax, parse_text, read_tar_header

_FILE, _OLD_FILE, _FOLDER, _PAX, _LONG_NAME = b"0\x005xL"
_SHORT_READ_BYTES = 8 * BLOCK
_NAMES_AT_ONCE = 32
# Below these average sizes, it is faster to read members in long chunks than one by one.
_SMALL_TO_SKIP_BYTES, _SMALL_TO_READ_BYTES = 1 << 13, 1 << 16


Found = tuple[str, int, int, int]
"""A member's path, the offset of its first header in the file, that of its data in the chunk, and
its size. The data may go on past the chunk."""
Chunk = tuple[bytes, int, list[Found], int]
"""The data of one read, its offset, its members, and the offset of the next member's header."""


def scan(
    read_at: Callable[[int, int], bytes],
    offset: int,
    long_read_bytes: int,
    names_only: bool,
) -> Iterator[Chunk]:
    """Yield chunks from the header at `offset` on.

    Args:
        read_at: Takes an offset and a count.
        offset: Of a member's first header.
        long_read_bytes: The size of a chunk among small members. Large ones are skipped.
        names_only: No data will be used, so headers are not held to their checksums, and the
            members of several chunks come together.
    """
    verify = not names_only
    long_read_bytes = max(long_read_bytes, _SHORT_READ_BYTES)
    small_member_bytes = _SMALL_TO_SKIP_BYTES if names_only else _SMALL_TO_READ_BYTES
    most_extension_bytes = min(NAME_LENGTH.value, HEADER_BYTES.value - BLOCK)
    start, long_name = offset, ""
    are_small, is_long, goes_on = False, False, True
    members: list[Found] = []
    while goes_on:
        count = long_read_bytes if is_long else _SHORT_READ_BYTES
        data = read_at(offset, count)
        earlier = len(members)
        at, last = 0, len(data) - BLOCK
        goes_on = last >= 0
        try:
            while at <= last:
                if not (header := read_tar_header(data, at, verify)):
                    raise ValueError("unusual header")
                path, kind, size = header
                end = at + BLOCK
                if kind == _FILE or kind == _OLD_FILE:  # noqa: SIM109
                    if is_long and end + size > count > 2 * size and members and verify:
                        break  # It costs a read less as the start of the next chunk.
                    if long_name:
                        path, long_name = long_name, ""
                    members.append((path, start, end, size))
                    at = end + size + -size % BLOCK
                    start = offset + at
                elif kind == _FOLDER:
                    at, start, long_name = end, offset + end, ""
                elif start == offset + at and size <= most_extension_bytes:
                    body = data[end : end + size]
                    if len(body) < size:
                        body = read_at(offset + end, size)
                    long_name = _name_in_extension(kind, body, verify)
                    at = end + size + -size % BLOCK
                else:
                    raise ValueError("unusual header")
        except ValueError:
            goes_on = False
        found = len(members) - earlier
        if verify or not goes_on or len(members) >= _NAMES_AT_ONCE:
            yield data, offset, members, start
            members = []
        del data  # The next chunk then takes its memory, which is in the processor's cache.
        offset += at
        # One chunk of small members may be just the labels between two large ones.
        were_small = are_small
        are_small = at < small_member_bytes * found
        is_long = were_small and are_small


def _name_in_extension(kind: int, body: bytes, verify: bool) -> str:
    """The long name in an extension header, if any. ValueError if it does more than give one."""
    if kind == _LONG_NAME:
        return parse_text(body)
    if kind != _PAX:
        raise ValueError("unusual type")
    if not verify and b"path=" not in body and b"size=" not in body:
        return ""
    records = parse_pax(body)
    if b"size" in records or b"linkpath" in records or b"GNU.sparse" in body:
        raise ValueError("unusual record")
    return parse_text(records[b"path"]) if b"path" in records else ""
