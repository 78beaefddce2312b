"""Where a sample's audio lies in its recording.

The sample itself carries that, so it outlasts decoding and a user's `map`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..audio._clip import AudioMetaData

OFFSET = "__offset__"
"""The seconds of the recording that precede a segment, a window or a crop."""
SPEED = "__speed__"
"""The seconds of the recording in each second of the clip."""


def offset_at(sample: Mapping[str, Any], frame: int, meta: AudioMetaData) -> float:
    """The time in the recording of a frame of one of the sample's clips."""
    return float(sample.get(OFFSET) or 0) + frame / meta.sample_rate * float(sample.get(SPEED) or 1)
