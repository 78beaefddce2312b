"""Opus in Ogg (RFC 7845), decoded by the libopus that comes with PyAV.

It is called directly, since FFmpeg's wrapper of it decodes only at 48 kHz.
"""

from __future__ import annotations

import ctypes
import functools
import struct

import numpy as np
from numpy.typing import NDArray

from .._importing import importing
from ..errors import AudioError
from ._clip import Samples, damaged
from ._ogg_clip import Decode, OggClip
from ._ogg_pages import VORBIS_POSITIONS, OggStream

_HEADER = struct.Struct("<9xBHIhB")
_HEADER_PACKETS = 2
_RATES = (8000, 12000, 16000, 24000, 48000)
_FULL_RATE = 48000
_SET_GAIN = 4034
_LEAD_IN_SECONDS = 0.5  # After a seek, a longer one brings the samples no closer.
_SEEK_FROM_SECONDS = 5
# A frame's samples at 48 kHz, for each configuration (RFC 6716, section 3.1).
_FRAME_SAMPLES = np.array((480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4)


def packet_samples(heads: NDArray[np.uint16]) -> NDArray[np.int64]:
    """At 48 kHz, from each packet's first two bytes."""
    code = heads >> 8 & 3
    frames = np.where(code == 3, heads & 0x3F, 1 + (code > 0))
    samples: NDArray[np.int64] = frames * _FRAME_SAMPLES.take(heads >> 11)
    return samples


@functools.cache
def _libopus() -> ctypes.CDLL:
    with importing:
        import av.codec.codec

    # A library's handle also finds the functions of those that it is linked to.
    library = ctypes.CDLL(av.codec.codec.__file__)
    if not hasattr(library, "opus_multistream_decode_float"):
        raise AudioError("this build of PyAV has no libopus. Install PyAV's wheel: pip install av")
    pointer, number = ctypes.c_void_p, ctypes.c_int
    library.opus_multistream_decoder_init.argtypes = pointer, *[number] * 4, pointer
    library.opus_multistream_decoder_ctl.argtypes = pointer, number
    library.opus_multistream_decode_float.argtypes = (
        pointer,
        pointer,
        number,
        pointer,
        *[number] * 2,
    )
    return library


class OpusClip(OggClip):
    """Its rate is the lowest of Opus's that holds the rate that it was made from."""

    def __init__(self, stream: OggStream, header: bytes) -> None:
        if len(header) < _HEADER.size or len(stream.heads) < _HEADER_PACKETS:
            raise damaged("Opus", "is damaged: its headers are not whole")
        channels, skip, made_from, self._gain, family = _HEADER.unpack_from(header)
        rate = next((rate for rate in _RATES if 0 < made_from <= rate), _FULL_RATE)
        lengths = packet_samples(stream.heads[_HEADER_PACKETS:])
        super().__init__(stream, lengths, (rate, channels, "OPUS"), skip, _FULL_RATE // rate)
        self._streams, self._pairs, self._mapping = _read_mapping(header, channels, family)

    def read_into(self, start: int, out: Samples) -> None:
        self._read_packets(0, self._new_decoder(), start, out)  # Each packet leaves a trace.

    def seek_into(self, start: int, out: Samples) -> None:
        rate, first = self.meta.sample_rate, 0
        if start > _SEEK_FROM_SECONDS * rate:
            first = self._packet_at(start - round(_LEAD_IN_SECONDS * rate))
        self._read_packets(first, self._new_decoder(), start, out)

    def _new_decoder(self) -> Decode:
        library, channels = _libopus(), self.meta.num_channels
        streams = self._streams, self._pairs
        state = ctypes.create_string_buffer(library.opus_multistream_decoder_get_size(*streams))
        format = self.meta.sample_rate, channels, *streams, self._mapping
        if library.opus_multistream_decoder_init(state, *format):
            raise damaged("Opus", "is damaged: its channels do not fit its streams")
        library.opus_multistream_decoder_ctl(state, _SET_GAIN, ctypes.c_int(self._gain))
        decode_packet = library.opus_multistream_decode_float

        def decode(packets: list[bytes], frames: int) -> Samples:
            block = np.empty((frames, channels), np.float32)
            address, frame_bytes, done = block.ctypes.data, 4 * channels, 0
            for packet in packets:
                at = address + done * frame_bytes
                if (count := decode_packet(state, packet, len(packet), at, frames - done, 0)) < 0:
                    raise damaged("Opus", "is damaged: libopus refuses one of its packets")
                done += count
            return block[:done].T

        return decode


def _read_mapping(header: bytes, channels: int, family: int) -> tuple[int, int, bytes]:
    """How many streams a packet has, how many are pairs, and where each channel is among them."""
    if family == 0 and channels <= 2:
        return 1, channels - 1, b"\0\1"
    if family not in (1, 2, 255):
        raise AudioError(
            f"the Opus data has {channels} channels in the mapping family {family}, which is not "
            "supported. Convert it to FLAC."
        )
    if len(header) < _HEADER.size + 2 + channels:
        raise damaged("Opus", "is damaged: its headers are not whole")
    streams, pairs, *mapping = header[_HEADER.size :]
    order = VORBIS_POSITIONS.get(channels) if family == 1 else None  # Others name no loudspeakers.
    return streams, pairs, bytes(mapping[index] for index in order or range(channels))
