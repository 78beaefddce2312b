"""MP3 frames through the C extension."""

from __future__ import annotations

import contextlib
from array import array

from ._backend import backend
from ._clip import AudioMetaData, Clip, Samples, damaged

with contextlib.suppress(ImportError):  # absent from installations without a compiler
    from . import _kernel

# In the order of mp3_status in kernel/mp3/mp3.h.
_PROBLEMS = (None, "has an invalid header", "has impossible side information", "is missing")


class Mp3Clip(Clip):
    """Any window costs its own length, and equals that slice of the whole.

    `offsets` are where each frame starts in `data`, and where the last one ends. The clip starts
    at the sample `first` of those frames.
    """

    mixes_down = True

    def __init__(self, data: bytes, offsets: array[int], first: int, meta: AudioMetaData) -> None:
        self._data = data
        self._offsets = offsets
        self._first = first
        self.meta = meta

    def read_into(self, start: int, out: Samples) -> None:
        status, frame = _kernel.decode_mp3(
            backend(), self._data, self._offsets, self.meta.num_channels, self._first + start, out
        )
        if status:
            raise damaged("MP3", f"is damaged: its frame {frame:,} {_PROBLEMS[status]}")
