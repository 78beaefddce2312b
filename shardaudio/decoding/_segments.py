"""A segment of a recording, and the sample that carries it without cutting it.

The segments of a recording share its bytes. Our own stages look at a sample through `raw_members`,
and decode a segment straight from those. To everyone else the sample is a dict of bytes: the first
look at the member makes it a file of just that segment.
"""

from __future__ import annotations

import dataclasses
import gzip
from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from ..audio._clip import Clip, Samples
from ..audio._encode import encode_audio
from ..audio._render import Rendering
from ..errors import AudioError, ShardAudioError
from ._errors import undecodable


class Excerpt(Clip):
    def __init__(self, whole: Clip, start: int, count: int) -> None:
        self._whole, self._start = whole, start
        self.meta = dataclasses.replace(whole.meta, num_frames=count)

    def read_into(self, start: int, out: Samples) -> None:
        self._whole.seek_into(self._start + start, out)

    def read_integers(self, start: int, count: int) -> NDArray[Any] | None:
        return self._whole.read_integers(self._start + start, count)


@dataclasses.dataclass(frozen=True, slots=True)
class Segment:
    content: Clip | str
    """A string says what is wrong with the recording. That matters only if it is decoded."""

    def open(self) -> Clip:
        if isinstance(self.content, str):
            raise AudioError(self.content)
        return self.content

    def encode(self, field: str) -> bytes:
        """Exactly the segment's samples: as FLAC if the recording is FLAC, and else as WAV."""
        clip = self.open()
        meta, whole = clip.meta, Rendering()
        window = whole.crop(meta, 0)
        samples = clip.read_integers(0, meta.num_frames)
        if samples is None:
            samples = whole.render(clip, window)
        # FLAC's common subset, which alone libsndfile writes, lacks some depths and rates.
        is_common_rate = meta.sample_rate < 1 << 16 or meta.sample_rate in range(0, 655_351, 10)
        is_flac = meta.encoding == "FLAC" and meta.bits_per_sample <= 24 and is_common_rate
        data = encode_audio(samples, meta.sample_rate, "flac" if is_flac else "wav").data
        return gzip.compress(data, 1, mtime=0) if field.endswith(".gz") else data


class SegmentSample(dict[str, Any]):
    def __getitem__(self, field: str) -> Any:
        value = super().__getitem__(field)
        if isinstance(value, Segment):
            try:
                value = self[field] = value.encode(field)
            except ShardAudioError as error:
                raise undecodable(self, field, error) from error
        return value

    def __iter__(self) -> Iterator[str]:
        """With this defined, `dict(sample)` and `{**sample}` go through `__getitem__`."""
        return super().__iter__()

    def _cut(self) -> SegmentSample:
        for field in list(self):
            self[field]
        return self

    def get(self, field: str, default: Any = None) -> Any:
        return self[field] if field in self else default  # noqa: SIM401

    def pop(self, field: str, *default: Any) -> Any:
        self.get(field)
        return super().pop(field, *default)

    def setdefault(self, field: str, default: Any = None) -> Any:
        self.get(field)
        return super().setdefault(field, default)

    def items(self) -> Any:
        return dict.items(self._cut())

    def values(self) -> Any:
        return dict.values(self._cut())

    def popitem(self) -> tuple[str, Any]:
        return dict.popitem(self._cut())

    def copy(self) -> SegmentSample:
        return SegmentSample(dict.items(self))

    __copy__ = copy

    def __eq__(self, other: object) -> bool:
        return dict(self) == (dict(other) if isinstance(other, dict) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        """An error here would be lost in a queue's thread, so it goes along to the receiver."""
        members = {}
        for field in list(self):
            try:
                members[field] = self[field]
            except ShardAudioError as error:
                members[field] = Segment(" ".join(error.args))
        has_failed = any(isinstance(value, Segment) for value in members.values())
        return SegmentSample if has_failed else dict, (members,)


def raw_members(sample: Mapping[str, Any]) -> Mapping[str, Any]:
    """The sample's members as they are held, with a `Segment` for one that is not yet cut."""
    return dict(dict.items(sample)) if isinstance(sample, SegmentSample) else sample


def as_sample(members: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `raw_members`."""
    has_segment = any(isinstance(value, Segment) for value in members.values())
    return SegmentSample(members) if has_segment else members
