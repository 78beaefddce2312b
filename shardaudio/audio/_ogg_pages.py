"""Ogg's framing (RFC 3533). Decoders pass over a bad or missing page in silence, so check each.

A file is a chain of one or more links. A link holds streams that play together, such as sound and
pictures, and a stream is a run of numbered pages.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import AudioError
from ._clip import damaged, truncated

BEGINS, ENDS = 2, 4
_MAGIC = b"OggS\0"
_HEADER = struct.Struct("<5sBqIIIB")
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

# Where Vorbis and Opus store each of WAV's channels, by their count.
VORBIS_POSITIONS = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 5, 3, 4],
    7: [0, 2, 1, 6, 5, 3, 4],
    8: [0, 2, 1, 7, 5, 6, 3, 4],
}


class Page(NamedTuple):
    flags: int
    granule: int
    """The stream's position, in frames, after the last packet that ends on this page."""
    serial: int
    number: int
    sizes: bytes
    """Of the body's segments. One under 255 bytes ends a packet."""
    body: bytes

    def to_bytes(self) -> bytes:
        fields = _MAGIC, self.flags, self.granule, self.serial, self.number
        rest = self.sizes + self.body
        crc = _crc(_HEADER.pack(*fields, 0, len(self.sizes)) + rest)
        return _HEADER.pack(*fields, crc, len(self.sizes)) + rest


def _crc(page: bytes) -> int:
    """Ogg's CRC is zlib's with every bit order mirrored and no inversions."""
    crc = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(crc.to_bytes(4, "little").translate(_MIRRORED), "big")


def read_pages(data: bytes) -> Iterator[tuple[int, Page]]:
    """Each page with its offset. Filler between them, and a tag after them, are passed over."""
    end = 0
    while (offset := data.find(_MAGIC, end)) >= 0:
        header = data[offset : offset + _HEADER.size].ljust(_HEADER.size, b"\0")
        _, flags, granule, serial, number, crc, segments = _HEADER.unpack(header)
        body = offset + _HEADER.size + segments
        sizes = data[body - segments : body]
        end = body + sum(sizes)
        if end > len(data):
            raise truncated("Ogg", f"it ends inside the page at byte {offset:,}")
        if _crc(header[:22] + bytes(4) + data[offset + 26 : end]) != crc:
            raise damaged("Ogg", f"is damaged: the CRC of the page at byte {offset:,} is wrong")
        yield offset, Page(flags, granule, serial, number, sizes, data[body:end])
    if end < len(data) and _MAGIC.startswith(data[end:]):
        raise truncated("Ogg", f"it ends inside the page at byte {end:,}")


def read_links(data: bytes) -> list[list[list[Page]]]:
    """The streams of each link. A stream runs to its last page, whatever earlier ones claim."""
    links: list[dict[int, list[Page]]] = [{}]
    is_past_first_pages = False
    for offset, page in read_pages(data):
        if page.flags & BEGINS:
            if is_past_first_pages or page.serial in links[-1]:
                links.append({})
            links[-1][page.serial] = [page]
        else:
            stream = links[-1].get(page.serial)
            if stream is None or page.number != stream[-1].number + 1:
                raise damaged("Ogg", f"is damaged: a page is missing before byte {offset:,}")
            if stream[-1].flags & ENDS:  # Recorders of voice notes set it at each pause.
                stream[-1] = stream[-1]._replace(flags=stream[-1].flags & ~ENDS)
            stream.append(page)
        is_past_first_pages = not page.flags & BEGINS
    if not links[0]:
        raise damaged("Ogg", "is damaged: no page starts at byte 0")
    if not all(stream[-1].flags & ENDS for link in links for stream in link.values()):
        raise AudioError(
            "the Ogg data is truncated: it has no end-of-stream page. Replace the file from "
            "its source. FFmpeg's segmenter leaves that page out; ffmpeg -i in -c copy out "
            "adds it."
        )
    return [list(link.values()) for link in links]
