"""NIST SPHERE. libsndfile takes the length from the file's size, so the header's is checked."""

from __future__ import annotations

import re

from ._av import AvClip
from ._clip import Clip, damaged, truncated
from ._sndfile import SndfileClip

_HEADER_SIZE = re.compile(rb"NIST_1A\s+(\d{1,9})\s")
_MOST_PADDING_FRAMES = 512
_SAMPLE_COUNT = re.compile(rb"\nsample_count -i (\d{1,18})\s")


def open_sphere(data: bytes) -> Clip:
    match = _HEADER_SIZE.match(data)
    header_size = int(match[1]) if match else 1024
    if len(data) < header_size:
        raise truncated("SPHERE", "it ends inside its header")
    header = data[:header_size]
    if b"embedded-shorten" in header:
        return AvClip(data, "SPHERE (shorten)", "nistsphere")
    clip = SndfileClip(data)
    match = _SAMPLE_COUNT.search(header)
    stated, held = int(match[1]) if match else 0, clip.meta.num_frames
    if stated > held:
        raise truncated("SPHERE", f"it holds {held:,} of the {stated:,} frames stated")
    if stated and held - stated > _MOST_PADDING_FRAMES:
        raise damaged(
            "SPHERE", f"holds {held:,} frames but states {stated:,}, as two joined files do"
        )
    clip.meta.num_frames = stated or held
    return clip
