"""Ogg's framing (RFC 3533). Decoders pass over a bad or missing page in silence, so check each.

A file is a chain of one or more links. A link holds streams that play together, such as sound and
pictures, and a stream is a run of numbered pages. These carry the codec's packets, one of which
may run on from page to page.
"""

from __future__ import annotations

import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import AudioError
from ._backend import available_backends
from ._clip import damaged, truncated

CONTINUES, BEGINS, ENDS = 1, 2, 4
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


def _page_at(data: bytes, offset: int) -> tuple[Page, int, int]:
    """The page, the CRC that it states, and where it ends."""
    header = data[offset : offset + _HEADER.size].ljust(_HEADER.size, b"\0")
    _, flags, granule, serial, number, crc, segments = _HEADER.unpack(header)
    body = offset + _HEADER.size + segments
    sizes = data[body - segments : body]
    end = body + sum(sizes)
    return Page(flags, granule, serial, number, sizes, data[body:end]), crc, end


def read_pages(data: bytes) -> Iterator[tuple[int, Page]]:
    """Each page with its offset. Filler between them, and a tag after them, are passed over."""
    end = 0
    while (offset := data.find(_MAGIC, end)) >= 0:
        page, crc, end = _page_at(data, offset)
        if end > len(data):
            raise truncated("Ogg", f"it ends inside the page at byte {offset:,}")
        if _crc(data[offset : offset + 22] + bytes(4) + data[offset + 26 : end]) != crc:
            raise damaged("Ogg", f"is damaged: the CRC of the page at byte {offset:,} is wrong")
        yield offset, page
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


def _split(pages: Iterable[Page]) -> Iterator[list[bytes]]:
    """The packets that end on each page. Empty ones hold no sound, and are left out."""
    begun: list[bytes] = []
    for page in pages:
        packets, body, start, end = [], page.body, 0, 0
        for size in page.sizes:
            end += size
            if size < 255:
                packets.append(body[start:end])
                start = end
        if begun and packets:
            packets[0], begun = b"".join([*begun, packets[0]]), []
        if start < end:
            begun.append(body[start:])
        yield list(filter(None, packets))


class OggStream:
    """One stream's checked pages, with an index that finds any packet."""

    def __init__(self, data: bytes, pages: NDArray[np.int64], heads: NDArray[np.uint16]) -> None:
        self.data = data
        self._offsets, self.counts = pages.reshape(-1, 2).T.copy()
        """How many packets end on each page or before it."""
        self.heads = heads
        """Each packet's first byte, times 256, plus its second. They tell how long it plays."""

    @classmethod
    def scan(cls, data: bytes) -> OggStream | None:
        """The kernel's way, for an ordinary file. It reports nothing: `read_links` does."""
        if available_backends() == ("soundfile",):
            return None
        from ._kernel import scan_ogg

        if (index := scan_ogg(data)) is None:
            return None
        return cls(data, np.frombuffer(index[0], np.int64), np.frombuffer(index[1], np.uint16))

    @classmethod
    def of_pages(cls, pages: list[Page]) -> OggStream:
        parts = [page.to_bytes() for page in pages]
        offset, is_in_packet, rows, heads = 0, False, [], []
        for page, part, packets in zip(pages, parts, _split(pages), strict=True):
            if page.flags & CONTINUES and not is_in_packet:
                raise damaged("Ogg", f"is damaged: a page is missing before page {page.number:,}")
            is_in_packet = page.sizes[-1] == 255 if page.sizes else is_in_packet
            heads += [packet[:2].ljust(2, b"\0") for packet in packets]
            rows.append((offset, len(heads)))
            offset += len(part)
        numbers = np.frombuffer(b"".join(heads), ">u2").astype(np.uint16)
        return cls(b"".join(parts), np.array(rows, np.int64), numbers)

    def page(self, index: int) -> Page:
        return _page_at(self.data, int(self._offsets[index]))[0]

    def page_of(self, packet: int) -> int:
        """The index of the page on which it ends."""
        return int(self.counts.searchsorted(packet, "right"))

    def packets(self, first: int) -> Iterator[bytes]:
        """From the packet of this number on."""
        # It may begin on the page where the one before it ends, of whose packets none is used.
        index = self.page_of(first - 1) if first else 0
        pages = _split(map(self.page, range(index, len(self.counts))))
        packets = next(pages)
        yield from packets[len(packets) - (int(self.counts[index]) - first) :]
        yield from itertools.chain.from_iterable(pages)
