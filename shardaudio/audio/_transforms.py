"""Lazy transforms: each takes a clip and is a clip.

Making one reads no samples. It only describes the result in `meta`, so that filters and buckets see
the new duration. The source is decoded when the result is read, and only as far as needed.

To apply one to every audio member of a sample, see decoding/_transforming.py.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._clip import Clip, Samples, allocate, check_decoded
from ._resample import resample_into

_FILTER_FRAMES = 256  # The resampler looks less far to each side, in frames of the lower rate.
_MOST_PHASES = 1 << 14

ReadInto: TypeAlias = Callable[[int, Samples], None]
"""Fills an array of [channels, frames] with a clip's frames, from a start frame on."""
Position: TypeAlias = int | Fraction
ChannelMix: TypeAlias = tuple[tuple[int, ...], ...]
"""For each channel, the source's channels whose average it is."""
Rates: TypeAlias = tuple[int, int]
"""To resample from and to. Only their ratio matters."""


@dataclasses.dataclass(slots=True)
class ReadJob:
    """The two steps that fill an array. Kept apart, they let many clips be decoded together."""

    clip: Clip
    start: int
    samples: Samples
    """Takes the clip's frames from `start` on."""
    read: ReadInto
    """Does that for this clip alone."""
    convert: Callable[[], None] | None
    """Makes the result of `samples`, unless they are the result."""

    def run(self, is_read: bool = False) -> None:
        if not is_read:
            self.read(self.start, self.samples)
        if self.convert:
            self.convert()


class Transform(Clip):
    """A clip that is computed from another. A subclass gives `fill`.

    Args:
        source: The clip to transform.
        **changes: The fields of `meta` that differ from the source's, such as `num_frames`.
    """

    def __init__(self, source: Clip, **changes: Any) -> None:
        self.source = source
        self.meta = dataclasses.replace(source.meta, **changes)

    @abstractmethod
    def fill(self, read_source: ReadInto, start: int, out: Samples) -> None:
        """Fill `out` with this clip's frames from `start` on.

        The values must not depend on where a read starts or ends: a crop equals a slice.
        """

    def read_into(self, start: int, out: Samples) -> None:
        self.fill(self.source.read_into, start, out)

    def seek_into(self, start: int, out: Samples) -> None:
        self.fill(self.source.seek_into, start, out)

    def shrink(self) -> None:
        self.source.shrink()


class Edit(Transform):
    """A span of some of a clip's channels, at some speed.

    An edit of an edit has the same source as that. So any chain of `Excerpt`, `SomeChannels` and
    `Speed` is one read of just the frames that it needs, and one pass of the resampler.
    """

    def __init__(self, clip: Clip, **changes: Any) -> None:
        super().__init__(clip, **changes)
        self._origin: Position = 0  # The place of the first frame in the source,
        self._step: Position = 1  # and the source's frames from each frame to the next.
        self._audible = range(clip.meta.num_frames)  # The resampler hears silence beyond these.
        self._mix = _unmixed(clip.meta.num_channels)
        self._is_excerpt = False
        if isinstance(clip, Edit):
            self.source, self._is_excerpt = clip.source, clip._is_excerpt
            self._origin, self._step = clip._origin, clip._step
            self._audible, self._mix = clip._audible, clip._mix

    def fill(self, read_source: ReadInto, start: int, out: Samples) -> None:
        self.job(read_source, start, out.shape[1], self.meta.sample_rate, out).run()

    def job(self, read: ReadInto, start: int, count: int, rate: int, out: Samples) -> ReadJob:
        """Gives `count` frames from `start` on at this rate, averaged if `out` has one channel."""
        source, channels = self.source, self.source.meta.num_channels
        if self._is_excerpt:  # It then costs its own length, wherever it lies.
            read = source.seek_into
        mix = self._mix if len(out) == len(self._mix) else (sum(self._mix, ()),)
        if source.mixes_down and set(mix) == {tuple(range(channels))}:
            mix, channels = ((0,),) * len(mix), 1
        rates = self._step.numerator * self.meta.sample_rate, self._step.denominator * rate
        origin, audible = self._locate(start, count)
        first, stop, lead = _frames_needed(origin, rates, out.shape[1], audible)
        is_inside = audible.start <= first and stop <= audible.stop
        if rates[0] == rates[1] and not lead and is_inside and mix == _unmixed(channels):
            return ReadJob(source, first, out, read, None)
        check_decoded(channels * (stop - first))
        samples = allocate(channels, stop - first, out.dtype)
        convert = functools.partial(_convert, samples, mix, rates, lead, out)
        if is_inside:
            return ReadJob(source, first, samples, read, convert)
        begin = max(audible.start - first, 0)
        end = max(audible.stop - first, begin)
        samples[:, :begin] = samples[:, end:] = 0
        return ReadJob(source, first + begin, samples[:, begin:end], read, convert)

    def _locate(self, start: int, count: int) -> tuple[Position, range]:
        """The place of these frames in the source, and what is audible for an excerpt of them."""
        origin = self._origin + start * self._step if start else self._origin
        if self._step != 1 or origin.denominator != 1:  # It is a slice of the resampled whole.
            return origin, self._audible
        return int(origin), range(int(origin), min(int(origin) + count, self._audible.stop))

    def read_integers(self, start: int, count: int) -> NDArray[Any] | None:
        origin, audible = self._locate(start, count)
        is_stored = isinstance(origin, int) and self._step == 1 and len(audible) == count
        if not is_stored or any(len(channels) > 1 for channels in self._mix):
            return None
        integers = self.source.read_integers(audible.start, count)
        return None if integers is None else integers[[channel for (channel,) in self._mix]]

    def shrink(self) -> None:
        """Excerpts share their source, and each would have to decode all of it again."""
        if not self._is_excerpt:
            self.source.shrink()


class Excerpt(Edit):
    """`count` frames of the clip, from the frame `start` on."""

    def __init__(self, clip: Clip, start: int, count: int) -> None:
        super().__init__(clip, num_frames=count)
        self._origin, self._audible = self._locate(start, count)
        self._is_excerpt = True


class SomeChannels(Edit):
    """These channels of the clip, in this order. With no `channels`, the average of all."""

    def __init__(self, clip: Clip, channels: tuple[int, ...]) -> None:
        super().__init__(clip, num_channels=len(channels) or 1)
        self._mix = tuple(self._mix[channel] for channel in channels) or (sum(self._mix, ()),)


class Speed(Edit):
    """The clip played `factor` times as fast, which changes its pitch too. The length rounds up."""

    def __init__(self, clip: Clip, factor: Fraction) -> None:
        frames = -(-clip.meta.num_frames * factor.denominator // factor.numerator)
        super().__init__(clip, num_frames=frames)
        self._step = factor * self._step


@functools.cache
def _unmixed(channels: int) -> ChannelMix:
    return tuple((channel,) for channel in range(channels))


def _frames_needed(
    origin: Position, rates: Rates, length: int, audible: range
) -> tuple[int, int, int]:
    """What to resample for `length` frames from the place `origin` on.

    The resampler's output starts on its input's first frame, and `origin` may lie between two. At
    a speed of 1.1, for example, only every tenth output falls on a frame. So it starts at an
    earlier one that does, or comes nearest.

    Returns:
        The source's first frame, the one after its last, and how many outputs precede `origin`.
    """
    if not length:
        return audible.start, audible.start, 0
    from_rate, to_rate = rates
    step = from_rate / to_rate
    margin = 0 if from_rate == to_rate else math.ceil(_FILTER_FRAMES * max(step, 1))
    first, lead = audible.start, 0
    if origin != first:
        phases = min(to_rate // math.gcd(*rates), _MOST_PHASES)
        leads = math.ceil(margin / step) + np.arange(phases)
        places = float(origin) - leads * step
        best = np.abs(places - places.round()).argmin()
        first, lead = round(places[best]), int(leads[best])
    least = first + (lead + length - 1) * from_rate // to_rate + 1
    return first, max(min(least + margin, audible.stop), least), lead


def _convert(samples: Samples, mix: ChannelMix, rates: Rates, lead: int, out: Samples) -> None:
    """Each distinct channel is resampled once. The first `lead` outputs are dropped."""
    distinct = tuple(dict.fromkeys(mix))
    # The resampler averages all channels by itself.
    if distinct not in (_unmixed(len(samples)), (tuple(range(len(samples))),)):
        rows = [samples[list(row)].mean(0) if row[1:] else samples[row[0]] for row in distinct]
        samples = np.stack(rows) if rows[1:] else rows[0][None]
    if rates[0] != rates[1]:
        samples = samples.astype(np.float32, copy=False)
    if not lead and distinct == mix and out.dtype == samples.dtype:
        return resample_into(samples, *rates, out)
    resampled = allocate(len(distinct), lead + out.shape[1], samples.dtype)
    resample_into(samples, *rates, resampled)
    for channel, row in zip(out, mix, strict=True):
        channel[:] = resampled[distinct.index(row), lead:]
