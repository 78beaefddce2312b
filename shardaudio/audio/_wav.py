"""WAV in its RIFF, RIFX and RF64 forms. PCM is converted here; libsndfile gets the codecs."""

from __future__ import annotations

import functools
import io
import itertools
import re
import struct
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._importing import importing
from .._limits import MOST_CHUNKS
from ..errors import AudioError
from ._clip import AudioMetaData, Clip, Samples, check_finite, damaged, truncated
from ._source import MemorySource, Source

try:
    from ._kernel import convert_pcm16
except ImportError:  # It is absent from installations without a compiler.
    convert_pcm16 = None  # type: ignore[assignment]

WAV_MAGICS = (b"RIFF", b"RIFX", b"RF64", b"BW64")

_PCM, _FLOAT, _ALAW, _ULAW, _GSM, _MP3, _EXTENSIBLE = 1, 3, 6, 7, 0x31, 0x55, 0xFFFE
_ENCODINGS = {
    (_PCM, 1): "PCM_U",
    (_PCM, 2): "PCM_S",
    (_PCM, 3): "PCM_S",
    (_PCM, 4): "PCM_S",
    (_FLOAT, 4): "PCM_F",
    (_FLOAT, 8): "PCM_F",
    (_ALAW, 1): "ALAW",
    (_ULAW, 1): "ULAW",
}
_CHUNK_ID = re.compile(rb"[A-Za-z_][\w ]{3}")
_PLAIN_HEADER = re.compile(rb"RIFF....WAVEfmt \x10\0\0\0(.{16})data(....)", re.DOTALL)
_PLAIN_BYTES = 44
_BLOCK_BYTES = 8 << 20
_OWN_ORDER = "<" if sys.byteorder == "little" else ">"
_SOX_HINT = " (if SoX wrote it to a pipe with an estimated size, sox --ignore-length mends it)"


class _WavLayout(NamedTuple):
    order: str
    fmt: bytes
    offset: int
    size: int
    is_streamed: bool


class _WavFormat(NamedTuple):
    tag: int
    channels: int
    rate: int
    bits: int
    width: int
    """Bytes a sample."""
    encoding: str | None
    """None for a codec."""


def open_wav(source: Source) -> Clip:
    layout = _find_chunks(source)
    tag, channels, rate, bits, width, encoding = _parse_format(layout.order, layout.fmt)
    if encoding is None:
        return _open_coded(source, layout, tag)
    if bits == 24 and width == 4:
        data = source.read(layout.offset, layout.size)
        if _holds_scaled_floats(data, layout.order):
            return _open_with_ffmpeg(source.read(0, layout.offset) + data)
        source, layout = _align_24_bits(data, layout.order), layout._replace(offset=0)
    frames, partial = divmod(layout.size, width * channels)
    if partial and layout.is_streamed and not (partial == 1 and layout.size % 2 == 0):  # a pad byte
        raise truncated("WAV", "it ends in the middle of a frame")
    return _PcmClip(source, layout, width, AudioMetaData(rate, frames, channels, bits, encoding))


@functools.lru_cache(maxsize=64)
def _parse_format(order: str, fmt: bytes) -> _WavFormat:
    tag, channels, rate, _, block_align, bits = struct.unpack_from(order + "HHIIHH", fmt)
    if not channels or not rate:
        raise damaged("WAV", f"is damaged: it states {channels} channels at {rate} Hz")
    if tag == _EXTENSIBLE and len(fmt) >= 28:
        # Big-endian writers disagree on which half of the subformat holds the tag.
        tag = max(struct.unpack_from(order + "HH", fmt, 24))
    width = 4 if bits == 24 and block_align == 4 * channels else -(-bits // 8)
    return _WavFormat(tag, channels, rate, bits, width, _ENCODINGS.get((tag, width)))


def _find_chunks(source: Source) -> _WavLayout:
    head = source.read(0, _PLAIN_BYTES)
    plain, size = _PLAIN_HEADER.match(head), source.size - _PLAIN_BYTES
    if plain and int.from_bytes(plain[2], "little") == size:
        # For every clip, tuple.__new__ saves the Python code of a NamedTuple's constructor.
        return tuple.__new__(_WavLayout, ("<", plain[1], _PLAIN_BYTES, size, False))
    order = ">" if head.startswith(b"RIFX") else "<"
    fmt, long_size, offset = b"", None, 12
    data: tuple[int, int, bool] | None = None
    chunks = itertools.count()
    while not (fmt and data):
        header = source.read(offset, 8)
        if len(header) < 8:
            raise truncated("WAV", f"it ends before its {'data' if fmt else 'fmt'} chunk")
        name, size = struct.unpack(order + "4sI", header)
        offset += 8
        if name == b"data":
            stated = long_size if size == 0xFFFFFFFF and long_size is not None else size
            size, is_streamed = _data_size(source, offset, stated, order)
            data = offset, size, is_streamed
        elif name == b"fmt " and 16 <= size <= source.size - offset:
            fmt = source.read(offset, min(size, 4096))
        elif name == b"ds64":
            long_size = int.from_bytes(source.read(offset + 8, 8), "little")
        elif not any(name) or next(chunks) > MOST_CHUNKS:
            raise damaged("WAV", f"is damaged: no chunk starts at byte {offset - 8:,}")
        offset += size
        if size % 2 and source.read(offset, 4) not in (b"data", b"fmt "):  # some omit the pad byte
            offset += 1
    return _WavLayout(order, fmt, *data)


def _is_placeholder(size: int) -> bool:
    """Programs that stream WAV write one of a few large sizes, some rounded to whole frames."""
    return (
        0x7FFF0000 <= size <= 0x80000100
        or 0xFFFF0000 <= size <= 0xFFFFFFFF
        or abs(size - 2_000_000_000) <= 256
        or size >= 1 << 62
    )


def _starts_chunk(source: Source, offset: int, order: str) -> bool:
    header = source.read(offset, 8)
    if len(header) < 8 or not _CHUNK_ID.match(header):
        return False
    size: int = struct.unpack(order + "4xI", header)[0]
    return offset + 8 + size <= source.size


def _data_size(source: Source, offset: int, stated: int, order: str) -> tuple[int, bool]:
    """The bytes of audio, and whether they run to the file's end for want of a size."""
    held, end = source.size - offset, offset + stated
    if stated == held:
        return stated, False
    if source.read(end + stated % 2, 4) in WAV_MAGICS:
        raise damaged("WAV", f"is two files joined: a second header stands at byte {end:,}")
    if _starts_chunk(source, end + stated % 2, order) or _starts_chunk(source, end, order):
        return stated, False
    if stated == 0 or _is_placeholder(stated):
        return held, True
    if stated > held:
        raise truncated("WAV", f"it holds {held:,} of the {stated:,} bytes stated{_SOX_HINT}")
    # A tag, a cut chunk or some padding is harmless. More than that is audio that would be lost.
    rest = source.read(end, 1024)
    is_tag = rest.lstrip(b"\0").startswith((b"ID3", b"id3 ", b"TAG", b"APETAGEX", b"LIST"))
    if len(rest) == 1024 and not is_tag and any(rest + source.read(source.size - 1024, 1024)):
        raise damaged(
            "WAV", f"is damaged: its header states {stated:,} of the {held:,} bytes held{_SOX_HINT}"
        )
    return stated, False


def _holds_scaled_floats(data: bytes, order: str) -> bool:
    """Cool Edit's "24.0" format. Small negative integers, read as floats, are huge or NaN."""
    floats = np.frombuffer(data, order + "f4", len(data) // 4)
    with np.errstate(invalid="ignore"):
        return bool(2**8 < np.abs(floats).max(initial=0) <= 2**24)


def _align_24_bits(data: bytes, order: str) -> Source:
    """The samples, each at the top of its 4 bytes. Only the spare byte shows where they stand."""
    words = np.frombuffer(data, order + "i4", len(data) // 4)
    is_top_empty = not (words >> 24).any()
    if not (words & 0xFF).any() and not (is_top_empty and (words >> 23).any()):
        return MemorySource(data)
    shifted = words << 8
    if is_top_empty or np.array_equal(shifted >> 8, words):  # as ALSA records them
        return MemorySource(shifted.astype(words.dtype).tobytes())
    raise AudioError(
        "the WAV header states 24-bit samples in 4 bytes each, but the data has no spare byte. "
        "Mend its block align or its bits, whichever is wrong."
    )


def _open_coded(source: Source, layout: _WavLayout, tag: int) -> Clip:
    with importing:
        from ._mp3 import open_mp3
        from ._sndfile import SndfileClip, SndfileRefusedError, gsm_frames

    if tag == _MP3 and (clip := open_mp3(source.read(layout.offset, layout.size), 0, True)):
        return clip
    data = source.read(0, source.size)
    if layout.is_streamed:
        size = struct.pack(layout.order + "I", min(layout.size, 0xFFFFFFFF))
        data = data[: layout.offset - 4] + size + data[layout.offset :]
    try:
        return SndfileClip(data, gsm_frames(layout.size) if tag == _GSM else None)
    except SndfileRefusedError:
        return _open_with_ffmpeg(data)


def _open_with_ffmpeg(data: bytes) -> Clip:
    with importing:
        from ._av import AvClip

    return AvClip(data, "WAV", "wav")


@functools.cache
def _companding_table(encoding: str) -> Samples:
    with importing:
        from ._sndfile_io import open_in_memory

    codes = io.BytesIO(bytes(range(256)))
    with open_in_memory(codes, "r", 8000, 1, encoding, None, "RAW") as file:
        table: Samples = file.read(256, "float32")
    return table


class _PcmClip(Clip):
    def __init__(self, source: Source, layout: _WavLayout, width: int, meta: AudioMetaData) -> None:
        self._source = source
        self._layout = layout
        self._width = width
        self.meta = meta

    def _stored(self, start: int, count: int) -> NDArray[Any]:
        """The file's own values, as [channels, frames]. 24 bits fill the top of an int32."""
        width, channels, order = self._width, self.meta.num_channels, self._layout.order
        frame_bytes = width * channels
        data = self._source.view(self._layout.offset + start * frame_bytes, count * frame_bytes)
        if width == 3:
            # Read each sample as an int32 that overlaps a neighbour, then clear that byte.
            padded = b"".join((b"\0", data) if order == "<" else (data, b"\0"))
            words: NDArray[Any] = np.ndarray(count * channels, order + "i4", padded, strides=(3,))
            values: NDArray[Any] = words & -256
        else:
            kind = "f" if self.meta.encoding == "PCM_F" else "u" if width == 1 else "i"
            values = np.frombuffer(data, f"{order}{kind}{width}")
        return values.reshape(count, channels).T

    def read_into(self, start: int, out: Samples) -> None:
        layout = self._layout
        is_mono_16_bit = self._width == 2 and len(out) == 1
        if is_mono_16_bit and layout.order == _OWN_ORDER and convert_pcm16 is not None:
            return convert_pcm16(self._source.view(layout.offset + 2 * start, 2 * out.size), out)
        step = max(_BLOCK_BYTES // (self._width * self.meta.num_channels), 1)
        for done in range(0, out.shape[1], step):
            part = out[:, done : done + step]
            self._convert(self._stored(start + done, part.shape[1]), part)

    def _convert(self, values: NDArray[Any], out: Samples) -> None:
        encoding = self.meta.encoding
        if encoding == "PCM_F":
            with np.errstate(all="ignore"):
                out[:] = values
            check_finite(out)
            return
        out[:] = _companding_table(encoding)[values] if encoding in ("ULAW", "ALAW") else values
        if encoding == "PCM_U":
            out -= np.float32(128)
        if encoding in ("PCM_U", "PCM_S"):
            out *= np.float32(2.0 ** (1 - 8 * values.itemsize))

    def read_integers(self, start: int, count: int) -> NDArray[Any] | None:
        if self.meta.encoding not in ("PCM_U", "PCM_S"):
            return None
        values = self._stored(start, count)
        return np.array(values, values.dtype.newbyteorder("="), order="C")
