"""Opens every format but FLAC and WAV. Their framing is checked from end to end, in memory.

This module is imported on first use, since it loads libsndfile.
"""

from __future__ import annotations

from ..errors import AudioError
from ._av import AvClip
from ._clip import Clip, damaged, truncated
from ._containers import ADTS, find_container
from ._flac_format import FlacFormat, parse_frame_header
from ._mp3 import open_mp3
from ._ogg import open_ogg
from ._sndfile import SndfileClip, SndfileRefusedError
from ._sphere import open_sphere


def open_other_format(data: bytes, start: int, hint: str) -> Clip:
    """`start` is the offset after any ID3 tag. `hint` is a name in lower case, or empty."""
    if data.startswith(b"OggS"):
        return open_ogg(data)
    if data.startswith(b"NIST_1A"):
        return open_sphere(data)
    if container := find_container(data):
        try:
            return container.open(data)
        except AudioError:  # FLAC's frames share a sync code with those of AAC.
            if container is ADTS and parse_frame_header(data, 0, FlacFormat(0, 0, 0, 1)):
                raise damaged("FLAC", "has no header: it starts at a frame") from None
            raise
    if clip := open_mp3(data, start, may_skip=start > 0):
        return clip
    try:
        return SndfileClip(data)
    except SndfileRefusedError:
        if container := find_container(data, shared=True):
            return container.open(data)
        if clip := open_mp3(data, start, may_skip=hint.endswith("mp3") or data[0] == 0):
            return clip
    if len(data) < 32:
        raise truncated("audio", f"its {len(data)} bytes hold no whole header")
    return AvClip(data)
