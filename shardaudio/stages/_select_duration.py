"""Filters clips by the duration in their headers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from webdataset import reraise_exception

from ..decoding._clips import find_field, open_field
from ..decoding._errors import require_sample
from ..engine._scope import Handler
from ..engine._stage import Context, Stage
from ..errors import ShardAudioError


class SelectDuration(Stage):
    """Keep the samples whose clip has a duration within bounds. Only headers are read.

    Args:
        min_seconds: The shortest duration that is kept.
        max_seconds: The longest.
        field: Which member is the clip, such as "flac;wav". By default, the only audio.
        handler: Gets the error for a sample whose clip cannot be found or opened.
    """

    def __init__(
        self,
        min_seconds: float | None = None,
        max_seconds: float | None = None,
        *,
        field: str | None = None,
        handler: Handler = reraise_exception,
    ) -> None:
        self._shortest = min_seconds or 0
        self._longest = math.inf if max_seconds is None else max_seconds
        if not 0 <= self._shortest <= self._longest:
            raise ValueError(
                f"Give 0 <= min_seconds <= max_seconds, not {min_seconds} and {max_seconds}."
            )
        self._field = field
        self._handler = handler

    def describe(self) -> str:
        return f"select_duration({float(self._shortest)}, {float(self._longest)})"

    def apply(self, inputs: Iterator[Any], context: Context) -> Iterator[Any]:
        for sample in inputs:
            require_sample(sample, "select_duration")
            try:
                meta = open_field(sample, find_field(sample, self._field)).meta
            except ShardAudioError as error:
                if context.handle(self._handler, error):
                    continue
                return
            if self._shortest <= meta.num_frames / meta.sample_rate <= self._longest:
                yield sample
