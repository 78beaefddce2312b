"""Takes several random windows of each recording."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from webdataset import reraise_exception

from .._arguments import check_count, check_seconds
from ..audio._clip import AudioMetaData
from ..audio._render import Rendering
from ..decoding._errors import undecodable
from ..decoding._transforming import SampleClips
from ..engine._random import draw_for
from ..engine._scope import Handler
from ..engine._stage import Context
from ..errors import AudioError
from ._editing import edit_each, own_key, part
from ._flat_map import FlatMap


class Crops(FlatMap):
    """Make `n` neighbouring samples of random windows of a clip, without decoding it.

    The crops of `x` have the keys `x-crop0`, `x-crop1` and so on, their `__offset__` in seconds,
    and the other members of `x`. They are drawn independently, and anew in each pass.

    Args:
        n: How many crops each clip gives.
        seconds: The length of a crop. A shorter clip is given whole, `n` times.
        handler: Gets the error for a sample that has no audio, or whose clips are no stems.
    """

    def __init__(self, n: int, seconds: float, *, handler: Handler = reraise_exception) -> None:
        check_count("n", n, is_required=True)
        check_seconds("seconds", seconds, is_required=True)
        self._count = int(n)
        self._cropping = Rendering(crop_seconds=float(seconds))
        self._handler = handler

    def describe(self) -> str:
        return f"crops({self._count}, {self._cropping.crop_seconds})"

    def outputs(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        key = own_key(self, "crops", context)

        def crops(clips: SampleClips) -> list[dict[str, Any]]:
            draws = [draw_for(key, (context.current_id, n)) for n in range(self._count)]
            return [
                part(clips, f"-crop{number}", functools.partial(self._frames, clips, draw))
                for number, draw in enumerate(draws)
            ]

        return edit_each(inputs, crops, "crops", self._handler, context)

    def _frames(self, clips: SampleClips, draw: float, meta: AudioMetaData) -> range:
        try:
            window = self._cropping.crop(meta, draw, clips.metas if clips.metas[1:] else ())
        except AudioError as error:
            raise undecodable(clips.members, clips.fields[0], error) from error
        return range(window.start, window.start + window.count)
