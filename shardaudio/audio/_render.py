"""From a clip to the samples that a user asked for: a window of it, mixed down and resampled."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._arguments import check_count, check_seconds
from .._limits import UPSAMPLING
from ..errors import AudioError
from ._clip import AudioMetaData, Clip, Samples, allocate, check_decoded, free_a_large_block
from ._flac import FlacClip, read_together
from ._resample import resample_into
from ._transforms import Edit, ReadInto, ReadJob

_LONGEST_TAIL_SECONDS = 5
_SAMPLES_IN_A_TURN = 1 << 20


@dataclass(slots=True)
class FrameWindow:
    """`count` of a clip's frames from `start`, which give `length` frames of output."""

    start: int
    count: int
    length: int
    is_random: bool = False

    def reader(self, clip: Clip) -> ReadInto:
        """A random crop may seek. A window that the user has placed is exact."""
        return clip.seek_into if self.is_random else clip.read_into


Part = tuple[Clip, FrameWindow, Samples]
"""A window of a clip, and the array that it goes into."""


def _check_reach(stems: Sequence[AudioMetaData], crop_seconds: float) -> None:
    """A short clip of another kind, such as an impulse response, would pin all crops to 0."""
    durations = [stem.num_frames / stem.sample_rate for stem in stems]
    reach = max(min(durations), crop_seconds)
    if max(durations) - reach > max(reach, _LONGEST_TAIL_SECONDS):
        raise AudioError(
            f"the clips of its sample last from {min(durations):.2f} to {max(durations):.2f} s, so "
            "crops with one start time would never reach most of the longest. Pad the short one if "
            "it is a stem. If not, rename() it to a name without an audio extension, so that it "
            "stays bytes, and decode it with shardaudio.load."
        )


@dataclass(frozen=True)
class Rendering:
    """How clips are to be delivered. The defaults leave a clip as it is stored."""

    sample_rate: int | None = None
    mono: bool = False
    crop_seconds: float | None = None

    def __post_init__(self) -> None:
        check_count("sample_rate", self.sample_rate)
        if not isinstance(self.mono, bool | np.bool_):
            raise ValueError(
                f"mono must be True or False, not {self.mono!r}. It averages all channels. To "
                "pick one in a pipeline, use .channels([number])."
            )
        check_seconds("crop_seconds", self.crop_seconds)

    def rate(self, meta: AudioMetaData) -> int:
        return int(self.sample_rate or meta.sample_rate)

    def channels(self, meta: AudioMetaData) -> int:
        return 1 if self.mono else meta.num_channels

    def window(self, meta: AudioMetaData, start: int, count: int) -> FrameWindow:
        """`count` frames from `start`. The resampled length rounds up, as torchaudio's does."""
        length = self._length(meta, count) if self.sample_rate else count
        return self._checked(meta, FrameWindow(start, count, length))

    def _length(self, meta: AudioMetaData, count: int) -> int:
        return -(-count * self.rate(meta) // meta.sample_rate)

    def _checked(self, meta: AudioMetaData, window: FrameWindow) -> FrameWindow:
        if window.length > window.count:
            claim = f"its rate of {meta.sample_rate} Hz would be resampled up by a factor of {{}}"
            UPSAMPLING.check(self._length(meta, 1), claim, AudioError)
            check_decoded(window.length * self.channels(meta))
        check_decoded(window.count * meta.num_channels)
        return window

    def crop(
        self, meta: AudioMetaData, draw: float, stems: Sequence[AudioMetaData] = ()
    ) -> FrameWindow:
        """The whole clip, or the part of a longer one that `draw`, in [0, 1), selects.

        `stems` are all the clips of its sample. With one `draw`, each gets the same start time.
        """
        if self.crop_seconds is None:
            if self.sample_rate in (None, meta.sample_rate):
                check_decoded(meta.num_frames * meta.num_channels)
                return FrameWindow(0, meta.num_frames, meta.num_frames)
            return self.window(meta, 0, meta.num_frames)
        rate = self.rate(meta)
        length = max(round(self.crop_seconds * rate), 1)
        if self._length(meta, meta.num_frames) <= length:
            return self.window(meta, 0, meta.num_frames)
        count = -(-length * meta.sample_rate // rate)
        if stems:
            _check_reach(stems, self.crop_seconds)
            start = self._shared_start(meta, draw, stems)
        else:
            start = int(draw * (meta.num_frames - count + 1))
        return self._checked(meta, FrameWindow(start, count, length, is_random=True))

    def _shared_start(
        self, meta: AudioMetaData, draw: float, stems: Sequence[AudioMetaData]
    ) -> int:
        """The crop lies within the shortest stem, and starts where every stem has a frame.

        At 16,000 and 44,100 Hz, for example, such instants come 100 times a second.
        """
        per_second = math.gcd(meta.sample_rate, *(stem.sample_rate for stem in stems))
        last = min(
            (stem.num_frames - self.crop(stem, 0).count) * per_second // stem.sample_rate
            for stem in (meta, *stems)
        )
        return int(draw * (last + 1)) * meta.sample_rate // per_second

    def render(self, clip: Clip, window: FrameWindow) -> Samples:
        out = allocate(self.channels(clip.meta), window.length)
        self.render_into(clip, window, out)
        return out

    def render_all(self, parts: Sequence[Part]) -> dict[int, Exception]:
        """`render_into` for each, but FLAC clips share vector lanes. Returns errors, by index."""
        free_a_large_block()
        errors: dict[int, Exception] = {}
        turn: dict[int, ReadJob] = {}
        held = 0
        for index, (clip, window, out) in enumerate(parts):
            stored = clip.source if isinstance(clip, Edit) else clip
            try:
                if type(stored) is not FlacClip:  # It gains nothing by waiting for others.
                    self.render_into(clip, window, out)
                    continue
                turn[index] = job = self._job(clip, window, out)
            except Exception as error:
                errors[index] = error
                continue
            held += 0 if job.samples is out else job.samples.size
            if held > _SAMPLES_IN_A_TURN:  # They are converted while they are in the cache.
                errors |= _run_together(turn)
                turn, held = {}, 0
        return errors | _run_together(turn)

    def render_into(self, clip: Clip, window: FrameWindow, out: Samples) -> None:
        meta = clip.meta
        needs_no_conversion = (
            self.sample_rate in (None, meta.sample_rate) and len(out) == meta.num_channels
        )
        if needs_no_conversion and not isinstance(clip, Edit):
            window.reader(clip)(window.start, out)  # Making a job shows with short clips.
        else:
            self._job(clip, window, out).run()

    def _job(self, clip: Clip, window: FrameWindow, out: Samples) -> ReadJob:
        stored_rate, rate = clip.meta.sample_rate, self.rate(clip.meta)
        if isinstance(clip, Edit):
            return clip.job(window.reader(clip.source), window.start, window.count, rate, out)
        channels = len(out) if clip.mixes_down else clip.meta.num_channels
        if rate == stored_rate and len(out) == channels:
            return ReadJob(clip, window.start, out, window.reader(clip), None)
        samples = allocate(channels, window.count)
        convert = functools.partial(resample_into, samples, stored_rate, rate, out)
        return ReadJob(clip, window.start, samples, window.reader(clip), convert)


def _run_together(jobs: dict[int, ReadJob]) -> dict[int, Exception]:
    """Returns the errors, under their jobs' numbers."""
    unread = set(read_together([(job.clip, job.start, job.samples) for job in jobs.values()]))
    errors = {}
    for place, (number, job) in enumerate(jobs.items()):
        try:
            job.run(is_read=place not in unread)
        except Exception as error:
            errors[number] = error
    return errors
