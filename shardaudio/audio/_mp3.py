"""MPEG audio's framing.

Without a Xing header libsndfile estimates the length from the first frame and stops there, and it
never reports a cut. So the frames are counted here, and it decodes only those.
"""

from __future__ import annotations

import functools
import itertools
import re
import struct
from typing import NamedTuple

from ..errors import AudioError
from ._clip import AudioMetaData, Clip, damaged, truncated
from ._sndfile import SndfileClip
from ._sndfile_io import MemoryFile
from ._source import MemorySource
from ._tags import end_before_tags, skip_id3v2

_KILOBITS = {  # by (is MPEG-1, layer)
    (True, 1): (0, 32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    (True, 2): (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (0, 32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 3): (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_RUN_FRAMES = 3
_DECODER_DELAY = 529
_VBRI_OFFSET = 36
_LEAST_FREE_BYTES, _MOST_FREE_BYTES = 24, 5760  # 8 kbit/s at 24 kHz, and 640 at 8
_SYNC = re.compile(rb"\xff(?=[\xe0-\xff][\x00-\xef])")


class _Mp3Format(NamedTuple):
    sample_rate: int
    samples: int
    is_mono: bool


class _Mp3Header(NamedTuple):
    size: int
    format: _Mp3Format


@functools.lru_cache(maxsize=1024)
def _parse_header(head: bytes, free_bytes: int) -> _Mp3Header | None:
    """A header in free format states no bit rate. Its frame has `free_bytes`, before padding."""
    if len(head) < 4 or head[0] != 0xFF or head[1] < 0xE0:
        return None
    version, layer = head[1] >> 3 & 3, 4 - (head[1] >> 1 & 3)
    bit_rate_code, rate_code, padding = head[2] >> 4, head[2] >> 2 & 3, head[2] >> 1 & 1
    if version == 1 or layer == 4 or bit_rate_code == 15 or rate_code == 3:
        return None
    if not (bit_rate_code or free_bytes):
        return None
    rate = (44100, 48000, 32000)[rate_code] // (4, 0, 2, 1)[version]
    samples = 384 if layer == 1 else 576 if layer == 3 and version != 3 else 1152
    slot = 4 if layer == 1 else 1
    slots = samples * _KILOBITS[version == 3, layer][bit_rate_code] * 125 // slot // rate
    size = (slots * slot or free_bytes) + padding * slot
    return _Mp3Header(size, _Mp3Format(rate, samples, head[3] >> 6 == 3))


def _measure_free_frames(data: bytes, start: int) -> int:
    """Their size before padding, by the distance to the next header. 0 if they state a bit rate."""
    first = _parse_header(data[start : start + 4], 1)
    if first is None or data[start + 2] >> 4:
        return 0
    padding = first.size - 1
    for match in _SYNC.finditer(data, start + _LEAST_FREE_BYTES, start + _MOST_FREE_BYTES + 8):
        size = match.start() - start - padding
        if data[match.start() + 2] >> 4 == 0 and _starts_run(data, start, size):
            return size
    return 0


def _starts_run(data: bytes, offset: int, free_bytes: int) -> bool:
    formats = set()
    for _ in range(_RUN_FRAMES):
        header = _parse_header(data[offset : offset + 4], free_bytes)
        if header is None:
            return False
        formats.add(header.format)
        offset += header.size
        if offset == len(data) or (free_bytes and offset + 4 > len(data)):  # The latter is cut.
            break
    return len(formats) == 1


def _find_run(data: bytes, start: int, stop: int, free_bytes: int) -> int | None:
    """Where several frames in a row first stand, which chance does not bring about."""
    candidates = (match.start() for match in _SYNC.finditer(data, start, stop))
    return next((offset for offset in candidates if _starts_run(data, offset, free_bytes)), None)


class _TaggedClip(SndfileClip):
    """Its LAME tag tells its length, so libsndfile opens it only to decode it."""

    def __init__(self, data: bytes, meta: AudioMetaData) -> None:
        self._data, self.meta = data, meta
        self._name, self._is_plain, self._can_seek = "MP3", False, True

    def _check_opened(self, file: MemoryFile) -> None:
        if file.frames != self.meta.num_frames:
            raise AudioError(
                f"its MP3 tag states {self.meta.num_frames:,} frames, but libsndfile finds "
                f"{file.frames:,}. Convert it to FLAC."
            )


def open_mp3(data: bytes, start: int, may_skip: bool) -> Clip | None:
    """None if no frame stands at `start` or, where junk may be skipped, after it."""
    free_bytes = _measure_free_frames(data, start)
    first = start if _parse_header(data[start : start + 4], free_bytes) else None
    if may_skip and not _starts_run(data, start, free_bytes):
        first = _find_run(data, start, len(data), free_bytes) or first
    header = None if first is None else _parse_header(data[first : first + 4], free_bytes)
    if first is None or header is None:
        return None
    audio, count, largest = _collect_frames(data, first, header.format, free_bytes)

    xing = _read_xing(audio, header)
    stated = xing or _read_vbri(audio, header)
    if first > start and stated is None and _needs_earlier_frames(audio, header):
        raise damaged("MP3", f"is damaged: its frames before byte {first:,} are missing")
    if stated is not None:
        stated_frames, stated_bytes = stated
        count -= 1
        if xing and stated_frames == count and count:
            meta = _read_lame_tag(audio, header, count)
            return _TaggedClip(audio, meta) if meta else SndfileClip(audio, is_length_exact=True)
        if stated_frames > count and not 0 < stated_bytes <= len(audio):
            raise truncated("MP3", f"it holds {count:,} of the {stated_frames:,} frames stated")
        audio = audio[header.size :]  # libsndfile would decode VBRI, or believe a wrong count.
    # The zeros, never read, lift libsndfile's estimate above the true length.
    return SndfileClip(
        audio.ljust((count + 2) * (largest + 1), b"\0"), count * header.format.samples
    )


def _collect_frames(
    data: bytes, offset: int, format: _Mp3Format, free_bytes: int
) -> tuple[bytes, int, int]:
    """The frames without tags, their count, and the size of the largest."""
    source = MemorySource(data)
    runs, count = [], 0
    sizes: dict[bytes, int] = {}  # A file has few different headers.
    while True:
        start = offset
        while True:
            try:
                for count in itertools.count(count):  # noqa: B007, B020
                    offset += sizes[data[offset : offset + 4]]
            except KeyError:
                rest = data[offset : offset + 4]
            if not (header := _parse_header(rest, free_bytes)):
                break
            if header.format != format:
                raise damaged("MP3", f"is damaged or changes its format at byte {offset:,}")
            sizes[rest] = header.size
        if offset > len(data) or (len(rest) < 4 and rest.startswith(b"\xff")):
            raise truncated("MP3", "it ends inside a frame")
        runs.append(data[start:offset])
        end = offset
        offset = skip_id3v2(source, offset + (128 if rest.startswith(b"TAG") else 0))
        if offset > end and _parse_header(data[offset : offset + 4], free_bytes):
            continue
        if _find_run(data, offset, end_before_tags(source), free_bytes) is not None:
            raise damaged("MP3", f"is damaged: the frames break off at byte {end:,}, then go on")
        return b"".join(runs), count, max(sizes.values())


def _needs_earlier_frames(audio: bytes, header: _Mp3Header) -> bool:
    """A layer III frame may start its data in the frames before it. A file's first cannot."""
    is_layer_3, at = audio[1] >> 1 & 3 == 1, 4 if audio[1] & 1 else 6
    width = 9 if header.format.sample_rate >= 32000 else 8
    return is_layer_3 and int.from_bytes(audio[at : at + 2], "big") >> 16 - width > 0


def _xing_offset(format: _Mp3Format) -> int:
    """It follows the frame's header and side information."""
    if format.sample_rate >= 32000:
        return 4 + (17 if format.is_mono else 32)
    return 4 + (9 if format.is_mono else 17)


def _read_lame_tag(audio: bytes, header: _Mp3Header, count: int) -> AudioMetaData | None:
    """Only of the form that LAME and FFmpeg write. libsndfile interprets any other."""
    at, (rate, samples, is_mono) = _xing_offset(header.format), header.format
    tag = at + 120  # after all four of Xing's fields
    is_usual = audio[1] & 7 == 3 and not any(audio[4:at]) and audio[at + 7] == 0x0F
    if not is_usual or tag + 36 > header.size or not audio.startswith((b"LAME", b"Lav"), tag):
        return None
    delay, padding = divmod(int.from_bytes(audio[tag + 21 : tag + 24], "big"), 1 << 12)
    frames = count * samples - delay - padding
    if padding < _DECODER_DELAY or frames <= 0:
        return None
    return AudioMetaData(rate, frames, 1 if is_mono else 2, 0, "MP3")


def _read_xing(audio: bytes, header: _Mp3Header) -> tuple[int, int] | None:
    """The frames and bytes that a Xing or Info frame states, with 0 for one that it omits."""
    at = _xing_offset(header.format)
    if audio[at : at + 4] not in (b"Xing", b"Info") or at + 16 > header.size:
        return None
    flags, first, second = (
        int.from_bytes(audio[i : i + 4], "big") for i in (at + 4, at + 8, at + 12)
    )
    return (first, second if flags & 2 else 0) if flags & 1 else (0, 0)


def _read_vbri(audio: bytes, header: _Mp3Header) -> tuple[int, int] | None:
    """The same from the frame that Fraunhofer's encoders write."""
    at = _VBRI_OFFSET
    if not audio.startswith(b"VBRI", at) or at + 18 > header.size:
        return None
    size, frames = struct.unpack_from(">II", audio, at + 10)
    return frames, size
