"""`load` and `info`: the decode core with torchaudio's signatures."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from numpy.typing import NDArray

from ._sources import name_of, open_source, read_at_once
from .audio._clip import AudioMetaData, Clip
from .audio._probe import open_clip
from .audio._render import Rendering
from .errors import ShardAudioError

if TYPE_CHECKING:
    import torch


class _Readable(Protocol):
    def read(self, count: int, /) -> bytes | None: ...


AudioSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | _Readable
_AS_STORED = Rendering()


def info(
    source: AudioSource,
    format: str | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> AudioMetaData:
    """Read a clip's format and length, without decoding it where its format allows.

    Args:
        source: A path, a URL, bytes or a binary stream. Of a remote file, only the parts that are
            needed are fetched. A seekable stream is read from byte 0 and left where it was. A
            one-way stream is read once, and its bytes are kept while the stream object lives.
        format: A hint such as "mp3". It matters only where the content does not decide.
        storage_options: For fsspec.

    Returns:
        The metadata. Its `num_frames` is the length that `load` gives.
    """
    name = name_of(source)
    try:
        with open_source(source, storage_options) as data:
            clip = open_clip(data, format or name)
            clip.check_length()
            return clip.meta
    except ShardAudioError as error:
        error.url = error.url or name
        raise


def load(
    source: AudioSource,
    frame_offset: int = 0,
    num_frames: int = -1,
    normalize: bool = True,
    channels_first: bool = True,
    format: str | None = None,
    *,
    sample_rate: int | None = None,
    mono: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> tuple[torch.Tensor, int]:
    """Decode a clip, or a part of it.

    Args:
        source: A path, a URL, bytes or a binary stream, as for `info`.
        frame_offset: The first frame, counted at the file's own rate.
        num_frames: How many of the file's frames to decode at most, or -1 for all the rest.
        normalize: With False, integer WAV keeps its stored values and type.
        channels_first: With False, the tensor is [frames, channels].
        format: A hint such as "mp3". It matters only where the content does not decide.
        sample_rate: Resample the decoded frames to this rate.
        mono: Average the channels.
        storage_options: For fsspec.

    Returns:
        (float32 [channels, frames], sample rate).
    """
    import torch

    start, count = operator.index(frame_offset), operator.index(num_frames)
    if start < 0 or count < -1:
        raise ValueError(
            "frame_offset must be at least 0, and num_frames at least 0 or -1 for all, "
            f"not {frame_offset} and {num_frames}"
        )
    is_as_stored = mono is False and sample_rate is None
    rendering = _AS_STORED if is_as_stored else Rendering(sample_rate, mono)
    name = None if isinstance(source, bytes) else name_of(source)
    try:
        if count < 0 and not start and (data := read_at_once(source)):
            clip = open_clip(data, format or name)
            samples = _read(clip, start, count, normalize, rendering)
        else:
            with open_source(source, storage_options) as data:
                clip = open_clip(data, format or name)
                samples = _read(clip, start, count, normalize, rendering)
    except ShardAudioError as error:
        error.url = error.url or name
        raise
    tensor = torch.from_numpy(samples)
    return tensor if channels_first else tensor.T.contiguous(), rendering.rate(clip.meta)


def _read(
    clip: Clip, start: int, count: int, normalize: bool, rendering: Rendering
) -> NDArray[Any]:
    meta = clip.meta
    start = min(start, meta.num_frames)
    count = meta.num_frames - start if count < 0 else min(count, meta.num_frames - start)
    window = rendering.window(meta, start, count)
    integers = None if normalize else clip.read_integers(start, count)
    if integers is None:
        return rendering.render(clip, window)
    if (rendering.rate(meta), rendering.channels(meta)) != (meta.sample_rate, meta.num_channels):
        raise ValueError(
            "Resampling and mixing down give floats, so they cannot keep the integers that "
            "normalize=False asks for. Leave out one or the other."
        )
    return integers
