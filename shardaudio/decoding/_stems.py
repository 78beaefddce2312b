"""The audio members of one sample, its stems, are cropped from one start time.

A decode handler sees one member at a time. It finds the others here.
"""

from __future__ import annotations

import contextlib
import inspect
import random
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from typing import Any

from webdataset import autodecode

from ..audio._clip import AudioMetaData
from ..audio._render import FrameWindow, Rendering
from ._clips import clip_fields, holds_video, open_field
from ._errors import DecodingError
from ._lazy import LazyAudio, raw_members
from ._offsets import offset_at

Draw = Callable[[], float]
"""Gives the number in [0, 1) that places a sample's crop."""


class Stems:
    """Places the crops of one sample. Nothing is drawn or opened until a crop is asked for."""

    __slots__ = ("_draw", "_drawn", "_metas", "_only", "_sample", "offset")

    def __init__(
        self,
        sample: Mapping[str, Any],
        draw: Draw | None = None,
        only: Collection[str] | None = None,
    ) -> None:
        """`only` names the members that are decoded, if not all are."""
        self._sample, self._draw, self._only = sample, draw or random.random, only
        self._drawn: float | None = None
        self._metas: list[AudioMetaData] = []
        self.offset: float | None = None
        """Of the crops in their recording, once one is placed."""

    def crop(self, rendering: Rendering, meta: AudioMetaData) -> FrameWindow:
        if self._drawn is None:
            self._drawn, self._metas = self._draw(), self._read_headers()
        window = rendering.crop(meta, self._drawn, self._metas)
        self.offset = offset_at(self._sample, window.start, meta)
        return window

    def has_audio_besides_video(self) -> bool:
        members = self._members()
        return any(not holds_video(field, members[field]) for field in clip_fields(members))

    def _members(self) -> Mapping[str, Any]:
        members, only = raw_members(self._sample), self._only
        return members if only is None else {f: v for f, v in members.items() if f in only}

    def _read_headers(self) -> list[AudioMetaData]:
        members = self._members()
        fields = [f for f in clip_fields(members) if isinstance(members[f], bytes | LazyAudio)]
        if len(fields) < 2:
            return []
        metas = []
        for field in fields:
            with contextlib.suppress(DecodingError):  # It is raised when that member is decoded.
                metas.append(open_field(members, field).meta)
        return metas


DECODING: ContextVar[Stems | None] = ContextVar("shardaudio_stems", default=None)
"""The stems of the sample that our `Decoder` is decoding."""


def current_stems() -> Stems:
    return DECODING.get() or _stems_in_webdataset() or Stems({})


def _stems_in_webdataset() -> Stems | None:
    """webdataset's decoder tells a handler nothing of the sample, so only its frame shows that."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not autodecode.Decoder.decode.__code__:
        frame = frame.f_back
    if frame is None:
        return None
    # There is a frame for each sample, so what is kept in it lasts just as long as it should.
    names = frame.f_locals
    fresh = Stems(names["sample"], only=names["self"].only)
    stems: Stems = names.setdefault("_shardaudio_stems", fresh)
    return stems
