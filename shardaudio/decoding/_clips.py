"""Finds a sample's clip, encoded or decoded, and opens it without decoding."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..audio._clip import Clip, DecodedClip
from ..audio._probe import (
    has_audio_extension,
    has_video_extension,
    is_video,
    looks_like_audio,
    open_clip,
)
from ..audio._source import MemorySource
from ..errors import AudioError
from ..formats._compression import gunzip
from ._errors import DecodingError, undecodable, unsuitable
from ._lazy import LazyAudio, raw_members

GZIP_MAGIC = b"\x1f\x8b"
_MOST_CHANNELS = 64
_NOT_DECODED = (bytes, str)
_BYTES = (bytes, bytearray, memoryview)


def is_decoded(value: Any) -> bool:
    """Whether it is a pair of samples and their rate."""
    return (
        isinstance(value, tuple | list)  # A DataLoader turns tuples into lists.
        and len(value) == 2
        and isinstance(value[0], torch.Tensor | np.ndarray)
        and isinstance(value[1], numbers.Integral)
    )


@functools.lru_cache(maxsize=1024)
def _is_named_as_audio(field: str) -> bool:
    return has_audio_extension(field.removesuffix(".gz"))


def holds_video(field: str, value: Any) -> bool:
    if isinstance(value, bytes):
        return is_video(field, value)
    return has_video_extension(field) and not (is_decoded(value) or isinstance(value, LazyAudio))


def clip_fields(sample: Mapping[str, Any]) -> list[str]:
    """The names of the sample's audio members. A video counts only if it has no other audio."""
    members = raw_members(sample)
    found = [
        name
        for name, value in members.items()
        if _is_named_as_audio(name)
        or (type(value) not in _NOT_DECODED and (is_decoded(value) or isinstance(value, LazyAudio)))
    ]
    if len(found) > 1:
        return [name for name in found if not holds_video(name, members[name])] or found
    return found or [
        name
        for name, value in members.items()
        if isinstance(value, bytes) and (name == "audio" or looks_like_audio(value))
    ]


def find_field(sample: Mapping[str, Any], wanted: str | None) -> str:
    """The name of the sample's one clip, or the first of `wanted` ("flac;wav") that it has."""
    if wanted is not None:
        spellings = wanted.lower().split(";") + wanted.split(";")
        found = [name for name in spellings if name in sample][:1]
    else:
        found = clip_fields(sample)
    if len(found) == 1:
        return found[0]
    if found:
        raise unsuitable(
            sample,
            None,
            f"the sample has several clips, {found}. Choose one with field=. If they are "
            "different samples with dots in their names, pass keys='last-dot' to WebDataset.",
        )
    if "nodata" in sample:
        raise unsuitable(
            sample,
            "nodata",
            "it is Lhotse's placeholder for a cut that has no audio. Leave those out with "
            ".select(lambda sample: 'nodata' not in sample).",
        )
    raise unsuitable(
        sample,
        None,
        f"the sample has no {wanted or 'audio'} among its members "
        f"{[name for name in sample if not name.startswith('__')]}. Name its audio with field=, or "
        "skip it with a handler. If its members lie apart in the shard, pack it with "
        "tar --sort=name.",
    )


def open_other_clips(
    sample: Mapping[str, Any], fields: list[str], encoded_only: bool
) -> dict[str, Clip]:
    """The sample's audio members but `fields`."""
    members, clips = raw_members(sample), {}
    for name in clip_fields(members):
        value = members[name]
        if name in fields or value is None or isinstance(value, str):
            continue
        if encoded_only and not isinstance(value, bytes | LazyAudio):
            continue
        try:
            clips[name] = open_field(sample, name)
        except DecodingError:
            # Other data may start like audio by chance.
            if _is_named_as_audio(name) or not isinstance(value, bytes):
                raise
    return clips


def open_field(sample: Mapping[str, Any], field: str) -> Clip:
    value = raw_members(sample)[field]
    try:
        if isinstance(value, _BYTES):
            data = value if type(value) is bytes else bytes(value)
            return open_clip(MemorySource(gunzip(data) if data[:2] == GZIP_MAGIC else data), field)
        if isinstance(value, LazyAudio):
            return value.open()
        if is_decoded(value):
            return _open_decoded(*value)
        raise AudioError(
            f"it holds {type(value).__name__}, not encoded audio or a (tensor, rate) pair. "
            "Make it such a pair with map()."
        )
    except Exception as error:
        raise undecodable(sample, field, error) from error


def _open_decoded(audio: Any, rate: int) -> Clip:
    if isinstance(audio, torch.Tensor):
        is_narrow_float = audio.is_floating_point() and audio.dtype.itemsize < 4
        audio = (audio.float() if is_narrow_float else audio).numpy(force=True)
    samples = np.atleast_2d(audio)
    seems_transposed = len(samples) > max(_MOST_CHANNELS, samples.shape[1])
    if samples.ndim != 2 or not len(samples) or seems_transposed or rate <= 0:
        raise AudioError(
            f"its audio has the shape {samples.shape} at {rate} Hz. Give [channels, frames] or "
            "[frames], and a positive rate."
        )
    if samples.dtype.kind != "f":
        raise AudioError(
            f"its audio is {samples.dtype}, whose full scale is not known. Give floats in [-1, 1]."
        )
    return DecodedClip(samples, int(rate))
