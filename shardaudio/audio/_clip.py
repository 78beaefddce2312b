"""A clip: audio whose format and length are known, and whose samples are read on demand."""

from __future__ import annotations

import functools
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._limits import CHANNELS, DECODED_SAMPLES, SAMPLE_RATE
from .._wording import spell
from ..errors import AudioError

Samples = NDArray[np.float32]
"""Shaped [channels, frames], each channel contiguous."""


@dataclass(slots=True)
class AudioMetaData:
    """A clip's format and length, as `info` returns them.

    Args:
        sample_rate: Frames per second.
        num_frames: The length, in samples of one channel.
        num_channels: 1 for mono, 2 for stereo, and so on.
        bits_per_sample: The stored depth. It is 0 for lossy formats.
        encoding: The codec, such as "PCM_S", "PCM_F", "FLAC", "MP3" or "OPUS".
    """

    sample_rate: int
    num_frames: int
    num_channels: int
    bits_per_sample: int
    encoding: str

    def __str__(self) -> str:
        return repr(self).replace("'", "")


class Clip:  # An ABC would make each `isinstance` ten times as slow.
    """Each format has a subclass, and so has each lazy transform (_transforms.py).

    `meta.num_frames` is safe to allocate for: it never rests on a header's claim alone.
    """

    meta: AudioMetaData
    mixes_down = False
    """Whether `read_into` fills an array of one channel with the average, at less cost."""

    @abstractmethod
    def read_into(self, start: int, out: Samples) -> None:
        """Fill `out` with the frames from `start` on, all of which lie within the clip."""

    def seek_into(self, start: int, out: Samples) -> None:
        """Like `read_into`, at a cost that does not grow with `start`. Opus may differ a little."""
        self.read_into(start, out)

    def read_integers(self, start: int, count: int) -> NDArray[Any] | None:
        """The stored values of an integer WAV file; None for every other format."""
        return None

    def check_length(self) -> None:
        """Raise if the file's end contradicts its header, without decoding the rest."""

    def shrink(self) -> None:
        """Let go of samples that can be decoded again, because the clip will wait in a buffer."""


class DecodedClip(Clip):
    """Floats that are already in memory, shaped [channels, frames]."""

    def __init__(self, samples: NDArray[Any], rate: int) -> None:
        self._samples = samples
        self.meta = AudioMetaData(rate, samples.shape[1], samples.shape[0], 32, "PCM_F")

    def read_into(self, start: int, out: Samples) -> None:
        out[:] = self._samples[:, start : start + out.shape[1]]


class NoSoundError(AudioError):
    """A video without sound, which is no damage."""


def no_sound(format: str) -> NoSoundError:
    return NoSoundError(
        f"the {format} data has no audio track. Leave it out"
        + spell(", or skip it with a handler.", ".")
    )


@functools.cache
def free_a_large_block() -> None:
    """Until glibc has seen a large block freed, it returns each clip's memory to the system.

    The next clip then pays a page fault for every 4 kB, which makes resampling 1.5 times as slow.
    So the first decode frees one, of nearly the largest size that counts. It is never touched.
    """
    np.empty(30 << 20, np.uint8)


def allocate(channels: int, frames: int, dtype: DTypeLike = np.float32) -> Samples:
    free_a_large_block()
    try:
        return np.empty((channels, frames), dtype)
    except MemoryError:
        raise AudioError(
            f"its {channels * frames:,} samples do not fit in the memory that is left. Decode a "
            "part of it, with crop_seconds or num_frames."
        ) from None


def check_finite(samples: Samples) -> None:
    if not np.isfinite(samples).all():
        raise damaged("audio", "holds NaN or infinity")


def check_format(rate: int, channels: int) -> None:
    if channels > CHANNELS.value or rate > SAMPLE_RATE.value:
        CHANNELS.check(channels, "it states {} channels", AudioError)
        SAMPLE_RATE.check(rate, "it states a sample rate of {} Hz", AudioError)


def check_decoded(samples: int) -> None:
    DECODED_SAMPLES.check(samples, "it is too long: it decodes to {} samples or more", AudioError)


def damaged(format: str, problem: str) -> AudioError:
    return AudioError(f"the {format} data {problem}. Replace the file from its source.")


def truncated(format: str, detail: str) -> AudioError:
    return damaged(format, f"is truncated: {detail}")
