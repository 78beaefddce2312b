"""Cuts a sample's audio as its row says, and never makes one cut twice."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from ..audio._clip import AudioMetaData, Clip
from ..audio._transforms import Excerpt, SomeChannels
from ..errors import LabelError
from ..formats._text import decode_text, parse_json
from ..labels._columns import AnyCase, columns_of, name_in
from ..labels._cuts import ROUNDING_SECONDS, Cut
from ..labels._excerpts import select
from ..labels._match import Match, cut_columns_of
from ..labels._names import parse_name
from ..labels._options import Reading
from ._offsets import OFFSET, SPEED
from ._transforming import SampleClips

_SAME_SECONDS = 0.002


class RowWithCut(AnyCase):
    """A row that was read with `segments=`, so that its columns do not tell how it was cut."""

    cut: Cut | None = None


def cut_in(row: Mapping[str, Any]) -> Cut | None:
    """The cut that an earlier `join` has made for this row."""
    if isinstance(row, RowWithCut):
        return row.cut
    cut = cut_columns_of(row, columns_of(row), ()).cut(row)
    return cut.without_doubt() if cut and not cut.fault else None


class Recording(SampleClips):
    """A sample's audio, of which rows state parts. It is opened only when a row does."""

    @functools.cached_property
    def _meta(self) -> AudioMetaData:
        return next(iter(self.metas), AudioMetaData(1, 0, 0, 0, ""))

    def packed_cut(self, reading: Reading) -> Cut | None:
        """The span that `pack` has cut out. It keeps the recording's name, and the row as JSON."""
        row = self.members.get("json")
        if isinstance(row, bytes):
            with contextlib.suppress(ValueError):
                row = parse_json(decode_text(row))
        if not isinstance(row, dict):
            return None
        columns = columns_of(row, reading.on)
        cuts = (cut_columns_of(row, columns, roles).cut(row) for roles in (reading.segments, ()))
        cut = next((cut for cut in cuts if cut and cut.start), None)
        stems = [parse_name(name_in(row[column])).parts[0] for column in columns.sources]
        if cut is None or parse_name(str(self.members["__key__"])).parts[0] not in stems:
            return None
        seconds = self._meta.num_frames / self._meta.sample_rate
        with contextlib.suppress(LabelError):
            duration = cut.seconds(self._meta.sample_rate)[1]
            if duration is None or abs(duration - seconds) <= 2 * ROUNDING_SECONDS:
                return cut
        return None

    def is_cut_as(self, made: Cut, stated: Cut | None) -> bool:
        """Whether a row can belong to a sample that is already cut: it says the same, or less."""
        if stated is None or (stated := stated.without_doubt()) is None:
            return True
        if None not in (made.channels, stated.channels) and made.channels != stated.channels:
            return False
        if made.start is None or stated.start is None:
            return True
        rate = self._meta.sample_rate
        try:
            (offset, duration), (other_offset, other) = made.seconds(rate), stated.seconds(rate)
        except LabelError:
            return False
        if abs(offset - other_offset) > _SAME_SECONDS:
            return False
        if duration and other:
            return abs(duration - other) <= _SAME_SECONDS
        seconds = self._meta.num_frames / rate
        return abs((duration or other or seconds) - seconds) <= ROUNDING_SECONDS

    def cut_members(self, cut: Cut, match: Match, is_only_cut: bool) -> dict[str, Any]:
        """The audio members that the cut changes, by field, and the offset of a span."""
        if cut.fault:
            raise LabelError(cut.fault)
        may_be_label = is_only_cut and not cut.is_sure and (match.is_by_id or cut.start is None)
        if not self.fields and not may_be_label:
            raise LabelError(
                "it states a segment, but the sample has no audio to cut. Make its audio a "
                "(tensor, rate) pair before join(), or pass segments=False."
            )
        if cut.start is not None and SPEED in self.members:
            raise LabelError(
                "it states a span, but speed() has changed the clip's times. Put join() before "
                "speed(), or pass segments=False."
            )
        offsets: dict[str, float] = {}

        def cut_clip(clip: Clip) -> Clip:
            excerpt, offset = excerpt_of(clip, cut, is_only_cut, match.names_source)
            if offset:  # A row may also name a window.
                offsets[OFFSET] = float(self.members.get(OFFSET) or 0) + offset[OFFSET]
            return excerpt

        return self.transformed(cut_clip) | offsets


def excerpt_of(
    clip: Clip, cut: Cut, is_only_cut: bool, names_source: bool = False
) -> tuple[Clip, dict[str, float]]:
    """The arguments are those of `select`.

    Returns:
        The part, which is the clip itself if the cut leaves all of it. And, if the cut states a
        span, the member that tells a sample its offset.
    """
    part = select(cut, clip.meta, is_only_cut, names_source)
    offset = {} if cut.start is None else {OFFSET: part.frames.start / clip.meta.sample_rate}
    if part.is_all_of(clip.meta):
        return clip, offset
    if part.channels is not None:
        clip = SomeChannels(clip, part.channels)
    return Excerpt(clip, part.frames.start, len(part.frames)), offset
