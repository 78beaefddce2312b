"""Applies a row's cut to a clip: is the clip the recording to cut, or the finished segment?"""

from __future__ import annotations

from typing import NamedTuple

from .._wording import spell
from ..audio._clip import AudioMetaData
from ..errors import LabelError
from ._cuts import ROUNDING_SECONDS, Certainty, Cut, channel_advice, segments_advice

_TWO_DECIMALS = 0.01
_PADDING_SECONDS = 0.1
"""What a codec may have added to a finished clip."""


class Selection(NamedTuple):
    frames: range
    channels: tuple[int, ...] | None
    """Empty for their average, and None for all."""

    def is_all_of(self, meta: AudioMetaData) -> bool:
        return len(self.frames) == meta.num_frames and self.channels is None


def select(
    cut: Cut, meta: AudioMetaData, is_only_cut: bool, names_source: bool = False
) -> Selection:
    """A clip can be the finished segment only if its rows state no other cut of it.

    `names_source`: the row fits the clip by an id, and gives another name as that of its recording.
    """
    frames = range(meta.num_frames)
    if cut.start is not None:
        offset, duration = cut.seconds(meta.sample_rate)
        seconds = meta.num_frames / meta.sample_rate
        if not (is_only_cut and _is_finished(cut.kind, offset, duration, seconds, names_source)):
            if cut.kind is Certainty.DOUBTFUL or (cut.kind is Certainty.LIKELY and names_source):
                raise LabelError(
                    f"it states a span from {offset:g} s, which may be a segment to cut or only a "
                    f"label. {segments_advice()}"
                )
            frames = _frames(offset, duration, meta)
    may_be_finished = is_only_cut and len(frames) == meta.num_frames
    return Selection(frames, _channels(cut.channels, meta.num_channels, may_be_finished))


def _is_finished(
    kind: Certainty, offset: float, duration: float | None, seconds: float, names_source: bool
) -> bool:
    overrun = offset + (duration or 0) - seconds
    is_outside = offset >= seconds or overrun > ROUNDING_SECONDS
    if is_outside and (kind is Certainty.DOUBTFUL or (kind is Certainty.LIKELY and names_source)):
        return True
    if not duration:  # NeMo writes an offset and a duration of 0 for a whole file.
        return offset == 0
    if is_outside or (names_source and kind is not Certainty.SURE):
        return abs(duration - seconds) <= _PADDING_SECONDS
    if names_source:
        return abs(duration - seconds) <= ROUNDING_SECONDS
    return abs(duration - seconds) <= _TWO_DECIMALS and (overrun > 0 or kind is not Certainty.SURE)


def _frames(offset: float, duration: float | None, meta: AudioMetaData) -> range:
    rate, frames = meta.sample_rate, meta.num_frames
    seconds = frames / rate
    if offset >= seconds or offset + (duration or 0) > seconds + ROUNDING_SECONDS:
        length = "" if duration is None else f" and the duration {duration:g}"
        raise LabelError(
            f"a segment with the offset {offset:g}{length} passes the end of its recording, which "
            f"lasts {seconds:.3f} s. Give times in seconds, from the start of this recording. "
            f"If the clip is already cut, pass {spell('segments=False', '--no-segments')}."
        )
    start = round(offset * rate)
    stop = frames if duration is None else min(start + round(max(duration, 0) * rate), frames)
    if stop <= start:
        raise LabelError("its segment is empty. Give a duration above 0, or none for all the rest.")
    return range(start, stop)


def _channels(
    wanted: tuple[int, ...] | None, count: int, may_be_finished: bool
) -> tuple[int, ...] | None:
    if wanted is None or wanted == tuple(range(count)) or (not wanted and count == 1):
        return None
    if max(wanted, default=0) < count:
        return wanted
    if may_be_finished and len(wanted) == count:
        return None  # The row says which channels of its recording the clip was made from.
    raise LabelError(
        f"it names the channel {max(wanted)}, but its recording has {count}, counted from 0. "
        f"Correct it, or {channel_advice()}"
    )
