"""MPEG audio's framing: where the frames are, and which of their samples are the clip's.

The kernel decodes Layer III (_mp3_native.py), and libsndfile the other layers. Without a Xing
header libsndfile estimates the length from the first frame and stops there, and it never reports a
cut. So it gets only the frames that are counted here.
"""

from __future__ import annotations

import functools
import operator
import re
import struct
from array import array
from typing import NamedTuple

from ._backend import backend
from ._clip import AudioMetaData, Clip, damaged, truncated
from ._mp3_native import Mp3Clip
from ._sndfile import SndfileClip
from ._source import MemorySource
from ._tags import end_before_tags, skip_id3v2

try:
    from ._kernel import walk_mp3
except ImportError:  # It is absent from installations without a compiler.
    walk_mp3 = None  # type: ignore[assignment]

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
_XING_FIELD_BYTES = (4, 4, 100, 4)  # frames, bytes, a seek table and a quality, each if flagged
_LEAST_FREE_BYTES, _MOST_FREE_BYTES = 24, 5760  # 8 kbit/s at 24 kHz, and 640 at 8
_SYNC = re.compile(rb"\xff(?=[\xe0-\xff][\x00-\xef])")


class _Mp3Format(NamedTuple):
    sample_rate: int
    samples: int
    is_mono: bool
    layer: int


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
    return _Mp3Header(size, _Mp3Format(rate, samples, head[3] >> 6 == 3, layer))


@functools.lru_cache(maxsize=64)
def _frame_sizes(start: bytes, format: _Mp3Format, free_bytes: int) -> array[int]:
    """For each third byte of a header that has this `start`. It is 0 for another format."""
    mode = 0xC0 if format.is_mono else 0
    headers = (_parse_header(start + bytes([third, mode]), free_bytes) for third in range(256))
    return array("H", [each.size if each and each.format == format else 0 for each in headers])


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


def open_mp3(data: bytes, start: int, may_skip: bool) -> Clip | None:
    """None if no frame stands at `start` or, where junk may be skipped, after it."""
    free_bytes = _measure_free_frames(data, start)
    first = start if _parse_header(data[start : start + 4], free_bytes) else None
    if may_skip and not _starts_run(data, start, free_bytes):
        first = _find_run(data, start, len(data), free_bytes) or first
    header = None if first is None else _parse_header(data[first : first + 4], free_bytes)
    if first is None or header is None:
        return None
    data, offsets = _collect_frames(data, first, header.format, free_bytes)
    frame = data[first : first + header.size]
    xing = _read_xing(frame, header.format)
    stated = xing or _read_vbri(frame)
    if stated is None:
        if first > start and _needs_earlier_frames(frame, header.format):
            raise damaged("MP3", f"is damaged: its frames before byte {first:,} are missing")
        return _open_frames(data, offsets, header.format)

    del offsets[0]  # That frame holds no audio.
    (stated_frames, stated_bytes), count = stated, len(offsets) - 1
    if stated_frames > count and not 0 < stated_bytes <= offsets[-1] - first:
        raise truncated("MP3", f"it holds {count:,} of the {stated_frames:,} frames stated")
    if not (xing and stated_frames == count and count):  # A wrong count puts all the tag in doubt.
        return _open_frames(data, offsets, header.format)
    if not _is_for_the_kernel(header.format):
        return SndfileClip(data[first : offsets[-1]], is_length_exact=True)
    delay, padding = _read_lame_tag(frame, header.format)
    return _open_frames(
        data, offsets, header.format, delay + _DECODER_DELAY, max(padding - _DECODER_DELAY, 0)
    )


def _is_for_the_kernel(format: _Mp3Format) -> bool:
    return format.layer == 3 and backend() != "soundfile"


def _open_frames(
    data: bytes, offsets: array[int], format: _Mp3Format, before: int = 0, after: int = 0
) -> Clip:
    """The clip is the frames' samples, less so many `before` and `after` it."""
    length = max((len(offsets) - 1) * format.samples - before - after, 0)
    if _is_for_the_kernel(format):
        meta = AudioMetaData(format.sample_rate, length, 1 if format.is_mono else 2, 0, "MP3")
        return Mp3Clip(data, offsets, before, meta)
    # The zeros, never read, lift libsndfile's estimate above the true length.
    largest = max(map(operator.sub, offsets[1:], offsets), default=0)
    audio = data[offsets[0] : offsets[-1]].ljust((len(offsets) + 1) * (largest + 1), b"\0")
    return SndfileClip(audio, length)


def _collect_frames(
    data: bytes, offset: int, format: _Mp3Format, free_bytes: int
) -> tuple[bytes, array[int]]:
    """The file without tags between its frames, and where in that each frame starts and ends."""
    source = MemorySource(data)
    runs, start, removed = [], 0, 0
    offsets = array("q", [offset])
    while True:
        while header := _parse_header(rest := data[offset : offset + 4], free_bytes):
            if header.format != format:
                raise damaged("MP3", f"is damaged or changes its format at byte {offset:,}")
            if walk_mp3 is None:
                offsets.append(offsets[-1] + header.size)
            else:
                sizes = _frame_sizes(rest[:2], format, free_bytes)
                offsets.frombytes(walk_mp3(data, offset, sizes, removed))
            offset = offsets[-1] + removed
        if offset > len(data) or (len(rest) < 4 and rest.startswith(b"\xff")):
            raise truncated("MP3", "it ends inside a frame")
        end = offset
        offset = skip_id3v2(source, offset + (128 if rest.startswith(b"TAG") else 0))
        if offset > end and _parse_header(data[offset : offset + 4], free_bytes):
            runs.append(data[start:end])
            start, removed = offset, removed + offset - end
            continue
        if _find_run(data, offset, end_before_tags(source), free_bytes) is not None:
            raise damaged("MP3", f"is damaged: the frames break off at byte {end:,}, then go on")
        return b"".join([*runs, data[start:]]), offsets


def _needs_earlier_frames(frame: bytes, format: _Mp3Format) -> bool:
    """A layer III frame may start its data in the frames before it. A file's first cannot."""
    at = 4 if frame[1] & 1 else 6
    width = 9 if format.sample_rate >= 32000 else 8
    return format.layer == 3 and int.from_bytes(frame[at : at + 2], "big") >> 16 - width > 0


def _xing_offset(format: _Mp3Format) -> int:
    """It follows the frame's header and side information."""
    if format.sample_rate >= 32000:
        return 4 + (17 if format.is_mono else 32)
    return 4 + (9 if format.is_mono else 17)


def _read_xing(frame: bytes, format: _Mp3Format) -> tuple[int, int] | None:
    """The frames and bytes that a Xing or Info frame states, with 0 for one that it omits."""
    at = _xing_offset(format)
    if not frame.startswith((b"Xing", b"Info"), at) or at + 16 > len(frame):
        return None
    flags, first, second = struct.unpack_from(">III", frame, at + 4)
    return (first, second if flags & 2 else 0) if flags & 1 else (0, 0)


def _read_lame_tag(frame: bytes, format: _Mp3Format) -> tuple[int, int]:
    """The samples that the encoder added before and after the audio. Its name starts the tag."""
    at = _xing_offset(format) + 8
    at += sum(size for bit, size in enumerate(_XING_FIELD_BYTES) if frame[at - 1] >> bit & 1)
    if at + 24 > len(frame) or not frame[at]:
        return 0, 0
    return divmod(int.from_bytes(frame[at + 21 : at + 24], "big"), 1 << 12)


def _read_vbri(frame: bytes) -> tuple[int, int] | None:
    """What Xing states, from the frame that Fraunhofer's encoders write."""
    if not frame.startswith(b"VBRI", _VBRI_OFFSET) or len(frame) < _VBRI_OFFSET + 18:
        return None
    size, frames = struct.unpack_from(">II", frame, _VBRI_OFFSET + 10)
    return frames, size
