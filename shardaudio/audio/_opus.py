"""The granule positions of Ogg Opus (RFC 7845, section 4), counted anew from its packets.

Copying or cutting a stream leaves positions that start above or below zero, or that are rounded.
libsndfile then refuses the file, or plays the samples that it should skip.
"""

from __future__ import annotations

from ._ogg_pages import Page

_HEADER_PACKETS = 2
_NO_PACKET_ENDS = -1
# A frame's samples at 48 kHz, for each configuration (RFC 6716, section 3.1).
_FRAME_SAMPLES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4


def count_from_zero(pages: list[Page]) -> list[Page]:
    """The same pages. The last still trims as much of the encoder's padding as it did."""
    result = []
    packets = position = excess = 0
    start = b""  # of the packet at hand, which may have begun on an earlier page
    for page in pages:
        offset, packets_before, position_before = 0, packets, position
        for size in page.sizes:
            start = start or page.body[offset : offset + min(size, 2)]
            offset += size
            if size < 255:
                packets += 1
                if packets > _HEADER_PACKETS and start:
                    position += packet_samples(start)
                start = b""
        if page is pages[-1]:
            stated = page.granule - excess
            granule = stated if position_before <= stated <= position else position
        elif packets == packets_before:
            granule = _NO_PACKET_ENDS
        else:
            granule, excess = position, page.granule - position if position else 0
        result.append(page if page.granule == granule else page._replace(granule=granule))
    return result


def packet_samples(start: bytes) -> int:
    """At 48 kHz, from the packet's first two bytes."""
    code = start[0] & 3
    frames = start[-1] & 0x3F if code == 3 else (1, 2, 2)[code]
    return frames * _FRAME_SAMPLES[start[0] >> 3]
