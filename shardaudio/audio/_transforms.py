"""Lazy transforms: each takes a clip and is a clip.

Making one reads no samples. It only describes the result in `meta`, so that filters and buckets see
the new duration. The source is decoded when the result is read, and only as far as needed.

To apply one to every audio member of a sample, see decoding/_transforming.py.
"""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._clip import Clip, Samples, check_decoded

ReadInto: TypeAlias = Callable[[int, Samples], None]
"""Fills an array of [channels, frames] with a clip's frames, from a start frame on."""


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


class Excerpt(Transform):
    """`count` frames of the source, from the frame `start` on."""

    def __init__(self, source: Clip, start: int, count: int) -> None:
        super().__init__(source, num_frames=count)
        self._start = start

    def fill(self, read_source: ReadInto, start: int, out: Samples) -> None:
        # Always a seek, so that an excerpt costs its own length wherever it lies.
        self.source.seek_into(self._start + start, out)

    def read_integers(self, start: int, count: int) -> NDArray[Any] | None:
        return self.source.read_integers(self._start + start, count)

    def shrink(self) -> None:
        """Other excerpts share the source, and each would have to decode all of it again."""


class SomeChannels(Transform):
    """These channels of the source, in this order. With no `channels`, the average of all."""

    def __init__(self, source: Clip, channels: tuple[int, ...]) -> None:
        super().__init__(source, num_channels=len(channels) or 1)
        self._channels = list(channels)

    def fill(self, read_source: ReadInto, start: int, out: Samples) -> None:
        channels, frames = self.source.meta.num_channels, out.shape[1]
        check_decoded(channels * frames)
        samples = np.empty((channels, frames), out.dtype)
        read_source(start, samples)
        out[:] = samples[self._channels] if self._channels else samples.mean(axis=0)

    def read_integers(self, start: int, count: int) -> NDArray[Any] | None:
        integers = self.source.read_integers(start, count) if self._channels else None
        return None if integers is None else integers[self._channels]
