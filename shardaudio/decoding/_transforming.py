"""Applies a lazy transform (audio/_transforms.py) to every audio member of a sample.

An encoded member stays encoded, as `LazyAudio`. A decoded one stays a (tensor, rate) pair.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..audio._clip import AudioMetaData, Clip, Samples, check_decoded
from ..errors import AudioError, ShardAudioError
from ._clips import clip_fields, is_decoded, open_field
from ._errors import undecodable
from ._lazy import LazyAudio, as_sample, raw_members

_INDEXED = ("OPUS", "VORBIS")  # Open in Ogg, they hold an index of a fifth of their size.
_QUICKLY_INDEXED_BYTES = 1 << 18


def transform_sample(
    sample: Mapping[str, Any], transform: Callable[[Clip], Clip]
) -> dict[str, Any]:
    """A new sample, in which each clip is `transform(clip)`. Nothing is decoded."""
    return as_sample({**raw_members(sample), **SampleClips(sample).transformed(transform)})


class _Closable(Clip):
    """A clip that waits in a buffer as its bytes alone, and is opened again when it is read."""

    def __init__(self, clip: Clip, field: str, data: bytes) -> None:
        self.meta, self._field, self._data = clip.meta, field, data
        self._clip: Clip | None = clip

    def _open(self) -> Clip:
        return self._clip or open_field({self._field: self._data}, self._field)

    def read_into(self, start: int, out: Samples) -> None:
        self._open().read_into(start, out)

    def seek_into(self, start: int, out: Samples) -> None:
        clip = self._open()
        if len(self._data) > _QUICKLY_INDEXED_BYTES:  # Its other excerpts will follow.
            self._clip = clip
        clip.seek_into(start, out)

    def shrink(self) -> None:
        self._clip = None


class SampleClips:
    """A sample's audio members, opened once however many transforms are applied to them."""

    def __init__(self, sample: Mapping[str, Any]) -> None:
        self.members = raw_members(sample)
        self.fields = clip_fields(self.members)

    @functools.cached_property
    def clips(self) -> dict[str, Clip | str]:
        """By field. A string says why that member does not open."""
        clips: dict[str, Clip | str] = {}
        for field in self.fields:
            if self.members[field] is None:
                continue
            try:
                clips[field] = clip = open_field(self.members, field)
            except ShardAudioError as error:
                clips[field] = " ".join(error.args)
                continue
            data = self.members[field]
            if clip.meta.encoding in _INDEXED and type(data) is bytes and data.startswith(b"OggS"):
                clips[field] = _Closable(clip, field, data)
        return clips

    @functools.cached_property
    def metas(self) -> list[AudioMetaData]:
        """Of the members that open."""
        return [clip.meta for clip in self.clips.values() if isinstance(clip, Clip)]

    def shrink(self) -> None:
        """Let go of what was decoded or indexed to open a clip."""
        for clip in self.clips.values():
            if not isinstance(clip, str):
                clip.shrink()

    def transformed(self, transform: Callable[[Clip], Clip]) -> dict[str, Any]:
        """The members that change, by field. `transform` may return its clip to leave it as it is.

        A member that does not open is an error only once it is decoded, as it was before. An
        AudioError of `transform` is raised here, with the names of the shard and the member.
        """
        changed: dict[str, Any] = {}
        for field, clip in self.clips.items():
            if isinstance(clip, str):
                changed[field] = LazyAudio(clip)
                continue
            try:
                result = transform(clip)
                if result is clip:
                    continue
                value = self.members[field]
                if is_decoded(value):
                    changed[field] = _read_like(value[0], result), result.meta.sample_rate
                else:
                    changed[field] = LazyAudio(result)
            except AudioError as error:
                raise undecodable(self.members, field, error) from error
        return changed


def _read_like(original: torch.Tensor | np.ndarray[Any, Any], clip: Clip) -> Any:
    """The clip's samples, with the type, dtype and device of `original`. Flat mono stays flat."""
    channels, frames = clip.meta.num_channels, clip.meta.num_frames
    check_decoded(channels * frames)
    samples: Any = np.empty((channels, frames), "f8" if original.dtype.itemsize > 4 else "f4")
    clip.read_into(0, samples)
    if original.ndim == 1 and channels == 1:
        samples = samples[0]
    if isinstance(original, torch.Tensor):
        return torch.from_numpy(samples).to(original)
    return samples.astype(original.dtype, copy=False)
