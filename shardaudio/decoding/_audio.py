"""Decode handlers for audio. They also work in plain webdataset."""

from __future__ import annotations

import torch

from ..audio._clip import Clip
from ..audio._probe import has_audio_extension, is_video, open_clip
from ..audio._render import Rendering
from ..audio._source import MemorySource
from ._stems import current_stems


class Audio:
    """Decodes audio members to (float32 [channels, frames], rate).

    Args:
        sample_rate: Resample every clip to this rate.
        mono: Average the channels.
        crop_seconds: Take a random window of this length from a longer clip, with one start time
            for all members of a sample. In our pipelines it follows the seed and the epoch.
    """

    def __init__(
        self, sample_rate: int | None = None, mono: bool = False, crop_seconds: float | None = None
    ) -> None:
        self._rendering = Rendering(sample_rate, mono, crop_seconds)

    def __call__(self, key: str, data: bytes) -> tuple[torch.Tensor, int] | None:
        return _decode_member(self._rendering, key, data)


def torch_audio(key: str, data: bytes) -> tuple[torch.Tensor, int] | None:
    """A decode handler for audio as it is stored. It needs no torchaudio or temporary file.

    Args:
        key: The member's extension, such as ".flac".
        data: Its bytes.

    Returns:
        (float32 [channels, frames], rate), or None if the member is not audio.
    """
    return _decode_member(Rendering(), key, data)


def _decode_member(rendering: Rendering, key: str, data: bytes) -> tuple[torch.Tensor, int] | None:
    if not has_audio_extension(key):
        return None
    if is_video(key, data) and current_stems().has_audio_besides_video():
        return None
    return decode_clip(rendering, open_clip(MemorySource(data), key))


def decode_clip(rendering: Rendering, clip: Clip) -> tuple[torch.Tensor, int]:
    if rendering.crop_seconds is None:
        window = rendering.crop(clip.meta, 0)
    else:
        window = current_stems().crop(rendering, clip.meta)
    return torch.from_numpy(rendering.render(clip, window)), rendering.rate(clip.meta)
