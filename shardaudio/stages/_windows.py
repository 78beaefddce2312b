"""Cuts each recording into consecutive windows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from webdataset import reraise_exception

from .._arguments import check_seconds
from ..audio._clip import AudioMetaData
from ..decoding._transforming import SampleClips
from ..engine._scope import Handler
from ..engine._stage import Context
from ._editing import edit_each, part
from ._flat_map import FlatMap


class Windows(FlatMap):
    """Make a sample of each consecutive window of a clip, without decoding it.

    The windows of `x` have the keys `x-win0`, `x-win1` and so on, their `__offset__` in seconds,
    and the other members of `x`. The last is the first that reaches the end, and may be short.

    Args:
        seconds: The length of a window.
        hop_seconds: From one window's start to the next one's. By default, `seconds`.
        handler: Gets the error for a sample that has no audio.
    """

    def __init__(
        self,
        seconds: float,
        hop_seconds: float | None = None,
        *,
        handler: Handler = reraise_exception,
    ) -> None:
        check_seconds("seconds", seconds, is_required=True)
        check_seconds("hop_seconds", hop_seconds)
        self._seconds, self._hop_seconds = float(seconds), float(hop_seconds or seconds)
        self._handler = handler

    def describe(self) -> str:
        return f"windows({self._seconds}, {self._hop_seconds})"

    def outputs(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        return edit_each(inputs, self._windows, "windows", self._handler, context)

    def _windows(self, clips: SampleClips) -> Iterator[dict[str, Any]]:
        """Times count frames of the first clip, and the longest clip says where the end is."""
        rate = next((meta.sample_rate for meta in clips.metas), 1)
        size, hop = (max(round(each * rate), 1) for each in (self._seconds, self._hop_seconds))
        end = max((meta.num_frames * rate / meta.sample_rate for meta in clips.metas), default=0)
        for number in itertools.count():
            start = number * hop
            frames_of = functools.partial(_at_own_rate, start, start + size, rate)
            yield part(clips, f"-win{number}", frames_of)
            if start + max(size, hop) >= end:
                return


def _at_own_rate(start: int, stop: int, rate: int, meta: AudioMetaData) -> range:
    return range(round(start * meta.sample_rate / rate), round(stop * meta.sample_rate / rate))
