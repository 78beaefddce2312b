"""Vorbis in Ogg, decoded by FFmpeg.

A packet holds a short or a long block, which overlaps the one before it. Nothing else carries over,
so a read that starts one packet early gives exactly the samples of a whole decode.
"""

from __future__ import annotations

import contextlib
import functools
import os
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._importing import importing
from ._av import ffmpeg_errors, open_vorbis, to_floats
from ._clip import Samples, check_finite, damaged
from ._ogg_clip import OggClip
from ._ogg_pages import OggStream

if TYPE_CHECKING:
    from av import AudioCodecContext

_HEADER = struct.Struct("<11xBI12xBx")
_HEADER_PACKETS = 3
_MODE_BITS, _MOST_MODES = 41, 64
_MODES_BYTES = _MOST_MODES * _MODE_BITS // 8 + 2
_MOST_IDLE_DECODERS = 8

_idle_decoders: dict[bytes, AudioCodecContext] = {}
os.register_at_fork(after_in_child=_idle_decoders.clear)


@functools.lru_cache(maxsize=64)
def _quarter_blocks(setup_end: bytes, exponents: int) -> NDArray[np.int64]:
    """A quarter of a packet's block, by its first byte, which names a mode.

    The modes close the setup header: their count, and for each a flag for long blocks, 32 zeros and
    a small number. They are read from the end, since all that comes before has no fixed size.
    """
    bits = int.from_bytes(setup_end, "little")
    at = bits.bit_length() - 1
    flags: list[int] = []
    modes: list[int] = []
    while (at := at - _MODE_BITS) >= 6 and not bits >> at + 1 & 0xC0FFFFFFFF:
        flags.insert(0, bits >> at & 1)
        if (bits >> at - 6 & 63) + 1 == len(flags):
            modes = flags.copy()
    if not modes:
        raise damaged("Vorbis", "is damaged: its setup header names no mode")
    sizes = [(1 << (exponents >> 4 * is_long & 15)) // 4 for is_long in modes]
    numbers = np.arange(256) >> 1 & (1 << (len(modes) - 1).bit_length()) - 1
    return np.array(sizes, np.int64).take(numbers, mode="clip")


class VorbisClip(OggClip):
    def __init__(self, stream: OggStream, header: bytes) -> None:
        if len(header) < _HEADER.size or len(stream.heads) < _HEADER_PACKETS:
            raise damaged("Vorbis", "is damaged: its headers are not whole")
        channels, rate, exponents = _HEADER.unpack_from(header)
        setup = next(stream.packets(2))
        # For FFmpeg: the sizes of two headers, then all three. It has no use for the comments.
        self._setup = bytes([2, _HEADER.size, 7]) + header[: _HEADER.size] + b"\3vorbis" + setup
        table = _quarter_blocks(setup[-_MODES_BYTES:], exponents)
        first_bytes = stream.heads[_HEADER_PACKETS:] >> 8
        if (first_bytes & 1).any():
            raise damaged(
                "Vorbis", "is damaged or two files joined: a header stands amid its sound"
            )
        quarters = table.take(first_bytes)
        lengths = np.zeros_like(quarters)  # The first block only starts the overlap.
        np.add(quarters[:-1], quarters[1:], out=lengths[1:])
        super().__init__(stream, lengths, (rate, channels, "VORBIS"))
        self._check_for_lost_packets(exponents)

    def _check_for_lost_packets(self, exponents: int) -> None:
        """A copy that passed over damage has whole pages, but its positions jump by some blocks."""
        if (earlier := self._last_page()[1]) < 2:
            return
        jump = self._excess(earlier - 1) - self._excess(1)
        if jump > 1 << (exponents >> 4) and 4 * jump % (1 << (exponents & 15)) == 0:
            raise damaged("Vorbis", f"is damaged: the packets of {jump:,} frames are missing")

    def read_into(self, start: int, out: Samples) -> None:
        if not out.size:
            return
        with importing:
            import av

        def decode(packets: list[bytes], frames: int) -> Samples:
            queue = av.AudioFifo()
            for packet in map(av.Packet, packets):
                for frame in decoder.decode(packet):
                    queue.write(frame)
            joined = queue.read()
            return np.empty((0, 0), np.float32) if joined is None else to_floats(joined)

        first = self._packet_at(start)
        lead_in = next(self._stream.packets(_HEADER_PACKETS + first - 1))
        with ffmpeg_errors("Vorbis"), _borrow_decoder(self._setup) as decoder:
            decoder.decode(av.Packet(lead_in))
            self._read_packets(first, decode, start, out)
        check_finite(out)


@contextlib.contextmanager
def _borrow_decoder(setup: bytes) -> Iterator[AudioCodecContext]:
    """Making one costs as much as decoding a second, and a corpus has few different setups."""
    import av

    decoder: Any = _idle_decoders.pop(setup, None)
    if decoder is None:
        decoder = av.CodecContext.create("vorbis", "r")
        decoder.extradata, decoder.thread_count = setup, 1
        open_vorbis(decoder)
    yield decoder
    decoder.flush_buffers()
    if len(_idle_decoders) >= _MOST_IDLE_DECODERS:
        _idle_decoders.clear()
    _idle_decoders[setup] = decoder
