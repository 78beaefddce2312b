"""What Opus and Vorbis share in Ogg: where each packet plays, and reading a window of them.

Positions are counted from the packets. Those that the pages state may start above or below zero, or
be rounded, after a stream was copied or cut. They tell only how much padding the end has.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .._limits import TRUSTED_SAMPLES_PER_BYTE
from ._clip import AudioMetaData, Clip, Samples, check_decoded, check_format, damaged
from ._ogg_pages import OggStream

_PACKETS_AT_ONCE = 128
_NO_POSITION = -1

Decode = Callable[[list[bytes], int], Samples]
"""Takes a stream's next packets and the frames that they should give."""


class OggClip(Clip):
    """`lengths` are the frames of each packet after the headers, in the unit of the positions.

    `skip` of them are dropped at the start, and `step` of them make one frame of the clip.
    """

    def __init__(
        self,
        stream: OggStream,
        lengths: NDArray[np.int64],
        format: tuple[int, int, str],
        skip: int = 0,
        step: int = 1,
    ) -> None:
        rate, channels, encoding = format
        self._name = encoding.title()
        if not (rate and channels):
            raise damaged(self._name, "is damaged: its header states no rate or no channel")
        check_format(rate, channels)
        self._stream, self._headers = stream, len(stream.heads) - len(lengths)
        self._edges = np.zeros(len(lengths) + 1, np.int64)
        """Where each packet starts, and then where the last one ends."""
        lengths.cumsum(out=self._edges[1:])
        frames = max(self._find_end() - skip, 0) // step
        if frames * channels > len(stream.data) * TRUSTED_SAMPLES_PER_BYTE:
            check_decoded(frames * channels)
        if skip or step > 1:
            self._edges = self._edges // step - skip // step
        self.meta = AudioMetaData(rate, frames, channels, 0, encoding)

    def _find_end(self) -> int:
        """The last page may state less than its packets hold, to trim the encoder's padding."""
        page, earlier = self._last_page()
        least, total = int(self._edges[earlier]), int(self._edges[-1])
        granule = self._stream.page(page).granule
        stated = granule - (self._excess(earlier - 1) if least else 0)
        return stated if granule != _NO_POSITION and least <= stated <= total else total

    def _last_page(self) -> tuple[int, int]:
        """The last on which a packet ends, and how many packets of sound end before it."""
        page = self._stream.page_of(len(self._stream.heads) - 1)
        return page, max(int(self._stream.counts[page - 1]) - self._headers, 0) if page else 0

    def _excess(self, packet: int) -> int:
        """How far the page on which this packet ends is ahead of the count."""
        page = self._stream.page_of(self._headers + packet)
        counted = self._edges[self._stream.counts[page] - self._headers]
        return self._stream.page(page).granule - int(counted)

    def _packet_at(self, frame: int) -> int:
        return max(int(self._edges.searchsorted(frame, "right")) - 1, 0)

    def _read_packets(self, first: int, decode: Decode, start: int, out: Samples) -> None:
        """Decode from the packet `first` on, and keep the frames from `start` on."""
        if not out.size:
            return
        stop = start + out.shape[1]
        last = self._packet_at(stop - 1)
        packets = self._stream.packets(self._headers + first)
        for index in range(first, last + 1, _PACKETS_AT_ONCE):
            some = list(itertools.islice(packets, min(last + 1 - index, _PACKETS_AT_ONCE)))
            begin, end = int(self._edges[index]), int(self._edges[index + len(some)])
            block = decode(some, end - begin)
            if block.shape != (len(out), end - begin):
                raise damaged(self._name, f"is damaged: it does not decode near frame {end:,}")
            if end > start:
                kept = block[:, max(start - begin, 0) : stop - begin]
                at = max(begin - start, 0)
                out[:, at : at + kept.shape[1]] = kept
