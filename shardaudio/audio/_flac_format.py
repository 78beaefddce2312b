"""FLAC's metadata and frame headers (RFC 9639).

The C extension reads frame headers too. These are for finding a frame without decoding, and for
installations that have no extension.
"""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from .._limits import MOST_CHUNKS
from ._clip import damaged, truncated
from ._source import Source

MAX_HEADER_BYTES = 16
STREAM_START = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22")

_STREAMINFO = struct.Struct(">8sHH6xQ16s")
_STARTS, _NO_MD5 = (b"fLaC\x00\x00\x00\x22", b"fLaC\x80\x00\x00\x22"), bytes(16)
_RATES = (0, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000)
_DEPTHS = (0, 8, 12, -1, 16, 20, 24, 32)


class FlacFormat(NamedTuple):
    sample_rate: int
    channels: int
    depth: int
    step: int
    """Samples per unit of a frame's coded number: the block size, or 1."""


class StreamInfo(NamedTuple):
    format: FlacFormat
    min_block_size: int
    max_block_size: int
    total: int
    """0 if unknown."""
    is_provisional: bool
    """It has no MD5. An encoder that cannot go back to add one leaves `total` as it guessed it."""
    first_frame_offset: int


class Frame(NamedTuple):
    offset: int
    sample: int
    end_sample: int
    fits: bool = True
    """Whether its sample rate, channels and bit depth are the stream's."""


def read_metadata(source: Source, offset: int) -> StreamInfo:
    block = source.read(offset, 42)
    if len(block) < 42:
        raise truncated("FLAC", "it ends inside its STREAMINFO block")
    start, min_size, max_size, fields, md5 = _STREAMINFO.unpack(block)
    if start not in _STARTS or not (format := _parse_format(fields >> 36)):
        raise damaged("FLAC", "is damaged: it has no valid STREAMINFO block")
    offset += 42
    is_last, blocks = start[4], 0
    while not is_last:
        header = source.read(offset, 4)
        if (blocks := blocks + 1) > MOST_CHUNKS:
            raise damaged("FLAC", "is damaged or truncated: its metadata does not end")
        offset += 4 + int.from_bytes(header[1:], "big")
        if offset > source.size:
            raise truncated("FLAC", "it ends inside its metadata")
        is_last = header[0] & 0x80
    info = format, min_size, max_size, fields & 0xF_FFFF_FFFF, md5 == _NO_MD5, offset
    return tuple.__new__(StreamInfo, info)


@functools.lru_cache(maxsize=64)
def _parse_format(fields: int) -> FlacFormat | None:
    format = FlacFormat(fields >> 8, (fields >> 5 & 7) + 1, (fields & 31) + 1, 1)
    return format if format.sample_rate and format.depth >= 4 else None


def _crc8_of(crc: int) -> int:
    for _ in range(8):
        crc = crc << 1 ^ (0x107 if crc & 0x80 else 0)
    return crc


_CRC8 = bytes(map(_crc8_of, range(256)))


def crc16_holds(frame: bytes) -> bool:
    """Whether a frame, with its CRC, is divisible by x^16 + x^15 + x^2 + 1."""
    value = int.from_bytes(frame, "big")
    if value.bit_count() % 2:  # the factor x + 1
        return False
    # Modulo the other factor, x^15 = x + 1, and so x^(15 n) = x^n + 1 for each power of two n.
    while value >> 15:
        n = 1 << ((value.bit_length() - 1) // 15).bit_length() - 1
        high = value >> 15 * n
        value ^= high << 15 * n ^ high << n ^ high
    return value == 0


def parse_frame_header(data: bytes, offset: int, format: FlacFormat) -> Frame | None:
    """The frame that starts at `offset`, if a sound header stands there."""
    head = data[offset : offset + MAX_HEADER_BYTES]
    if len(head) < 6 or head[0] != 0xFF or head[1] >> 1 != 0x7C:
        return None
    size_code, rate_code, layout = head[2] >> 4, head[2] & 15, head[3] >> 4
    ones = 8 - (head[4] ^ 0xFF).bit_length()
    if not size_code or rate_code == 15 or layout > 10 or head[3] & 1 or ones in (1, 8):
        return None
    size_at = 4 + (ones or 1)
    rate_at = size_at + (size_code - 5 if size_code in (6, 7) else 0)
    crc_at = rate_at + (0 if rate_code < 12 else 1 if rate_code == 12 else 2)
    crc = 0
    for byte in head[: crc_at + 1]:
        crc = _CRC8[crc ^ byte]
    if crc or crc_at >= len(head):
        return None

    if rate_code < 12:
        rate = _RATES[rate_code] or format.sample_rate
    else:
        rate = int.from_bytes(head[rate_at:crc_at], "big") * (1000, 1, 10)[rate_code - 12]
    depth = _DEPTHS[head[3] >> 1 & 7] or format.depth
    fits = (rate, layout + 1 if layout < 8 else 2, depth) == format[:3]

    number = head[4] & 0x7F >> ones
    for byte in head[5:size_at]:
        number = number << 6 | byte & 0x3F
    if size_code in (6, 7):
        size = int.from_bytes(head[size_at:rate_at], "big") + 1
    else:
        size = 192 if size_code == 1 else (144 if size_code < 6 else 1) << size_code
    return Frame(offset, number * format.step, number * format.step + size, fits)


_parse_usual_header = functools.lru_cache(maxsize=64)(parse_frame_header)


def parse_first_header(head: bytes, format: FlacFormat) -> Frame | None:
    """The files of a corpus mostly open with the same six bytes, so those are parsed once."""
    return _parse_usual_header(head[:6], 0, format) or parse_frame_header(head, 0, format)


def find_frames(data: bytes, sync: bytes, format: FlacFormat) -> Iterator[Frame]:
    """Everything in `data` that looks like a frame header. Rarely, audio does so by chance."""
    offset = -1
    while (offset := data.find(sync, offset + 1)) >= 0:
        if frame := parse_frame_header(data, offset, format):
            yield frame
