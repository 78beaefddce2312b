"""The formats that go to FFmpeg: how each starts, and how it shows a cut.

FFmpeg returns what it can of a cut file, so the framing is checked here. None of these formats
refers to other files.
"""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from ._av import AvClip
from ._clip import Clip, check_decoded, damaged, truncated
from ._mp4 import open_mp4
from ._source import MemorySource
from ._tags import end_before_tags, skip_id3v2

HEAD_BYTES = 400
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_END_MARK = b"$E"
_ADTS_HEADER_BYTES = 7
_EBML, _SEGMENT, _CLUSTER, _CRC = b"\x1aE\xdf\xa3", b"\x18S\x80g", b"\x1fC\xb6u", b"\xbf\x84"
_MATROSKA_VIDEO_TRACK = b"\x83\x81\x01"
_MP4_VIDEO_TRACK = re.compile(rb"hdlr\0{4}.{4}vide", re.DOTALL)
_AMR_FRAME_BYTES = {  # by the frame's type
    b"#!AMR\n": (13, 14, 16, 18, 20, 21, 27, 32, 6, 1, 1, 1, 1, 1, 1, 1),
    b"#!AMR-WB\n": (18, 24, 33, 37, 41, 47, 51, 59, 61, 6, 1, 1, 1, 1, 1, 1),
}
_AC3_KILOBITS = (
    *(32, 40, 48, 56, 64, 80, 96, 112, 128, 160),
    *(192, 224, 256, 320, 384, 448, 512, 576, 640),
)
_PACK_CODE, _LEAST_PACK_BYTES = 0xBA, 12  # MPEG-PS. Higher codes start a packet.
_PLACEHOLDER_SIZES = 0x7F000000


def _ends(data: bytes) -> tuple[int, int]:
    """Where the audio may end: with the file, or before its closing tags."""
    return len(data), end_before_tags(MemorySource(data))


def _check_mp4(data: bytes) -> bytes:
    offset, ends, kind = 0, _ends(data), b""
    seen: set[bytes] = set()
    while offset not in ends and offset + 8 <= len(data):
        if data.startswith(b"ID3", offset):
            break
        size, kind = int.from_bytes(data[offset : offset + 4], "big"), data[offset + 4 : offset + 8]
        if size == 1:
            size = int.from_bytes(data[offset + 8 : offset + 16], "big")
        if offset and kind == b"ftyp":
            raise damaged("MP4", f"is two files joined: a second header stands at byte {offset:,}")
        end = offset + size if size else len(data)
        if end > len(data):
            if {b"moov", b"mdat"} <= seen and kind != b"mdat" and b"moof" not in seen:
                break  # The audio is whole, and some program has appended its own data.
            raise truncated("MP4", f"it ends inside the box at byte {offset:,}")
        seen.add(kind)
        if kind == b"sidx" and end + _indexed_bytes(data[offset + 8 : end]) > len(data):
            raise truncated("MP4", "it lacks fragments that its index lists")
        offset = end
    is_in_next_header = 0 < len(data) - offset < 8 and b"mvex" in data
    if kind == b"moof" or is_in_next_header:
        raise truncated("MP4", "it ends inside a fragment")
    return data[:offset]


def _indexed_bytes(sidx: bytes) -> int:
    """How many bytes a segment index says follow it."""
    width = 8 if sidx.startswith(b"\1") else 4
    table = 16 + 2 * width
    sizes = (int.from_bytes(sidx[at : at + 4], "big") for at in range(table, len(sidx) - 11, 12))
    gap = int.from_bytes(sidx[table - 4 - width : table - 4], "big")
    return gap + sum(size & 0x7FFFFFFF for size in sizes)


def _check_matroska(data: bytes) -> bytes:
    """Walks to every block, since a recorder states no size for the segment or its clusters."""
    offset, ends = 0, _ends(data)
    while offset not in ends:
        kind, body, size = _read_element(data, offset)
        if offset and kind == _EBML:
            problem = f"is two files joined: a second header stands at byte {offset:,}"
            raise damaged("Matroska", problem)
        end = body + (size or 0)
        if end > len(data):
            raise truncated("Matroska", f"it ends inside the element at byte {offset:,}")
        if kind == _SEGMENT and size and not data.startswith(_EBML, end):
            ends = end, end
        if kind == _CLUSTER and size and data.startswith(_CRC, body):
            crc = int.from_bytes(data[body + 2 : body + 6], "little")
            if zlib.crc32(data[body + 6 : end]) != crc:
                problem = f"is damaged: the CRC of the cluster at byte {offset:,} is wrong"
                raise damaged("Matroska", problem)
        offset = body if kind in (_SEGMENT, _CLUSTER) else end
    return data[:offset]


def _read_element(data: bytes, offset: int) -> tuple[bytes, int, int | None]:
    """Its id, where its body starts, and the size of that. Leading zeros give a field's width."""
    try:
        size_at = offset + 9 - data[offset].bit_length()
        width = 9 - data[size_at].bit_length()
    except IndexError:
        raise truncated("Matroska", f"it ends inside the element at byte {offset:,}") from None
    if size_at - offset > 4 or width > 8:
        raise damaged("Matroska", f"is damaged: no element starts at byte {offset:,}")
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(data[size_at : size_at + width], "big") & unknown
    return data[offset:size_at], size_at + width, None if size == unknown else size


def _check_adts(data: bytes) -> bytes:
    """AAC without a container: frames that each state their size, and perhaps tags."""
    source, frames, offset, ends = MemorySource(data), [], 0, _ends(data)
    while (offset := skip_id3v2(source, offset)) not in ends:
        header = data[offset : offset + _ADTS_HEADER_BYTES]
        size = int.from_bytes(header[3:6], "big") >> 5 & 0x1FFF
        is_frame = header[:2] == data[:2] and size >= _ADTS_HEADER_BYTES
        if len(header) < _ADTS_HEADER_BYTES or (is_frame and offset + size > len(data)):
            raise truncated("AAC", "it ends inside a frame")
        if not is_frame:
            raise damaged("AAC", f"is damaged: no frame starts at byte {offset:,}")
        frames.append(data[offset : offset + size])
        offset += size
    check_decoded(len(frames) * 1024)
    return b"".join(frames)


def _check_asf(data: bytes) -> bytes:
    at = data.find(_ASF_FILE_PROPERTIES, 0, int.from_bytes(data[16:24], "little"))
    if at < 0 or at + 96 > len(data):
        raise truncated("WMA", "it ends inside its header")
    if data[at + 88] & 1:  # It was written as a stream: whole packets, then perhaps an end mark.
        packets = int.from_bytes(data[16:24], "little") + 50
        packet_bytes = max(int.from_bytes(data[at + 92 : at + 96], "little"), 1)
        if (len(data) - packets) % packet_bytes and _ASF_END_MARK not in data[-12:-8]:
            raise truncated("WMA", "it ends inside a packet")
        return data
    stated = int.from_bytes(data[at + 40 : at + 48], "little")
    if stated > len(data):
        raise truncated("WMA", f"it holds {len(data):,} of the {stated:,} bytes stated")
    if data.find(data[:16], stated) >= 0:
        raise damaged("WMA", f"is two files joined: a second header follows byte {stated:,}")
    return data


def _check_amr(data: bytes) -> bytes:
    offset, ends = data.index(b"\n") + 1, _ends(data)
    sizes = _AMR_FRAME_BYTES[data[:offset]]
    while offset not in ends:
        if data[offset] & 0x83:  # These bits are padding.
            raise damaged("AMR", f"is damaged: no frame starts at byte {offset:,}")
        offset += sizes[data[offset] >> 3]
        if offset > len(data):
            raise truncated("AMR", "it ends inside a frame")
    return data[:offset]


def _check_wavpack(data: bytes) -> bytes:
    offset = frames = 0
    while data.startswith(b"wvpk", offset):
        header = data[offset : offset + 32]
        offset += 8 + int.from_bytes(header[4:8], "little")
        if len(header) < 32 or offset > len(data):
            raise truncated("WavPack", "it ends inside a block")
        if int.from_bytes(header[20:24], "little"):  # Other blocks hold no samples.
            first = int.from_bytes(header[16:20], "little")
            if first < frames:
                raise damaged("WavPack", "is two files joined: its blocks start again")
            frames = first
    if offset < len(data) and b"wvpk".startswith(data[offset:]):
        raise truncated("WavPack", "it ends inside a block")
    if data.find(b"wvpk", offset) >= 0:
        raise damaged("WavPack", f"is damaged or two files joined: it breaks off at {offset:,}")
    return data[:offset]


def _check_flv(data: bytes) -> bytes:
    offset, ends = int.from_bytes(data[5:9], "big") + 4, _ends(data)
    while offset < len(data) and offset not in ends:
        offset += 15 + int.from_bytes(data[offset + 1 : offset + 4], "big")
    if offset > len(data):
        raise truncated("FLV", "it ends inside a tag")
    return data[:offset]


def _check_transport_stream(data: bytes) -> bytes:
    has_time_codes = data[4:400:192] == b"GGG"  # as camcorders write it
    for end in _ends(data):
        if end % (192 if has_time_codes else 188) == 0:
            return data[:end]
    raise truncated("MPEG-TS", "it ends inside a packet")


def _check_program_stream(data: bytes) -> bytes:
    offset = 0
    while (offset := data.find(b"\0\0\1", offset)) >= 0:
        header = data[offset : offset + 6].ljust(6, b"\0")
        if header[3] > _PACK_CODE:
            offset += 6 + int.from_bytes(header[4:], "big")
        else:
            offset += _LEAST_PACK_BYTES if header[3] == _PACK_CODE else 4
        if offset > len(data):
            raise truncated("MPEG-PS", "it ends inside a packet")
    return data


def _check_ac3(data: bytes) -> bytes:
    offset, ends = 0, _ends(data)
    while offset not in ends:
        header = data[offset : offset + 6]
        if len(header) < 6:
            raise truncated("AC-3", "it ends inside a frame")
        if not (words := _ac3_frame_words(header)):
            raise damaged("AC-3", f"is damaged: no frame starts at byte {offset:,}")
        offset += 2 * words
    return data[:offset]


def _ac3_frame_words(header: bytes) -> int:
    """0 if it is no header. See ATSC A/52, table 5.18 and annex E."""
    if not header.startswith(b"\x0b\x77"):
        return 0
    if header[5] >> 3 > 10:  # E-AC-3
        return (int.from_bytes(header[2:4], "big") & 0x7FF) + 1
    rate_code, size_code = divmod(header[4], 64)
    if rate_code == 3 or size_code // 2 >= len(_AC3_KILOBITS):
        return 0
    kilobits = _AC3_KILOBITS[size_code // 2]
    return (2 * kilobits, kilobits * 320 // 147 + size_code % 2, 3 * kilobits)[rate_code]


def _check_voc(data: bytes) -> bytes:
    """SoX states its one block 8 bytes too short, so a few bytes may be left over."""
    offset = int.from_bytes(data[20:22], "little")
    while offset + 12 < len(data) and data[offset]:
        offset += 4 + int.from_bytes(data[offset + 1 : offset + 4], "little")
    if offset > len(data):
        raise truncated("VOC", "it ends inside a block")
    return data


def _check_stated_size(data: bytes) -> bytes:
    """For the formats whose headers state one size."""
    if data.startswith(b".snd"):
        stated = int.from_bytes(data[4:8], "big") + int.from_bytes(data[8:12], "big")
    elif data.startswith((b".SoX", b"XoS.")):
        order = "<" if data.startswith(b".") else ">"
        header, samples = struct.unpack_from(order + "IQ", data.ljust(16), 4)
        stated = header + 4 * samples
    elif data.startswith(b"riff"):
        stated = int.from_bytes(data[16:24], "little")
    else:
        stated = 8 + int.from_bytes(data[4:8], "big" if data.startswith(b"FORM") else "little")
    if len(data) < stated < _PLACEHOLDER_SIZES:
        raise truncated("audio", f"it holds {len(data):,} of the {stated:,} bytes stated")
    return data[:stated] if stated in _ends(data) else data


def check_caf(data: bytes) -> bytes:
    offset, ends = 8, _ends(data)
    while offset + 12 <= len(data) and offset not in ends:
        size = int.from_bytes(data[offset + 4 : offset + 12], "big", signed=True)
        if size < 0:  # up to the end
            return data
        offset += 12 + size
    if offset > len(data):
        raise truncated("CAF", "it is shorter than its header states")
    return data[:offset]


def _without_tags(data: bytes) -> bytes:
    """For bare frames. The decoder refuses one that is cut."""
    return data[: end_before_tags(MemorySource(data))]


class Container(NamedTuple):
    name: str
    demuxer: str
    start: bytes
    """A pattern for its first `HEAD_BYTES`."""
    check: Callable[[bytes], bytes] = bytes
    """Raises at a cut, and returns what FFmpeg is to read. By default it finds cuts itself."""

    def open(self, data: bytes) -> Clip:
        data = self.check(data)
        return open_mp4(data) if self is _MP4 else AvClip(data, self.name, self.demuxer)


ADTS = Container("AAC", "aac", rb"\xff[\xf0\xf1\xf8\xf9]", _check_adts)
_TS_START = rb"G[\0-\x7f].{186}G.{187}G|....G[\0-\x7f].{190}G.{191}G"
_MP4 = Container("MP4", "mp4", rb"....ftyp|[\0-\x1f]...(moov|mdat|wide|free|skip)", _check_mp4)
_CONTAINERS = (
    _MP4,
    ADTS,
    Container("Matroska", "matroska", re.escape(_EBML), _check_matroska),
    Container("WMA", "asf", rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11", _check_asf),
    Container("AMR", "amr", rb"#!AMR(-WB)?\n", _check_amr),
    Container("WavPack", "wv", rb"wvpk", _check_wavpack),
    Container("AVI", "avi", rb"RIFF....AVI ", _check_stated_size),
    Container("FLV", "flv", rb"FLV\x01", _check_flv),
    Container("MPEG-TS", "mpegts", _TS_START, _check_transport_stream),
    Container("MPEG-PS", "mpeg", rb"\0\0\x01\xba", _check_program_stream),
    Container("AC-3", "ac3", rb"\x0b\x77", _check_ac3),
    Container("DTS", "dts", rb"\x7f\xfe\x80\x01", _without_tags),
    Container("Monkey's Audio", "ape", rb"MAC .\x0f"),
    Container("TAK", "tak", rb"tBaK"),
    Container("TTA", "tta", rb"TTA1"),
    Container("SoX", "sox", rb"\.SoX|XoS\.", _check_stated_size),
    Container("xWMA", "xwma", rb"RIFF....XWMA", _check_stated_size),
    # libsndfile opens these two, but takes the headers of later blocks, or a channel, for samples.
    Container("VOC", "voc", rb"Creative Voice File", _check_voc),
    Container("8SVX", "iff", rb"FORM....8SVX", _check_stated_size),
)
# libsndfile reads these, but not with every codec.
_SHARED_CONTAINERS = (
    Container("AIFF", "aiff", rb"FORM....AIF[FC]", _check_stated_size),
    Container("AU", "au", rb"\.snd", _check_stated_size),
    Container("CAF", "caf", rb"caff", check_caf),
    Container("W64", "w64", rb"riff", _check_stated_size),
)


_ANY_START = re.compile(b"|".join(each.start for each in _CONTAINERS), re.DOTALL)


def find_container(head: bytes, shared: bool = False) -> Container | None:
    """With `shared`, among the formats that libsndfile is given first."""
    if not (shared or _ANY_START.match(head)):  # Every MP3 comes by here.
        return None
    table = _SHARED_CONTAINERS if shared else _CONTAINERS
    return next((each for each in table if re.match(each.start, head, re.DOTALL)), None)


def is_sound_alone(data: bytes) -> bool:
    """Whether it is MP4 or Matroska without pictures. Asking FFmpeg would decode some."""
    if data.startswith(_EBML):
        return data.find(_MATROSKA_VIDEO_TRACK, 0, data.find(_CLUSTER)) < 0
    return find_container(data) is _MP4 and not _MP4_VIDEO_TRACK.search(data)
